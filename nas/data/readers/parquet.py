"""Parquet files, as Hugging Face hands them out. Their images are copied into the cache, to be read in any order."""

import json
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from nas.common.progress import progress_bar
from nas.config import DataConfig
from nas.data.blobs import build_once, cached_path, file_stamp, read_blob
from nas.data.readers.columns import Columns, Row, choice, choose_columns, column_named, label_names
from nas.data.readers.finder import Finder
from nas.data.readers.labels import ONE_LABEL_EACH
from nas.data.readers.names import is_only_a_split, is_usual_split, listed, role
from nas.data.readers.rows import Rows
from nas.data.readers.table_text import Table, with_image_column
from nas.data.sources import SPLITS, Notes, Sources, Unreadable
from nas.errors import InputError

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)")
_NAMES_A_FILE = b"the file "  # in the cache, in place of a copy that would go stale
_IMAGES_AT_ONCE, _SAMPLED = 32, 2000


@dataclass(frozen=True)
class ParquetSource:
    files: list[Path]
    copies: list[Path]
    places: np.ndarray  # each image's file and row
    labels: np.ndarray

    def picture(self, index: int, seed: int = 0) -> bytes | Path:
        file, row = self.places[index].tolist()
        if not (content := read_blob(self.copies[file], row)):
            raise Unreadable("the row holds no image")
        is_named = content.startswith(_NAMES_A_FILE)
        return self.files[file].parent / content.removeprefix(_NAMES_A_FILE).decode() if is_named else content

    def file(self, index: int) -> Path:
        """Changes when the image does."""
        with suppress(Unreadable):
            if isinstance(picture := self.picture(index), Path):
                return picture
        return self.copies[self.places[index, 0]]

    def name(self, index: int) -> str:
        return f"row {self.places[index, 1]} of {self.files[self.places[index, 0]].name}"


def holds_images(path: Path) -> bool:
    """Or else it may be a table of their names."""
    with _opened(path) as file:
        return any(_is_image(field.type) for field in file.schema_arrow)


def parquet_header(path: Path) -> list[str]:
    """The columns that hold texts and numbers."""
    with _opened(path) as file:
        import pyarrow.types as types

        return [each.name for each in file.schema_arrow if not types.is_nested(each.type) and not _is_image(each.type)]


def parquet_table(path: Path, split: str | None, finder: Finder, image_column: str | None) -> Table:
    header = parquet_header(path)
    table = Table(path, split, header, lambda: enumerate(_text_rows(path, header)), _sample(path, header), "row")
    return with_image_column(table, finder, image_column)


def parquet_sources(files: list[Path], data: DataConfig) -> Sources:
    def source(own: np.ndarray, labels: np.ndarray) -> ParquetSource:
        return ParquetSource(chosen, copies, places[own], labels)

    rows = Rows(data, listed(files, 4), lambda own: map(source(np.array(own), np.zeros(0)).name, range(len(own))))
    splits = _splits(files, data, rows.notes)
    chosen, starts = list(splits), []
    image, columns, declared = _understand(chosen[0], data)
    rows.notes.understood.append(f"Read {listed(chosen, 4)}: images in '{image}', {columns.described()}.")
    for path, split in splits.items():
        if _class_names(path).get(columns.header[columns.labels[0]]) not in (declared, None):
            raise InputError(f"{path} names other classes than the files beside it. Keep one data set in a folder.")
        starts.append(len(rows))
        rows.add(columns, split, _text_rows(path, columns.header))
    numbers = np.searchsorted(starts, np.arange(len(rows)), "right") - 1
    places = np.stack([numbers, np.arange(len(rows)) - np.array(starts)[numbers]], 1)
    copies = [cached_path(data, "parquet", (file_stamp(path), image, _NAMES_A_FILE)) for path in chosen]
    rows.settle(rows.written_splits(), declared)
    sources = rows.sources(source)
    needed = np.unique(numbers[rows.kept]).tolist()
    with progress_bar("copying the images out of Parquet", len(needed)) as advance:
        for number in needed:
            build_once(copies[number], partial(_images, chosen[number], image))
            advance(1)
    return sources


