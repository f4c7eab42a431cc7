"""Arrays of images and labels in NumPy's files, as MedMNIST and Keras hand them out."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from nas.common import limits
from nas.config import DataConfig
from nas.data.blobs import build_once, cached_path, file_stamp, read_blob
from nas.data.deep_files import array_header
from nas.data.readers.columns import column_named, names_labels
from nas.data.readers.labelled_rows import Batch, labelled_rows
from nas.data.readers.labels import flat_labels
from nas.data.readers.names import is_only_a_split, listed, role, without_role
from nas.data.sources import SPLITS, Notes, Picture, Sources
from nas.errors import InputError

_IN_MEMORY = 2**28  # bytes; a larger array is unpacked into the cache
_JOINED = re.compile(r"^([xy])(train|test|val|valid)$|^(train|test|val|valid)([xy])$", re.IGNORECASE)  # as in Xtrain


@dataclass(frozen=True)
class Stored:
    """An array whose header alone has been read."""

    file: Path
    member: str | None  # in an .npz
    name: str
    split: str | None
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype

    def __str__(self) -> str:
        return f"'{self.name}' in {self.file}"

    def load(self) -> np.ndarray:
        with _opened(self.file, self.member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


@dataclass(frozen=True)
class StackSource:
    stored: Stored
    image: Callable[[int], np.ndarray]
    labels: np.ndarray
    rows: np.ndarray

    def picture(self, index: int, seed: int = 0) -> Picture:
        """Grey and colour bytes go through Pillow, and so give the pixels that their files would."""
        image = self.image(int(self.rows[index]))
        if image.dtype == np.uint8 and image.ndim == 3:
            if image.shape[2] in (1, 3) and image.shape[0] > 4:
                image = image.squeeze(2) if image.shape[2] == 1 else image
            elif image.shape[0] in (1, 3) and image.shape[2] > 4:
                image = image[0] if image.shape[0] == 1 else image.transpose(1, 2, 0)
            else:
                return image
        return Image.fromarray(image) if image.dtype == np.uint8 else image

    def name(self, index: int) -> str:
        return f"{self.stored.name}[{self.rows[index]}] of {self.stored.file.name}"


def npz_sources(files: list[Path], data: DataConfig) -> Sources:
    arrays = [array for file in files for array in _headers(file)]
    if (
        len(files) == 1
        and not any(role(_spaced(array.name)) for array in arrays)
        and not is_only_a_split(files[0].stem)
    ):
        arrays = [replace(array, split=None) for array in arrays]  # `blood_test.npz` is all the data there is
    notes, batches, used = Notes(), list[Batch](), list[Stored]()
    for split in (*SPLITS, None):
        own = [array for array in arrays if array.split == split]
        stacks = [array for array in own if len(array.shape) in (3, 4) and array.dtype.kind in "biuf"]
        if not stacks or (split is None and any(batch.split == "train" for batch in batches)):
            continue
        images = _choose([a for a in stacks if not names_labels(a.name)] or stacks, data.image_column, "image_column")
        others = [array for array in own if array is not images and array.shape[:1] == images.shape[:1]]
        others = [array for array in others if len(array.shape) <= 2 or set(array.shape[1:]) == {1}]
        if not others and split in SPLITS[1:]:
            notes.warnings.append(f"{images} is left out, as it has no labels.")
            continue
        if not others:
            raise InputError(f"No array beside {images} has a label for each of its {images.shape[0]:,} images.")
        named = [array for array in others if _is_labels(array.name)] if data.label_column is None else []
        labels = _choose(named or others, data.label_column, "label_column")
        if labels.dtype.hasobject:
            raise InputError(f"{labels} holds Python objects, which are never loaded. Save it as numbers or as text.")
        texts = flat_labels(labels.load(), labels)
        source = partial(StackSource, images, _image_reader(images, data))
        batches.append(
            Batch(split or "train", texts.astype(int) if texts.dtype == bool else texts, source, str(images))
        )
        notes.understood.append(f"Read {images}, with the labels '{labels.name}'.")
        used += [images, labels]
    if not batches:
        found = listed(f"'{array.name}' {array.shape} of {array.dtype}" for array in arrays) or "nothing"
        raise InputError(
            f"{listed(files)} holds no images: it has {found}. They must be numbers, shaped (images, height, width) "
            "or with an axis of channels too."
        )
    if unread := [f"'{array.name}'" for array in arrays if array not in used]:
        notes.understood.append(f"Not read: {listed(unread)}.")
    return labelled_rows(batches, listed(files), notes)


def _is_labels(name: str) -> bool:
    return names_labels(" ".join(without_role(_spaced(name))))


def _spaced(name: str) -> str:
    return _JOINED.sub(r"\1\3_\2\4", name)


def _choose(arrays: list[Stored], wanted: str | None, key: str) -> Stored:
    if wanted is not None:  # `images` and `train_images` both choose `test_images`
        names = ["_".join(without_role(array.name)) for array in arrays]
        exact = [array for array in arrays if array.name == wanted]
        return exact[0] if exact else arrays[column_named(names, "_".join(without_role(wanted)), key, arrays[0].file)]
    if len(arrays) > 1:
        what = "images" if key == "image_column" else "labels"
        mend = "Set data.root to one file" if len({array.file for array in arrays}) > 1 else f"Choose with data.{key}"
        raise InputError(f"Each of {listed(arrays)} could be the {what}. {mend}.")
    return arrays[0]


def _headers(file: Path) -> Iterator[Stored]:
    members: list[Any] = [None]
    if file.suffix.lower() == ".npz":
        with _failures_explained(file), zipfile.ZipFile(file) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    for member in members:
        with _opened(file, member) as stream:
            shape, is_fortran, dtype = array_header(stream)
        name = member.removesuffix(".npy") if member else file.stem
        split = role(_spaced(name)) or role(file.stem)
        stored = Stored(file, member, name, split, shape, is_fortran, dtype)
        if math.prod(shape) * dtype.itemsize > limits.ARRAY_BYTES:
            raise InputError(f"{stored} is larger than the limit of {limits.ARRAY_BYTES // 2**30} GB.")
        yield stored


def _image_reader(images: Stored, data: DataConfig) -> Callable[[int], np.ndarray]:
    if math.prod(images.shape[1:]) > limits.IMAGE_VALUES:
        raise InputError(f"The images of {images} have more than the limit of {limits.IMAGE_VALUES:,} values each.")
    size = math.prod(images.shape[1:]) * images.dtype.itemsize
    if images.shape[0] * size <= _IN_MEMORY or images.is_fortran:  # in that order, no image lies together
        return images.load().__getitem__

    def contents() -> Iterator[bytes]:
        with _opened(images.file, images.member) as file:
            array_header(file)
            for _ in range(images.shape[0]):
                if len(image := file.read(size)) < size:
                    raise EOFError("it is cut short")
                yield image

    path = cached_path(data, "arrays", (file_stamp(images.file), images.member))
    build_once(path, contents)
    return partial(_cached_image, path, images)


def _cached_image(path: Path, images: Stored, row: int) -> np.ndarray:
    return np.frombuffer(read_blob(path, row), images.dtype).reshape(images.shape[1:])


@contextmanager
def _opened(file: Path, member: str | None) -> Iterator[IO[bytes]]:
    with _failures_explained(file), ExitStack() as stack:
        stream = stack.enter_context(zipfile.ZipFile(file)).open(member) if member else file.open("rb")
        yield stack.enter_context(stream)


@contextmanager
def _failures_explained(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zip, zlib and NumPy raise many kinds
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {file} as NumPy's arrays ({reason}). Is it whole?") from None
