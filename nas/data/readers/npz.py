"""Arrays of images and labels in NumPy's files, as MedMNIST and Keras hand them out."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from nas.common import limits
from nas.config import DataConfig
from nas.data.arrays import refuse_signals
from nas.data.blobs import build_once, cached_path, file_stamp, read_blob
from nas.data.deep_files import array_header
from nas.data.readers.columns import choose_columns, chosen, label_names, names_labels, sampled
from nas.data.readers.labels import ONE_LABEL_EACH, flat_labels
from nas.data.readers.names import is_only_a_split, role, without_role
from nas.data.readers.rows import Rows
from nas.data.sources import SPLITS, Picture, Sources
from nas.errors import InputError, listed

_IN_MEMORY = 2**28  # bytes; a larger array is unpacked into the cache
_JOINED = re.compile(r"^([xy])(train|test|val|valid)$|^(train|test|val|valid)([xy])$", re.IGNORECASE)  # as in Xtrain


@dataclass(frozen=True)
class Stored:
    """An array whose header alone has been read."""

    file: Path
    member: str  # of an .npz, or else empty
    name: str
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype

    def __str__(self) -> str:
        return f"'{self.name}' in {self.file}"

    def load(self) -> np.ndarray:
        if self.dtype.hasobject:
            raise InputError(f"{self} holds Python objects, which are never loaded. Save it as numbers or as text.")
        with _opened(self.file, self.member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


@dataclass(frozen=True)
class Stack:
    stored: Stored
    images: np.ndarray | Path  # in memory, or unpacked into the cache
    axis: str

    def picture(self, row: int) -> Picture:
        """Grey and colour bytes go through Pillow, and so give the pixels that their files would."""
        if isinstance(self.images, Path):
            image = np.frombuffer(read_blob(self.images, row), self.stored.dtype).reshape(self.stored.shape[1:])
        else:
            image = self.images[row]
        if image.dtype == np.uint8 and image.ndim == 3:
            if image.shape[0] in (1, 3) and image.shape[2] > 4 and self.axis != "last":
                image = image.transpose(1, 2, 0)
            elif image.shape[2] not in (1, 3) or image.shape[0] <= 4 or self.axis == "first":
                return image
            image = image.squeeze(2) if image.shape[2] == 1 else image
        return Image.fromarray(image) if image.dtype == np.uint8 else image

    def file(self, row: int) -> Path:
        return self.stored.file

    def names(self, rows: list[int]) -> list[str]:
        return [f"{self.stored.name}[{row}] of {self.stored.file.name}" for row in rows]


def npz_sources(files: list[Path], data: DataConfig) -> Sources:
    arrays, rows = [array for file in files for array in _headers(file)], Rows(data, listed(files))
    is_alone = len(files) == 1 and not is_only_a_split(files[0].stem)  # `blood_test.npz` is all the data there is
    roles = {array: _parts(array.name)[0] or (None if is_alone else role(array.file.stem)) for array in arrays}
    stacks = [array for array in arrays if len(array.shape) in (3, 4) and array.dtype.kind in "biuf"]
    if not (stacks := [stack for stack in stacks if set(stack.shape[1:]) != {1}]):
        found = listed(f"'{array.name}' {array.shape} of {array.dtype}" for array in arrays) or "nothing"
        raise InputError(
            f"{listed(files)} holds no images: it has {found}. They must be numbers, shaped (images, height, width) "
            "or with an axis of channels too."
        )
    used: set[Stored] = set()
    for split in SPLITS if "train" in map(roles.get, stacks) else (None, *SPLITS[1:]):
        if own := [stack for stack in stacks if roles[stack] == split]:
            others = [array for array in arrays if roles[array] == split and array not in stacks]
            used |= _add_split(rows, own, others, split)
    if unread := [repr(array.name) for array in arrays if array not in used]:
        rows.notes.understood.append(f"Not read: {listed(unread)}.")
    return rows.own_images()


def _add_split(rows: Rows, stacks: list[Stored], others: list[Stored], split: str | None) -> set[Stored]:
    """Each of the `others` that has a value for every image is a column. Returns the arrays that are read."""
    data, names = rows.data, [_parts(stack.name)[1] for stack in stacks]
    if len({stack.file for stack in stacks}) > 1 and len(set(names)) < len(names):
        raise InputError(f"Each of {listed(stacks)} could be the images. Set data.root to one file.")
    likely = [place for place, name in enumerate(names) if not names_labels(name)] or list(range(len(names)))
    wanted = data.image_column and _parts(data.image_column)[1]  # `train_images` chooses `test_images` too
    images = stacks[place := chosen(names, likely, wanted, "image_column", stacks[0].file)]
    refuse_signals(images.shape[1:], data, str(images))
    columns = {_parts(each.name)[1]: each for each in others if each.shape[:1] == images.shape[:1]}
    if not columns and split in SPLITS[1:]:
        rows.notes.warnings.append(f"{images} is left out, as it has no labels.")
        return set()
    if not columns:
        count = images.shape[0]
        raise InputError(f"No array beside {images} has a label for each of its {count:,} images. {ONE_LABEL_EACH}")
    header, wanted = list(columns), data.label_column and _parts(data.label_column)[1]
    likely = [header.index(name) for name in label_names(header, data, names[place])]
    label = header[chosen(header, likely, wanted, "label_column", images.file)]
    is_plain = {name: math.prod(each.shape[1:]) == 1 and not each.dtype.hasobject for name, each in columns.items()}
    header = [name for name in header if is_plain[name] or name == label]
    cells = list(zip(*(_texts(columns[name]) for name in header), strict=True))
    settings = data.model_copy(update={"label_column": label} | ({"split_column": False} if data.edition == 1 else {}))
    found = choose_columns(header, sampled(cells, len(cells)), set(), settings, images.file)
    axis = "auto" if data.channels in (1, 3) else data.channel_axis
    rows.add(Stack(images, _unpacked(images, data), axis), found, split, cells)
    rows.notes.understood.append(f"Read {images}, with the {found.described()}.")
    return {images, *(columns[header[n]] for n in (*found.labels, *found.groups, found.split) if n is not None)}


def _texts(array: Stored) -> list[str]:
    values = flat_labels(array.load(), array)
    return ["" if each != each else str(each) for each in (values * 1 if values.dtype == bool else values).tolist()]


def _parts(name: str) -> tuple[str | None, str]:
    """An array's split, and the name that it shares with the other splits' arrays."""
    spaced = _JOINED.sub(r"\1\3_\2\4", name)
    return (role(spaced), "_".join(without_role(spaced))) if role(spaced) else (None, name)


def _headers(file: Path) -> Iterator[Stored]:
    with _opened(file, "") as stream:
        is_zip = file.suffix.lower() == ".npz"
        members = [name for name in zipfile.ZipFile(stream).namelist() if name.endswith(".npy")] if is_zip else [""]
    for member in members:
        with _opened(file, member) as stream:
            stored = Stored(file, member, member.removesuffix(".npy") or file.stem, *array_header(stream))
        if math.prod(stored.shape) * stored.dtype.itemsize > limits.ARRAY_BYTES:
            raise InputError(f"{stored} is larger than the limit of {limits.ARRAY_BYTES // 2**30} GB.")
        yield stored


def _unpacked(images: Stored, data: DataConfig) -> np.ndarray | Path:
    if math.prod(images.shape[1:]) > limits.IMAGE_VALUES:
        raise InputError(f"The images of {images} have more than the limit of {limits.IMAGE_VALUES:,} values each.")
    size = math.prod(images.shape[1:]) * images.dtype.itemsize
    if images.shape[0] * size <= _IN_MEMORY or images.is_fortran:  # in that order, no image lies together
        return images.load()

    def contents() -> Iterator[bytes]:
        with _opened(images.file, images.member) as file:
            array_header(file)
            for _ in range(images.shape[0]):
                if len(image := file.read(size)) < size:
                    raise EOFError("it is cut short")
                yield image

    build_once(path := cached_path(data, "arrays", (file_stamp(images.file), images.member)), contents)
    return path


@contextmanager
def _opened(file: Path, member: str) -> Iterator[IO[bytes]]:
    try:
        with zipfile.Path(file, member).open("rb") if member else file.open("rb") as stream:
            yield stream
    except Exception as error:  # zip, zlib and NumPy raise many kinds
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {file} as NumPy's arrays ({reason}). Is it whole?") from None