def _splits(files: list[Path], data: DataConfig, notes: Notes) -> dict[Path, str]:
    """The files to read, the training ones first."""
    roles: dict[Path, str | None] = {path: role(path.stem) or role(path.parent.name) for path in files}
    if "train" not in roles.values():  # then a folder such as `blood_test` names no split
        places = {path: role(path.parent.name) if is_only_a_split(path.parent.name) else None for path in files}
        roles = {path: role(path.stem) or places[path] or "train" for path in files}
    names = {path: match[1] if (match := _SHARD.match(path.stem)) else path.stem for path in files}
    plain = {roles[path] for path in files if is_usual_split(names[path])}
    for path in files:  # beside `test`, `test_ood` is another split and no further part
        if roles[path] in plain and role(names[path]) and not is_only_a_split(names[path]):
            roles[path] = None
    if others := [path for path, split in roles.items() if split not in SPLITS]:
        notes.warnings.append(f"Left out, as no split is named so: {listed(others)}.")
    chosen = {path: split for split in SPLITS for path in files if roles[path] == split}
    for split in SPLITS:
        own = [path for path in chosen if chosen[path] == split]
        if len(folders := sorted({path.parent for path in own})) > 1 and not any("=" in each.name for each in folders):
            raise InputError(f"Each of {listed(folders)} has a {split} split. Set data.root to one of them.")
        if own and (match := _SHARD.match(own[0].stem)) and len(own) < int(match[2]):
            lack = f"Only {len(own)} of the {int(match[2])} files of the {split} split are there."
            if split != "train" and data.edition != 1:  # they may be sorted by class
                raise InputError(f"{lack} A score on those would not be the split's. Add the rest, or rename these.")
            notes.warnings.append(lack)
    if not chosen:
        raise InputError(f"None of {listed(files)} is a split with labels.")
    return chosen


def _understand(path: Path, data: DataConfig) -> tuple[str, Columns, list[str] | None]:
    """The column of images, the other columns, and the classes' names if the file has them."""
    with _opened(path) as file:
        schema = file.schema_arrow
    images, header = [field.name for field in schema if _is_image(field.type)], parquet_header(path)
    if data.image_column is not None:
        images = [images[column_named(images, data.image_column, "image_column", path)]]
    if len(images) != 1:
        raise choice(images, "image_column", path, f"If one has masks: {ONE_LABEL_EACH}")
    named = [data.label_column] if data.label_column else label_names(schema.names, data, images[0])
    nested = [name for name in schema.names if name not in (*header, *images)]
    if nested and (set(named) <= set(nested) if named else not header):
        raise InputError(f"The column '{(named or nested)[0]}' of {path} holds no single label. {ONE_LABEL_EACH}")
    declared = {name: names for name, names in _class_names(path).items() if name in header}
    if len(declared) == 1 and not data.label_column:
        if (rivals := [name for name in named if name in header]) and declared.keys().isdisjoint(rivals):
            raise choice([*declared, *rivals], "label_column", path)
        data = data.model_copy(update={"label_column": next(iter(declared))})
    columns = choose_columns(header, _sample(path, header), set(), data, path)
    return images[0], columns, declared.get(header[columns.labels[0]])


def _class_names(path: Path) -> dict[str, list[str]]:
    """For each column that declares them."""
    with _opened(path) as file, suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, own["names"])) for name, own in features.items() if "names" in own}
    return {}


def _sample(path: Path, header: Row) -> list[list[str]]:
    with _opened(path) as file:
        count, draw = file.metadata.num_rows, random.Random(0)
    return [row for row in _text_rows(path, header) if draw.random() * count < _SAMPLED]


def _text_rows(path: Path, header: Row) -> Iterator[list[str]]:
    """A column that the file lacks is empty, and so is NaN."""
    with _opened(path) as file:
        for batch in file.iter_batches(columns=[name for name in header if name in file.schema_arrow.names]):
            values, nothing = batch.to_pydict(), [None] * len(batch)
            for row in zip(*(values.get(name, nothing) for name in header), strict=True):
                yield ["" if value is None or value != value else str(value) for value in row]


def _images(path: Path, column: str) -> Iterator[bytes]:
    with _opened(path) as file:
        for batch in file.iter_batches(_IMAGES_AT_ONCE, columns=[column], use_threads=False):
            for image in batch[column].to_pylist():
                if isinstance(image, dict) and not image["bytes"] and image.get("path"):
                    yield _NAMES_A_FILE + image["path"].encode()
                else:
                    yield (image["bytes"] if isinstance(image, dict) else image) or b""


def _is_image(kind: Any) -> bool:
    import pyarrow.types as types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not find_spec("pyarrow"):
        raise InputError(f"Reading {path} needs one more package: pip install pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a row group larger than memory is read a page at a time.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield file
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise InputError(f"Cannot read {path} as Parquet ({error}). Is it whole?") from None
