"""From a config to splits that are ready to train on."""

import logging
import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.config import Config, DataConfig
from nas.data.augmentation import Augmentation, Normalisation
from nas.data.catalog import NAMED_SETS, with_facts
from nas.data.cifar import RELEASES, cifar_sources
from nas.data.decoding import Decoder
from nas.data.file_index import indexed_sources
from nas.data.loading import Job, load
from nas.data.sources import ArraySource, DatasetSource, Sources, Unreadable, dataset_sources, embedded_sources
from nas.data.splits import Split
from nas.data.survey import survey
from nas.errors import InputError
from nas.progress import progress_bar
from nas.seeds import derive_seed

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
    notes: list[str] = field(default_factory=list)
    skipped: set[str] = field(default_factory=set)  # the unreadable images met so far

    def load(
        self, split: Split, jobs: Iterable[Job], workers: int | None = None
    ) -> Generator[tuple[Job, Tensor, Tensor]]:
        workers = self.workers if workers is None else workers
        return load(split, jobs, Decoder.of(self.config), self.device, workers, self._skip)

    def augmentation(self, color_jitter: bool = False, cutout: int = 0) -> Augmentation:
        padding = self.config.padding if self.config.crop == "pad" else 0
        return Augmentation(
            Normalisation(self.config, self.device), padding or 0, self.config.flip, color_jitter, cutout
        )

    def hold_in_memory(self, names: Sequence[str]) -> None:
        """Decode these splits once and keep them on the device, unless they must stream."""
        decoder = Decoder.of(self.config)
        size = sum(map(len, self.splits.values())) * decoder.channels * math.prod(decoder.size)
        if decoder.crop == "resized" or size > self.config.memory_mb * 2**20 or self._augments_itself():
            return
        for name in self.splits.keys() & names:
            split, source = self.splits[name], self.splits[name].source
            if isinstance(source, ArraySource) and source.images.shape[1:] == (decoder.channels, *decoder.size):
                images, labels = source.images[split.indices].to(self.device), split.labels
            else:
                images, labels = self._decode(name)
            self.splits[name] = Split.whole(ArraySource(images, labels, prepared=True))

    def _decode(self, name: str) -> tuple[Tensor, np.ndarray]:
        split, parts = self.splits[name], []
        jobs = map(Job, np.array_split(np.arange(len(split)), -(-len(split) // _LOADING_BATCH)))
        with progress_bar(f"reading the {name} images", len(split)) as advance:
            for job, images, labels in self.load(split, jobs, 0 if len(split) < _FEW_IMAGES else None):
                parts.append((images.clone(), labels.clone()))  # frees the workers' shared memory
                advance(len(job.positions))
        images, labels = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        if not len(images):
            raise InputError(f"None of the {name} images can be read. Check data.root.")
        return images, labels.cpu().numpy()

    def _augments_itself(self) -> bool:
        """Holding a user's data set in memory would freeze its own random transforms."""
        source, decode = self.splits["train"].source, Decoder.of(self.config)
        if not isinstance(source, DatasetSource):
            return False
        try:
            pairs = (
                [source.picture(index % len(source.labels), seed) for seed in (0, index + 1)] for index in range(16)
            )
            return any(not torch.equal(decode(first), decode(second)) for first, second in pairs)
        except Unreadable:
            return False

    def _skip(self, name: str, reason: str) -> None:
        if name not in self.skipped:
            self.skipped.add(name)
            log.warning(f"Skipping {name}: {reason}.")


def open_data(
    config: Config,
    device: torch.device,
    workers: int = 0,
    index: Path | None = None,
    fixed: bool = False,
    datasets: Sequence[Any] | None = None,
) -> tuple[Config, Data]:
    """The data, and the config with what it left to the data filled in. See `indexed_sources` for `index`."""
    sources = _sources(config.data, index, fixed, datasets)
    if config.data.classes not in (None, len(sources.classes)):
        raise InputError(f"data.classes is {config.data.classes}, but the data has {len(sources.classes)}. Remove it.")
    if len(sources.classes) < 2:
        raise InputError("The data has one class, and classifying needs at least 2.")
    splits, notes = _splits(config.data, sources)
    facts = NAMED_SETS.get(config.data.name, {})
    given = config.data
    if not facts and (None in (given.image_size, given.channels, given.mean, given.std) or given.crop == "auto"):
        facts = survey(given, splits["train"], sum(map(len, splits.values())))
    config = with_facts(config, facts | {"classes": len(sources.classes)})
    return config, Data(config.data, sources.classes, splits, device, workers, notes)


def _sources(data: DataConfig, index: Path | None, fixed: bool, datasets: Sequence[Any] | None) -> Sources:
    if datasets is not None:
        return dataset_sources(*datasets)
    if data.name == "custom":
        raise InputError("This run's data came from Python. Pass the same `datasets` again, or name a folder.")
    if data.name == "fashion_mnist":
        if data.root:
            log.warning(
                f"data.root is ignored, as data.name is the embedded set. For the images in {data.root}, "
                "train with the `folder` recipe, or evaluate with --data."
            )
        return embedded_sources()
    if data.name in RELEASES:
        return cifar_sources(data.name, Path(data.root or "data").expanduser())
    if data.root is None:
        raise InputError(f"data.name is '{data.name}', which needs a folder of images. Add data.root=PATH.")
    return indexed_sources(Path(data.root).expanduser(), index, fixed)


def _splits(data: DataConfig, sources: Sources) -> tuple[dict[str, Split], list[str]]:
    given = {"train": sources.train, "validation": sources.validation, "test": sources.test}
    splits = {name: Split.whole(source) for name, source in given.items() if source is not None}
    notes = []

    def hold_out(name: str, fraction: float) -> None:
        splits["train"], splits[name] = splits["train"].hold_out(fraction, derive_seed(data.split_seed, name))
        if not len(splits[name]):
            raise InputError(f"No class has images to spare for a {name} split. Add images, or raise data.limit.")

    if "test" not in splits:
        hold_out("test", data.test_fraction)
        notes.append(
            f"The data has no test split, so {data.test_fraction:.0%} of each class is held out as one "
            f"(data.split_seed={data.split_seed})."
        )
    splits = {name: split.limited(data.limit, derive_seed(data.split_seed, "limit")) for name, split in splits.items()}
    if data.validation_fraction and "validation" not in splits:
        hold_out("validation", data.validation_fraction)
    elif data.validation_fraction:
        notes.append("The data has its own validation split, so data.validation_fraction holds out nothing.")
    return splits, notes
