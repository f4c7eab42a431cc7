"""Opened data: its splits, and where their images wait between passes."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.common.progress import progress_bar
from nas.common.seeds import permutation
from nas.config import DataConfig, StageConfig
from nas.data import unreadable
from nas.data.augmentation import Augmentation, Normalisation, alike
from nas.data.decoding import Decoder
from nas.data.inventory import Inventory
from nas.data.loading import Job, load
from nas.data.packing import PackedSource, can_pack, packed
from nas.data.readers.python import DatasetSource
from nas.data.sources import ArraySource, Notes, Unreadable
from nas.data.splits import Split
from nas.errors import InputError, listed

log = logging.getLogger("nas")

_LOADING_BATCH = 64
_FEW_IMAGES = 512  # starting workers would take longer than decoding these
_NAMED = 10  # unreadable images; the rest are counted


@dataclass
class Data:
    config: DataConfig  # with nothing left open
    classes: list[str]
    splits: dict[str, Split]  # train, test and perhaps validation
    device: torch.device
    workers: int = 0
    notes: Notes = field(default_factory=Notes)
    skipped: set[str] = field(default_factory=set)  # the unreadable images met so far
    named: set[str] = field(default_factory=set)  # those that a warning has named
    remarks: set[str] = field(default_factory=set)  # what has been said of images that were read with a loss
    from_python: dict[str, Any] = field(default_factory=dict)  # what `data.json` keeps of such data
    inventory: Inventory = field(default_factory=Inventory)
    known_to_teacher: dict[str, np.ndarray] = field(default_factory=dict)  # of each split's images, in its order

    def load(
        self, split: Split, jobs: Iterable[Job], workers: int | None = None, lost: dict[int, str] | None = None
    ) -> Generator[tuple[Job, Tensor, Tensor]]:
        """`lost` gains the reason for each unreadable image, by its index in the source."""

        def skip(index: int, reason: str) -> None:
            self.skip(split.source.name(index), reason)
            if lost is not None:
                lost[index] = reason

        workers = self.workers if workers is None else workers
        return load(split, jobs, Decoder.of(self.config), self.device, workers, skip, self.remark)

    def augmentation(self, stage: StageConfig | None = None) -> Augmentation:
        """Without a stage's settings, only the data's own crop and flip."""
        data = self.config
        padding = (data.padding or 0) if data.crop == "pad" else 0
        more = (stage.color_jitter, stage.cutout, stage.trivial_augment) if stage else (False, 0, False)
        normalise = Normalisation(data, self.device)
        return Augmentation(normalise, padding, data.flip is True, *more, reflects=data.margin == "reflected")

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
                held = ArraySource(source.images[split.indices].to(self.device), split.labels, prepared=True)
                self.splits[name] = split.kept_in(held)
            else:
                self.splits[name] = self._decoded(name)

    def check_test_images(self, are_suspect: bool = False) -> None:
        """Refuses a test split of which too much is unreadable. All of it is read only if a sample finds any."""
        split, lost = self.splits["test"], dict[int, str]()
        if not are_suspect:
            sample = split.subset(unreadable.telling_sample(split.labels, permutation(0, len(split))))
            for _ in self._pass(sample, "test", lost):
                pass
        if are_suspect or lost:
            for _ in self._pass(split, "test", lost):
                pass
            self.judge_test_images(lost)

    def check_training_images(self) -> None:
        """Likewise for the other splits. They may be huge, so the sample must find half as many as are too many."""
        for name in ("train", "validation"):
            if not (split := self.splits.get(name)):
                continue
            sample = split.subset(unreadable.telling_sample(split.labels, permutation(0, len(split))))
            for own, share in ((sample, unreadable.TRAINING_SHARE / 2), (split, unreadable.TRAINING_SHARE)):
                lost = dict[int, str]()
                for _ in self._pass(own, name, lost):
                    pass
                if not unreadable.too_many(own.labels, is_lost := np.isin(own.indices, list(lost)), share):
                    break
            else:
                first = f"{split.source.name(min(lost))}: {lost[min(lost)]}"
                raise unreadable.refusal(split.labels, is_lost, self.classes, first, name)

    def judge_test_images(self, lost: dict[int, str]) -> None:
        """`lost` has all the unreadable ones."""
        if not lost:
            return
        split, first = self.splits["test"], min(lost)
        is_lost = np.isin(split.indices, list(lost))
        if unreadable.too_many(split.labels, is_lost):
            raise unreadable.refusal(split.labels, is_lost, self.classes, f"{split.source.name(first)}: {lost[first]}")
        count = f"{len(lost):,} of the {len(split):,} test images cannot be read, and are left out of the scores."
        if count not in self.remarks:
            self.remarks.add(count)
            log.warning(count)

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
        if name not in self.skipped and name not in self.named and len(self.named) < _NAMED:
            self.named.add(name)
            more = " Any more are only counted." if len(self.named) == _NAMED else ""
            log.warning(f"Skipping {name}: {reason}.{more}")
        self.skipped.add(name)

    def remark(self, name: str, loss: str) -> None:
        if loss not in self.remarks:
            self.remarks.add(loss)
            log.warning(f"{name} {loss}. The same goes for any other such image.")

    def _pass(self, split: Split, name: str, lost: dict[int, str]) -> Iterator[Tensor]:
        jobs = map(Job, np.array_split(np.arange(len(split)), -(-len(split) // _LOADING_BATCH)))
        with (
            progress_bar(f"reading the {name} images", len(split)) as advance,
            closing(self.load(split, jobs, 0 if len(split) < _FEW_IMAGES else None, lost)) as batches,
        ):
            for job, images, _ in batches:
                yield images
                advance(len(job.positions))

    def _decoded(self, name: str) -> Split:
        split, lost = self.splits[name], dict[int, str]()
        parts = [images.clone() for images in self._pass(split, name, lost) if len(images)]  # frees shared memory
        if name == "test":
            self.judge_test_images(lost)
        if not parts:
            raise InputError(f"None of the {name} images can be read. Check data.root.")
        images, readable = torch.cat(alike(parts)), ~np.isin(split.indices, list(lost))
        if not lost or self.config.edition == 1:  # which closed the gaps, and so had other batches than a stream
            split = split.subset(readable)
            return split.kept_in(ArraySource(images, split.labels, prepared=True))
        parts.clear()
        spaced = images.new_zeros(len(split), *images.shape[1:])
        spaced[torch.from_numpy(readable)] = images
        return split.kept_in(ArraySource(spaced, split.labels, prepared=True, readable=readable))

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
