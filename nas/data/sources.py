"""Labelled images, wherever they are kept."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nas.errors import InputError
from nas.progress import progress_bar

Picture = Path | Image.Image | Tensor  # a tensor is (channels, height, width), of bytes or floats


class Unreadable(Exception):
    """An image that cannot be decoded. The message is the reason."""


class Source(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def picture(self, index: int, seed: int = 0) -> Picture: ...

    def name(self, index: int) -> str: ...


class Sources(NamedTuple):
    classes: list[str]
    train: Source
    test: Source | None = None
    validation: Source | None = None


@dataclass(frozen=True)
class ArraySource:
    images: Tensor
    labels: np.ndarray
    prepared: bool = False  # at the network's size, on its device

    def picture(self, index: int, seed: int = 0) -> Tensor:
        return self.images[index]

    def name(self, index: int) -> str:
        return f"image {index}"


@dataclass(frozen=True)
class FileSource:
    """Paths as one run of bytes. A million Python strings would be copied into every loader worker."""

    root: Path
    paths: Tensor
    ends: Tensor
    classes: Tensor

    @property
    def labels(self) -> np.ndarray:
        return self.classes.numpy()

    def picture(self, index: int, seed: int = 0) -> Path:
        return self.root / self.name(index)

    def name(self, index: int) -> str:
        ends = self.ends.numpy()
        return os.fsdecode(self.paths.numpy()[ends[index - 1] if index else 0 : ends[index]].tobytes())


class DatasetSource:
    """A user's map-style `Dataset` of (image, label) pairs."""

    def __init__(self, dataset: Any, split: str) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or len(dataset) == 0:
            raise InputError(f"The {split} data must be a Dataset with a length, and not be empty.")
        self.dataset, self.split = dataset, split
        self.labels = self._read_labels()

    def _read_labels(self) -> np.ndarray:
        size, targets = len(self.dataset), getattr(self.dataset, "targets", ())
        try:
            if len(targets) != size or any(self._label(i) not in (None, int(targets[i])) for i in (0, size - 1)):
                with progress_bar(f"reading the {self.split} labels", size) as advance:
                    targets = []
                    for index in range(size):
                        targets.append(self._label(index) or 0)  # an unreadable item's label is never used
                        advance(1)
            labels = np.array([float(target) for target in targets])
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise InputError(f"Each item of the {self.split} data must be (image, class number): {error}") from error
        if labels.min() < 0 or (labels % 1).any():
            raise InputError(f"The labels of the {self.split} data must be whole numbers from 0.")
        return labels.astype(np.int64)

    def _label(self, index: int) -> float | None:
        try:
            return float(self.dataset[index][1])
        except OSError:
            return None

    def picture(self, index: int, seed: int = 0) -> Picture:
        try:
            with _seeded(seed):  # the data set may augment its images itself
                image = self.dataset[int(index)][0]
        except OSError as error:  # as Pillow raises
            raise Unreadable(str(error)) from None
        if isinstance(image, Image.Image):
            return image
        if isinstance(image, str | os.PathLike):
            return Path(image)
        return self._as_tensor(image)

    def _as_tensor(self, image: Any) -> Tensor:
        if isinstance(image, np.ndarray):
            image = torch.tensor(image.copy())
            if image.dim() == 3 and image.shape[2] <= 4 < image.shape[0]:
                image = image.permute(2, 0, 1)
        usable = isinstance(image, Tensor) and (image.dtype == torch.uint8 or image.is_floating_point())
        if not usable or image.dim() not in (2, 3):
            raise InputError(
                f"Images of the {self.split} data must be PIL images, paths, or arrays of bytes or floats "
                "shaped (channels, height, width)."
            )
        image = image.detach().cpu().reshape(-1, *image.shape[-2:])
        return image.float() if image.is_floating_point() else image

    def name(self, index: int) -> str:
        return f"{self.split} item {index}"


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def dataset_sources(train: Any, test: Any = None, validation: Any = None) -> Sources:
    given = {"training": train, "test": test, "validation": validation}
    sources = {split: DatasetSource(data, split) for split, data in given.items() if data is not None}
    count = max(int(source.labels.max()) for source in sources.values()) + 1
    names = [str(name) for name in getattr(train, "classes", ())]
    classes = names if len(names) >= count else [str(label) for label in range(count)]
    return Sources(classes, sources["training"], sources.get("test"), sources.get("validation"))


def embedded_sources() -> Sources:
    classes = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
    with np.load(Path(__file__).parent / "fashion_mnist" / "images.npz") as arrays:
        train, test = (
            ArraySource(torch.from_numpy(arrays[f"{split}_images"]), arrays[f"{split}_labels"].astype(np.int64))
            for split in ("train", "test")
        )
    return Sources(classes, train, test)
