"""Arrays of images and labels in NumPy's files, as MedMNIST and Keras hand them out."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from nas.common import limits
from nas.config import DataConfig
from nas.data.arrays import refuse_signals
from nas.data.blobs import build_once, cached_path, file_stamp, read_blob
from nas.data.deep_files import array_header
from nas.data.readers.columns import choose_columns, column_named, label_names, names_labels, refuse_settings
from nas.data.readers.labels import ONE_LABEL_EACH, flat_labels
from nas.data.readers.names import is_only_a_split, listed, role, without_role
from nas.data.readers.rows import Rows
from nas.data.sources import SPLITS, Notes, Picture, Sources
from nas.errors import InputError

_IN_MEMORY = 2**28  # bytes; a larger array is unpacked into the cache
_SAMPLED = 2000  # rows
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

    @property
    def role_free(self) -> str:
        """The name that it shares with the other splits' arrays."""
        return _role_free(self.name)

    def load(self) -> np.ndarray:
        with _opened(self.file, self.member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


@dataclass(frozen=True)
class StackSource:
    stored: Stored
    image: Callable[[int], np.ndarray]
    data: DataConfig
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0))
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def picture(self, index: int, seed: int = 0) -> Picture:
        """Grey and colour bytes go through Pillow, and so give the pixels that their files would."""
        image = self.image(int(self.rows[index]))
        if image.dtype == np.uint8 and image.ndim == 3:
            axis = "auto" if self.data.channels in (1, 3) else self.data.channel_axis
            if image.shape[2] in (1, 3) and image.shape[0] > 4 and axis != "first":
                image = image.squeeze(2) if image.shape[2] == 1 else image
            elif image.shape[0] in (1, 3) and image.shape[2] > 4 and axis != "last":
                image = image[0] if image.shape[0] == 1 else image.transpose(1, 2, 0)
            else:
                return image
        return Image.fromarray(image) if image.dtype == np.uint8 else image

    def file(self, index: int) -> Path:
        return self.stored.file

    def name(self, index: int) -> str:
        return f"{self.stored.name}[{self.rows[index]}] of {self.stored.file.name}"


def npz_sources(files: list[Path], data: DataConfig) -> Sources:
    arrays = [array for file in files for array in _headers(file)]
    if len(files) == 1 and not any(role(_spaced(each.name)) for each in arrays) and not is_only_a_split(files[0].stem):
        arrays = [replace(array, split=None) for array in arrays]  # `blood_test.npz` is all the data there is
    stacks: dict[int, StackSource] = {}  # by the number of the first row

    def source(own: np.ndarray, labels: np.ndarray) -> StackSource:
        start = max(start for start in stacks if start <= own[0])
        return replace(stacks[start], labels=labels, rows=own - start)

    rows = Rows(data, listed(files), lambda own: (source(np.array([row]), np.zeros(1)).name(0) for row in own))
    undivided = not any(array.split == "train" and _is_stack(array) for array in arrays)
    unread = dict.fromkeys(arrays)
    for split in (None if undivided else "train", *SPLITS[1:]):
        own = [array for array in arrays if array.split == split]
        if not (used := _images_and_labels(own, data, rows.notes)):
            continue
        images, labels = used
        refuse_signals(images.shape[1:], data, str(images))
        # Each other array with a value for every image is a column too.
        others = [each for each in own if each.shape[:1] == (math.prod(each.shape),) == images.shape[:1]]
        others = [labels, *(each for each in others if each is not labels and not each.dtype.hasobject)]
        header, cells = [each.role_free for each in others], list(zip(*map(_texts, others), strict=True))
        wanted = {"group_column": data.group_column, "split_column": data.split_column}
        settings = {key: False for key, name in wanted.items() if name and stacks and name not in header}
        if len(arrays) > len(own) or data.edition == 1:  # the arrays' names give the splits
            refuse_settings(data, ["split_column"], listed(files))
            settings["split_column"] = False
        chosen = data.model_copy(update=settings | {"label_column": header[0]})
        columns = choose_columns(header, cells[:: len(cells) // _SAMPLED + 1], set(), chosen, images.file)
        stacks[len(rows)] = StackSource(images, _image_reader(images, data), data)
        rows.add(columns, split, cells)
        rows.notes.understood.append(f"Read {images}, with the labels '{labels.name}'.")
        for each in (images, *(others[n] for n in (0, *columns.groups, columns.split or 0))):
            unread.pop(each, None)
    if not stacks:
        found = listed(f"'{array.name}' {array.shape} of {array.dtype}" for array in arrays) or "nothing"
        raise InputError(
            f"{listed(files)} holds no images: it has {found}. They must be numbers, shaped (images, height, width) "
            "or with an axis of channels too."
        )
    if unread:
        rows.notes.understood.append(f"Not read: {listed(repr(array.name) for array in unread)}.")
    rows.settle(rows.written_splits())
    return rows.sources(source)


def _images_and_labels(arrays: list[Stored], data: DataConfig, notes: Notes) -> tuple[Stored, Stored] | None:
    """Among those of one split."""
    if not (stacks := list(filter(_is_stack, arrays))):
        return None
    flat = [array for array in arrays if len(array.shape) <= 2 or set(array.shape[1:]) == {1}]
    flat = [array for array in flat if array.shape[:1] in [stack.shape[:1] for stack in stacks]]
    stacks = [stack for stack in stacks if stack not in flat] or stacks
    if len(stacks) > 1 and not flat:
        raise InputError(f"{listed(stacks)} could be images and masks, but none has a class for each. {ONE_LABEL_EACH}")
    images = _choose([a for a in stacks if not names_labels(a.role_free)] or stacks, data.image_column, "image_column")
    flat = [array for array in flat if array is not images and array.shape[0] == images.shape[0]]
    if not flat and images.split in SPLITS[1:]:
        notes.warnings.append(f"{images} is left out, as it has no labels.")
        return None
    if not flat:
        raise InputError(f"No array beside {images} has a label for each of its {images.shape[0]:,} images.")
    said = [] if data.label_column else label_names([array.role_free for array in flat], data, images.role_free)
    named = [array for array in flat if array.role_free in said]
    labels = _choose(named or flat, data.label_column, "label_column")
    if labels.dtype.hasobject:
        raise InputError(f"{labels} holds Python objects, which are never loaded. Save it as numbers or as text.")
    return images, labels


def _is_stack(array: Stored) -> bool:
    return len(array.shape) in (3, 4) and array.dtype.kind in "biuf"


def _texts(array: Stored) -> list[str]:
    values = flat_labels(array.load(), array)
    return ["" if each != each else str(each) for each in (values * 1 if values.dtype == bool else values).tolist()]


def _spaced(name: str) -> str:
    return _JOINED.sub(r"\1\3_\2\4", name)


def _choose(arrays: list[Stored], wanted: str | None, key: str) -> Stored:
    if wanted is not None:  # `images` and `train_images` both choose `test_images`
        exact, names = [array for array in arrays if array.name == wanted], [array.role_free for array in arrays]
        return exact[0] if exact else arrays[column_named(names, _role_free(wanted), key, arrays[0].file)]
    if len(arrays) > 1:
        what = "images" if key == "image_column" else "labels"
        mend = "Set data.root to one file" if len({array.file for array in arrays}) > 1 else f"Choose with data.{key}"
        raise InputError(f"Each of {listed(arrays)} could be the {what}. {mend}.")
    return arrays[0]


def _role_free(name: str) -> str:
    return "_".join(without_role(_spaced(name))) or name if role(_spaced(name)) else name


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
