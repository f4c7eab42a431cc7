"""Distillation (Hinton et al., 2015): a run's logits and features, for the very images that the student sees."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.config import Config, DataConfig, TrainConfig
from nas.data.augmentation import Normalisation
from nas.engine import build_engine
from nas.errors import InputError
from nas.ops.plan import plain_engine
from nas.runtime.compute import Compute
from nas.runtime.precision import has_fast_bfloat16
from nas.spaces.families import space_of
from nas.store.checkpoints import is_finished
from nas.store.run_folder import RunFolder
from nas.training.features import recording
from nas.training.losses import Outputs
from nas.training.scoring import classifier
from nas.training.stored import load_model, trained_setup

_GREY = 0.299, 0.587, 0.114  # as Pillow has it
_TINY = 1e-12


class Teacher:
    """For a batch of the student's, it gives its logits, in the order of the student's classes, and any feature map."""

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
        self.classify = classifier(network := load_model(folder.path).to(device), engine, space.channels_last)
        teaching = space.teaching_layer(network) if config.train.teacher_features else None
        self.layers, self.channels = ([teaching[0]], teaching[1]) if teaching else ([], 0)
        # Never float16, in which logits may overflow.
        self.is_lowered = compute.precision == torch.bfloat16 and device.type == "cuda"
        if device.type == "cpu" and config.runtime.precision != "float32":
            self.is_lowered = space.gains_from_bfloat16 and has_fast_bfloat16()

    def __call__(self, images: Tensor) -> tuple[Tensor, ...]:
        images = self.normalise(
            self._converted(images * self.students_normalisation.std + self.students_normalisation.mean)
        )
        maps: list[Tensor] = []
        precision = torch.autocast(images.device.type, torch.bfloat16) if self.is_lowered else nullcontext()
        with precision, recording(maps, plain_engine, self.layers):
            logits = self.classify(images).float().index_select(1, self.order)
        return logits, *(each for each in maps[-1:] if each.dim() == 4 and each.shape[1] == self.channels)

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


def with_distillation(loss: Tensor, outputs: Outputs, taught: Sequence[Tensor], settings: TrainConfig) -> Tensor:
    """`taught` is what a `Teacher` gives."""
    temperature, (logits, *maps) = settings.teacher_temperature, taught
    ours, theirs = (F.log_softmax(each.to(loss.dtype) / temperature, dim=1) for each in (outputs.logits, logits))
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    loss = loss.lerp(temperature**2 * divergence, settings.teacher_weight)
    side = max(outputs.images.shape[2:])  # a longer axis holds channels
    own = [each for each in outputs.features if each.dim() == 4 and max(each.shape[2:]) <= side]
    own = [each for each in own if max(each.shape[2:]) > 1] or own  # a head may follow the last pool
    return loss + settings.teacher_features * unlikeness(own[-1], maps[0]) if own and maps else loss


def unlikeness(ours: Tensor, theirs: Tensor) -> Tensor:
    """One minus the linear CKA (Kornblith et al., 2019) of two feature maps, over all images and positions.

    It ignores how the channels are turned, scaled and shifted, so no layer must be trained to fit one to the other.
    """
    dtype = torch.promote_types(ours.dtype, torch.float32)
    with torch.autocast(ours.device.type, enabled=False):
        maps = ours.to(dtype), F.adaptive_avg_pool2d(theirs.to(dtype), (ours.shape[2], ours.shape[3]))
        u, v = (_centred_rows(each) for each in maps)
        return 1 - (u.T @ v).square().sum() / ((u.T @ u).norm() * (v.T @ v).norm()).clamp(min=_TINY)


def _centred_rows(maps: Tensor) -> Tensor:
    """One for each position of each image. Together they have a norm of 1, so that no product overflows."""
    rows = maps.movedim(1, -1).flatten(0, 2)
    rows = rows - rows.mean(0)
    return rows / rows.norm().clamp(min=_TINY)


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
