"""Opened data: its splits, and where their images wait between passes."""

import logging
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.common.progress import progress_bar
from nas.config import DataConfig, TrainConfig
from nas.data.augmentation import Augmentation, Normalisation, alike
from nas.data.decoding import Decoder
from nas.data.loading import Job, load
from nas.data.packing import PackedSource, can_pack, packed
from nas.data.readers.names import listed
from nas.data.readers.python import DatasetSource
from nas.data.sources import ArraySource, Notes, Unreadable
from nas.data.splits import Split
from nas.errors import InputError

log = logging.getLogger("nas")

_LOADING_BATCH = 64
_FEW_IMAGES = 512  # starting workers would take longer than decoding these


@dataclass
class Data:
    config: DataConfig  # with nothing left open
    classes: list[str]
    splits: dict[str, Split]  # train, test and perhaps validation
    device: torch.device
    workers: int = 0
    notes: Notes = field(default_factory=Notes)
    skipped: set[str] = field(default_factory=set)  # the unreadable images met so far
    remarks: set[str] = field(default_factory=set)  # what has been said of images that were read with a loss
    from_python: dict[str, Any] = field(default_factory=dict)  # what `data.json` keeps of such data

    def load(
        self, split: Split, jobs: Iterable[Job], workers: int | None = None
    ) -> Generator[tuple[Job, Tensor, Tensor]]:
        workers = self.workers if workers is None else workers
        return load(split, jobs, Decoder.of(self.config), self.device, workers, self.skip, self.remark)

    def augmentation(self, train: TrainConfig | None = None) -> Augmentation:
        """A supernet gets only the data's own crop and flip."""
        padding = self.config.padding if self.config.crop == "pad" else 0
        more = (train.color_jitter, train.cutout, train.trivial_augment) if train else ()
        return Augmentation(Normalisation(self.config, self.device), padding or 0, self.config.flip is True, *more)

    def streams(self) -> bool:
        decoder = Decoder.of(self.config)
        is_large = sum(map(len, self.splits.values())) * decoder.image_bytes > self.config.memory_mb * 2**20
        is_packed = any(isinstance(split.source, PackedSource) for split in self.splits.values())
        return decoder.crop == "resized" or is_large or is_packed or self._augments_itself()

    def hold_in_memory(self, names: Sequence[str]) -> None:
        """Decode these splits once and keep them on the device. If they must stream, pack the training images."""
        if self.config.packed is True and "train" in names and can_pack(self.splits["train"], self.config):
            self.splits["train"] = packed(self.splits["train"], self.config, self.workers, self.remark)
        if self.streams():
            return
        decoder = Decoder.of(self.config)
        for name in self.splits.keys() & names:
            split, source = self.splits[name], self.splits[name].source
            if isinstance(source, ArraySource) and source.prepared:
                continue
            ready = ("bytes", decoder.channels, *decoder.size)
            if isinstance(source, ArraySource) and (decoder.range, *source.images.shape[1:]) == ready:
                images, labels = source.images[split.indices].to(self.device), split.labels
            else:
                images, labels = self._decode(name)
            self.splits[name] = Split.whole(ArraySource(images, labels, prepared=True))

    def check_classes(self, stored: list[str], run: object) -> None:
        """Against those that a run was begun with. Mere numbers may have gained their names, or in Python lost them."""
        numbers = list(map(str, range(len(self.classes))))
        is_unnamed = self.config.name == "custom" and self.classes == numbers and len(stored) == len(numbers)
        if stored not in (self.classes, numbers) and not is_unnamed:
            raise InputError(
                f"The data has changed: {run} has the classes {listed(stored)}, and they are now "
                f"{listed(self.classes)}. Restore the data, or choose another --out."
            )

    def skip(self, name: str, reason: str) -> None:
        if name not in self.skipped:
            self.skipped.add(name)
            log.warning(f"Skipping {name}: {reason}.")

    def remark(self, name: str, loss: str) -> None:
        if loss not in self.remarks:
            self.remarks.add(loss)
            log.warning(f"{name} {loss}. The same goes for any other such image.")

    def _decode(self, name: str) -> tuple[Tensor, np.ndarray]:
        split, parts = self.splits[name], []
        jobs = map(Job, np.array_split(np.arange(len(split)), -(-len(split) // _LOADING_BATCH)))
        with progress_bar(f"reading the {name} images", len(split)) as advance:
            for job, images, labels in self.load(split, jobs, 0 if len(split) < _FEW_IMAGES else None):
                parts.append((images.clone(), labels.clone()))  # frees the workers' shared memory
                advance(len(job.positions))
        if not (parts := [part for part in parts if len(part[0])]):
            raise InputError(f"None of the {name} images can be read. Check data.root.")
        return torch.cat(alike([images for images, _ in parts])), torch.cat([own for _, own in parts]).cpu().numpy()

    def _augments_itself(self) -> bool:
        """Holding a user's data set in memory would freeze its own random transforms."""
        source, decode = self.splits["train" if "train" in self.splits else "test"].source, Decoder.of(self.config)
        if not isinstance(source, DatasetSource):
            return False
        try:
            pairs = (
                [source.picture(index % len(source.labels), seed) for seed in (0, index + 1)] for index in range(16)
            )
            return any(not torch.equal(decode(first), decode(second)) for first, second in pairs)
        except Unreadable:
            return False
