"""Distillation (Hinton et al., 2015): a trained run's logits, for the very images that the student sees."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.config import Config, DataConfig, TrainConfig
from nas.data.augmentation import Normalisation
from nas.engine import build_engine
from nas.errors import InputError
from nas.runtime.compute import Compute
from nas.runtime.precision import has_fast_bfloat16
from nas.spaces.families import space_of
from nas.store.checkpoints import is_finished
from nas.store.run_folder import RunFolder
from nas.training.scoring import classifier
from nas.training.stored import load_model, trained_setup

_GREY = 0.299, 0.587, 0.114  # as Pillow has it


class Teacher:
    """Gives its logits for a batch of the student's, in the order of the student's classes."""

    def __init__(self, config: Config, classes: list[str], compute: Compute) -> None:
        folder, device = teachers_folder(config.train), compute.device
        stored = folder.config()
        self.order = torch.tensor(places_of_classes(folder, config.data, classes), device=device)
        self.students, self.data, space = config.data, stored.data, space_of(stored)
        self.students_normalisation, self.normalise = (
            Normalisation(config.data, device),
            Normalisation(self.data, device),
        )
        self.grey = torch.tensor(_GREY, device=device).view(3, 1, 1)
        engine = build_engine("cpp" if compute.backend == "cpp" else "torch")  # no self-check has met this network
        self.classify = classifier(load_model(folder.path).to(device), engine, space.channels_last)
        # Never float16, in which logits may overflow.
        self.is_lowered = compute.precision == torch.bfloat16 and device.type == "cuda"
        if device.type == "cpu" and config.runtime.precision != "float32":
            self.is_lowered = space.gains_from_bfloat16 and has_fast_bfloat16()

    def __call__(self, images: Tensor) -> Tensor:
        images = self.normalise(
            self._converted(images * self.students_normalisation.std + self.students_normalisation.mean)
        )
        with torch.autocast(images.device.type, torch.bfloat16) if self.is_lowered else nullcontext():
            return self.classify(images).float().index_select(1, self.order)

    def _converted(self, pixels: Tensor) -> Tensor:
        ours, students = self.data, self.students
        if isinstance(ours.range, tuple) and isinstance(students.range, tuple) and ours.range != students.range:
            (low, high), (our_low, our_high) = students.range, ours.range
            pixels = (pixels * (high - low) + low - our_low) / (our_high - our_low)
        if ours.channels != students.channels:
            pixels = pixels.expand(-1, 3, -1, -1) if ours.channels == 3 else (pixels * self.grey).sum(1, keepdim=True)
        if ours.image_size != students.image_size:
            pixels = F.interpolate(pixels, ours.image_size, mode="bilinear", antialias=True)
        return pixels


def with_distillation(loss: Tensor, logits: Tensor, teachers: Tensor, settings: TrainConfig) -> Tensor:
    temperature = settings.teacher_temperature
    ours, theirs = (F.log_softmax(each.to(loss.dtype) / temperature, dim=1) for each in (logits, teachers))
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    return loss.lerp(temperature**2 * divergence, settings.teacher_weight)


def teachers_folder(settings: TrainConfig) -> RunFolder:
    try:
        trained_setup(folder := RunFolder.existing(settings.teacher or ""))
    except InputError as error:
        raise InputError(f"train.teacher: {error}") from None
    if not is_finished(folder.checkpoint("train")):  # its logits would change under a student that is resumed
        raise InputError(f"train.teacher: the training in {folder.path} has not finished. Continue it first.")
    return folder


def places_of_classes(teacher: RunFolder, data: DataConfig, classes: list[str]) -> list[int]:
    """Refuses a teacher that lacks a class, or cannot read the student's images."""
    theirs, channels = {name: place for place, name in enumerate(teacher.classes())}, teacher.config().data.channels
    if missing := [name for name in classes if name not in theirs]:
        raise InputError(
            f"The teacher in {teacher.path} lacks {len(missing)} of this data's classes, such as '{missing[0]}'. "
            "Fine-tune it on this data first, with train.init_from."
        )
    if channels != data.channels and {channels, data.channels} != {1, 3}:
        raise InputError(
            f"The teacher in {teacher.path} takes {channels} channels, but these images have {data.channels}."
        )
    return [theirs[name] for name in classes]
