"""Labelled images, wherever they are kept."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Picture = Path | bytes | Image.Image | np.ndarray | Tensor  # bytes are a file's content

SPLITS = ("train", "validation", "test")


class Unreadable(Exception):
    """An image that cannot be decoded. The message is the reason."""


class Source(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def picture(self, index: int, seed: int = 0) -> Picture: ...

    def name(self, index: int) -> str: ...


@dataclass
class Notes:
    """What a reader tells the user: how it understood the data, and what it left out or doubts."""

    understood: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Sources:
    classes: list[str]
    splits: dict[str, Source]  # some of `SPLITS`
    notes: Notes = field(default_factory=Notes)
    group_column: str | None = None  # its name as the data spells it
    # For each split that has that column, each image's group: a hash from 0 that means the same in any data,
    # or -1 where the cell is empty.
    groups: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "test" not in self.splits and "validation" in self.splits:  # the only held-out split is the test split
            self.splits["test"] = self.splits.pop("validation")
            if "validation" in self.groups:
                self.groups["test"] = self.groups.pop("validation")


@dataclass(frozen=True)
class ArraySource:
    images: Tensor  # (images, channels, height, width)
    labels: np.ndarray
    prepared: bool = False  # at the network's size, on its device
    readable: np.ndarray | None = None  # where some were not, and blanks keep their places

    def picture(self, index: int, seed: int = 0) -> Tensor:
        if self.readable is not None and not self.readable[index]:
            raise Unreadable("it could not be decoded")
        return self.images[index]

    def name(self, index: int) -> str:
        return f"image {index}"


@dataclass(frozen=True)
class FileSource:
    """Paths as one run of bytes. A million Python strings would be copied into every loader worker."""

    root: Path
    paths: np.ndarray
    ends: np.ndarray
    labels: np.ndarray
    # Where some files lie in tars, a row for each file: how many bytes of its path name the tar (-1 for none),
    # and its offset and size there.
    members: np.ndarray | None = None

    def picture(self, index: int, seed: int = 0) -> Path | bytes:
        if self.members is None or self.members[index, 0] < 0:
            return self.file(index)
        _, offset, size = self.members[index].tolist()
        try:
            with self.file(index).open("rb", buffering=0) as archive:
                return os.pread(archive.fileno(), size, offset)
        except OSError as error:
            raise Unreadable(error.strerror) from None

    def file(self, index: int) -> Path:
        """The image's own file, or its tar."""
        length = -1 if self.members is None else self.members[index, 0]
        return self.root / os.fsdecode(self.path(index)[: None if length < 0 else length])

    def name(self, index: int) -> str:
        return os.fsdecode(self.path(index))

    def names(self) -> Iterator[str]:
        paths, start, codec = self.paths.data, 0, (sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())
        for end in self.ends.data:
            yield str(paths[start:end], *codec)  # as `os.fsdecode`, which is slower
            start = end

    def path(self, index: int) -> bytes:
        return self.paths.data[self.ends.item(index - 1) if index else 0 : self.ends.item(index)].tobytes()

    def selected(self, indices: np.ndarray, labels: np.ndarray) -> "FileSource":
        lengths = np.diff(self.ends, prepend=0)[indices]
        paths, chosen = memoryview(self.paths.data), bytearray()
        for end, length in zip(self.ends[indices].data, lengths.data, strict=True):
            chosen += paths[end - length : end]
        members = None if self.members is None else self.members[indices]
        return FileSource(self.root, np.frombuffer(chosen, np.uint8), lengths.cumsum(), labels, members)


@dataclass(frozen=True)
class Relabelled:
    """Another source's images, under other class numbers."""

    source: Source
    labels: np.ndarray

    def picture(self, index: int, seed: int = 0) -> Picture:
        return self.source.picture(index, seed)

    def name(self, index: int) -> str:
        return self.source.name(index)


def embedded_sources() -> Sources:
    classes = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
    with np.load(Path(__file__).parent / "fashion_mnist" / "images.npz") as arrays:
        splits: dict[str, Source] = {
            split: ArraySource(torch.from_numpy(arrays[f"{split}_images"]), arrays[f"{split}_labels"].astype(np.int64))
            for split in ("train", "test")
        }
    return Sources(classes, splits)
