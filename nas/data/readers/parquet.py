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
from nas.data.readers.columns import Columns, choose_columns, column_named, names_labels
from nas.data.readers.finder import Finder
from nas.data.readers.labelled_rows import Batch, labelled_rows
from nas.data.readers.labels import ONE_LABEL_EACH
from nas.data.readers.names import is_only_a_split, is_usual_split, listed, role
from nas.data.readers.table_text import Table, with_image_column
from nas.data.sources import SPLITS, Notes, Sources, Unreadable
from nas.errors import InputError

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)")
_IMAGES_AT_ONCE, _SAMPLED = 32, 2000


@dataclass(frozen=True)
class ParquetSource:
    files: list[Path]
    copies: list[Path]
    places: np.ndarray  # each image's file and row
    labels: np.ndarray

    def picture(self, index: int, seed: int = 0) -> bytes:
        if not (content := read_blob(self.file(index), int(self.places[index, 1]))):
            raise Unreadable("the row holds no image")
        return content

    def file(self, index: int) -> Path:
        return self.copies[self.places[index, 0]]

    def name(self, index: int) -> str:
        return f"row {self.places[index, 1]} of {self.files[self.places[index, 0]].name}"


def holds_images(path: Path) -> bool:
    """Or else it may be a table of their names."""
    with _opened(path) as file:
        return any(_is_image(field.type) for field in file.schema_arrow)


def parquet_sources(files: list[Path], data: DataConfig) -> Sources:
    notes = Notes()
    splits = _splits(files, notes)
    files = list(splits)
    image, columns, names = _understand(files[0], data)
    notes.understood.append(f"Read {listed(files, 4)}: images in '{image}', {columns.described()}.")
    read = [_labels_and_splits(path, columns, splits[path], names) for path in files]
    copies = [cached_path(data, "parquet", (file_stamp(path), image)) for path in files]
    labels, row_splits = (np.concatenate(parts) for parts in zip(*read, strict=True))
    places = np.concatenate(
        [np.stack([np.full(len(own), n), np.arange(len(own))], 1) for n, (own, _) in enumerate(read)]
    )
    if unknown := int((row_splits < 0).sum()):
        notes.warnings.append(f"Left out {unknown:,} row(s) whose split is not train, val or test.")

    def source(own: np.ndarray, classes: np.ndarray, rows: np.ndarray) -> ParquetSource:
        return ParquetSource(files, copies, own[rows], classes)

    batches = [
        Batch(split, labels[own], partial(source, places[own]), f"the {split} split")
        for number, split in enumerate(SPLITS)
        if (own := row_splits == number).any()
    ]
    sources = labelled_rows(batches, listed(files, 4), notes, names)
    used = [each.places[:, 0] for each in sources.splits.values() if isinstance(each, ParquetSource)]
    needed = np.unique(np.concatenate(used)).tolist()
    with progress_bar("copying the images out of Parquet", len(needed)) as advance:
        for number in needed:
            build_once(copies[number], partial(_images, files[number], image))
            advance(1)
    return sources


def parquet_table(path: Path, finder: Finder, image_column: str | None) -> Table:
    with _opened(path) as file:
        header, count = _plain_columns(file.schema_arrow), file.metadata.num_rows

    def rows() -> Iterator[tuple[int, list[str]]]:
        return enumerate(_text_rows(path, header))

    draw = random.Random(0)
    sample = [row for _, row in rows() if draw.random() * count < _SAMPLED]
    return with_image_column(path, header, rows, sample, finder, image_column, unit="row")


def _splits(files: list[Path], notes: Notes) -> dict[Path, str]:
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
            notes.warnings.append(f"Only {len(own)} of the {int(match[2])} files of the {split} split are read.")
    if not chosen:
        raise InputError(f"None of {listed(files)} is a split with labels.")
    return chosen


def _understand(path: Path, data: DataConfig) -> tuple[str, Columns, list[str] | None]:
    """The column of images, those of labels and splits, and the classes' names if the file has them."""
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
    images = [field.name for field in schema if _is_image(field.type)]
    if data.image_column is not None:
        images = [images[column_named(images, data.image_column, "image_column", path)]]
    if len(images) != 1:
        raise InputError(f"In {path}, each of {listed(images)} could be the image. Choose with data.image_column.")
    header, label_column = _plain_columns(schema), data.label_column
    nested = [name for name in schema.names if name not in (*header, *images)]
    wanted = [name for name in nested if name == label_column or (label_column is None and names_labels(name))]
    if wanted and (label_column or not any(map(names_labels, header))):
        raise InputError(f"The column '{wanted[0]}' of {path} holds no single label. {ONE_LABEL_EACH}")
    declared = {name: names for name in header if (names := _class_names(schema, name))}
    if label_column is None and len(declared) == 1:
        label_column = next(iter(declared))
        if not names_labels(label_column) and (rivals := list(filter(names_labels, header))):
            both = listed(f"'{name}'" for name in (label_column, *rivals))
            raise InputError(f"In {path}, each of {both} could be the label. Choose one with data.label_column.")
    draw = random.Random(0)
    sample = [row for row in _text_rows(path, header) if draw.random() * count < _SAMPLED]
    columns = choose_columns(header, sample, set(), label_column, path)
    return images[0], columns, declared.get(header[columns.labels[0]])


def _class_names(schema: Any, column: str) -> list[str] | None:
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        return [str(name) for name in feature["names"]]
    return None


def _labels_and_splits(
    path: Path, columns: Columns, split: str, names: list[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
    label = columns.header[columns.labels[0]]
    if label not in schema.names:
        return np.full(count, ""), np.full(count, SPLITS.index(split))
    if _class_names(schema, label) not in (names, None):
        raise InputError(f"{path} names other classes than the files beside it. Keep one data set in a folder.")
    labels, splits = [], []
    for row in _text_rows(path, list(columns.header)):
        labels.append(columns.label(row))
        own = split if columns.split is None or split != "train" else columns.split_of(row)
        splits.append(-1 if own is None else SPLITS.index(own))
    return np.array(labels, str), np.array(splits, np.int64)


def _text_rows(path: Path, header: list[str]) -> Iterator[list[str]]:
    """A column that the file lacks is empty."""
    with _opened(path) as file:
        for batch in file.iter_batches(columns=[name for name in header if name in file.schema_arrow.names]):
            values, nothing = batch.to_pydict(), [None] * len(batch)
            for row in zip(*(values.get(name, nothing) for name in header), strict=True):
                yield ["" if value is None else _text(value) for value in row]


def _text(value: Any) -> str:
    return ";".join(map(str, value)) if isinstance(value, list) else str(value)


def _images(path: Path, column: str) -> Iterator[bytes]:
    with _opened(path) as file:
        for batch in file.iter_batches(_IMAGES_AT_ONCE, columns=[column], use_threads=False):
            for image in batch[column].to_pylist():
                if isinstance(image, dict) and not image["bytes"] and image.get("path"):
                    beside = path.parent / image["path"]
                    yield beside.read_bytes() if beside.is_file() else b""
                else:
                    yield (image["bytes"] if isinstance(image, dict) else image) or b""


def _is_image(kind: Any) -> bool:
    import pyarrow.types as types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind)


def _plain_columns(schema: Any) -> list[str]:
    import pyarrow.types as types

    return [field.name for field in schema if not types.is_nested(field.type) and not _is_image(field.type)]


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
