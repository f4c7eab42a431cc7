"""Parquet files, as Hugging Face hands them out. Their images are copied into the cache, to be read in any order."""

import json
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
from nas.data.readers.columns import Columns, Row, choose_columns, chosen, label_names, sampled
from nas.data.readers.finder import Finder
from nas.data.readers.labels import ONE_LABEL_EACH
from nas.data.readers.names import is_only_a_split, is_usual_split, role
from nas.data.readers.rows import Rows
from nas.data.readers.table_text import Table, with_image_column
from nas.data.sources import SPLITS, Notes, Sources, Unreadable
from nas.errors import InputError, listed

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)")
_NAMES_A_FILE = b"the file "  # in the cache, in place of a copy that would go stale
_IMAGES_AT_ONCE = 32


@dataclass(frozen=True)
class Shard:
    path: Path
    copy: Path  # of its images

    def picture(self, row: int) -> bytes | Path:
        if not (content := read_blob(self.copy, row)):
            raise Unreadable("the row holds no image")
        is_named = content.startswith(_NAMES_A_FILE)
        return self.path.parent / content.removeprefix(_NAMES_A_FILE).decode() if is_named else content

    def file(self, row: int) -> Path:
        with suppress(Unreadable):
            if isinstance(picture := self.picture(row), Path):
                return picture
        return self.copy

    def names(self, rows: list[int]) -> list[str]:
        return [f"row {row} of {self.path.name}" for row in rows]


class Schema:
    """A file's columns, by what they hold."""

    def __init__(self, path: Path) -> None:
        with _opened(path) as file:
            self.path, self.count, fields = path, file.metadata.num_rows, file.schema_arrow
        self.names = fields.names
        self.images = [
            field.name for field in fields if re.match(r"(large_)?binary|struct<.*\bbytes:", str(field.type))
        ]
        self.plain = [field.name for field in fields if not field.type.num_fields and field.name not in self.images]
        self.classes: dict[str, list[str]] = {}  # of each column that declares them
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            features = json.loads(fields.metadata[b"huggingface"])["info"]["features"]
            self.classes = {
                n: list(map(str, features[n]["names"])) for n in self.plain if "names" in features.get(n, ())
            }

    def rows(self, header: Row) -> Iterator[list[str]]:
        """A column that the file lacks is empty, and so is NaN."""
        with _opened(self.path) as file:
            for batch in file.iter_batches(columns=[name for name in header if name in self.names]):
                values, nothing = batch.to_pydict(), [None] * len(batch)
                for row in zip(*(values.get(name, nothing) for name in header), strict=True):
                    yield ["" if value is None or value != value else str(value) for value in row]

    def sample(self) -> list[Row]:
        return sampled(self.rows(self.plain), self.count)

    def table(self, split: str | None, finder: Finder, image_column: str | None) -> Table:
        """For a file that only names its images."""
        table = Table(self.path, split, self.plain, lambda: enumerate(self.rows(self.plain)), self.sample(), "row")
        return with_image_column(table, finder, image_column)


def parquet_sources(files: list[Path], data: DataConfig) -> Sources:
    rows = Rows(data, listed(files, 4))
    splits = _splits(files, data, rows.notes)
    image, columns = _understand(first := Schema(next(iter(splits))), data)
    declared = first.classes.get(label := columns.header[columns.labels[0]])
    rows.notes.understood.append(f"Read {listed(splits, 4)}: images in '{image}', {columns.described()}.")
    for path, split in splits.items():
        if (schema := Schema(path)).classes.get(label) not in (declared, None):
            raise InputError(f"{path} names other classes than the files beside it. Keep one data set in a folder.")
        shard = Shard(path, cached_path(data, "parquet", (file_stamp(path), image, _NAMES_A_FILE)))
        rows.add(shard, columns, split, schema.rows(columns.header))
    sources = rows.own_images(declared)
    needed = [rows.parts[part] for part in np.unique(rows.places(np.flatnonzero(rows.kept))[:, 0])]
    with progress_bar("copying the images out of Parquet", len(needed)) as advance:
        for shard in needed:
            build_once(shard.copy, partial(_images, shard.path, image))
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
    read = {path: split for split in SPLITS for path in files if roles[path] == split}
    for split in SPLITS:
        own = [path for path in read if read[path] == split]
        if len(folders := sorted({path.parent for path in own})) > 1 and not any("=" in each.name for each in folders):
            raise InputError(f"Each of {listed(folders)} has a {split} split. Set data.root to one of them.")
        if own and (match := _SHARD.match(own[0].stem)) and len(own) < int(match[2]):
            lack = f"Only {len(own)} of the {int(match[2])} files of the {split} split are there."
            if split != "train" and data.edition != 1:  # they may be sorted by class
                raise InputError(f"{lack} A score on those would not be the split's. Add the rest, or rename these.")
            notes.warnings.append(lack)
    if not read:
        raise InputError(f"None of {listed(files)} is a split with labels.")
    return read


def _understand(schema: Schema, data: DataConfig) -> tuple[str, Columns]:
    """The column of images, and the others."""
    path, header, declared = schema.path, schema.plain, list(schema.classes)
    image = schema.images[chosen(schema.images, [], data.image_column, "image_column", path)]
    named = [data.label_column] if data.label_column else label_names(schema.names, data, image)
    if named and set(named) <= set(schema.names) - {*header, image}:
        raise InputError(f"The column '{named[0]}' of {path} holds no single label. {ONE_LABEL_EACH}")
    if len(declared) == 1 and not data.label_column:
        rivals = declared if declared[0] in named else declared + [name for name in named if name in header]
        data = data.model_copy(update={"label_column": rivals[chosen(rivals, [], None, "label_column", path)]})
    return image, choose_columns(header, schema.sample(), set(), data, path)


def _images(path: Path, column: str) -> Iterator[bytes]:
    with _opened(path) as file:
        for batch in file.iter_batches(_IMAGES_AT_ONCE, columns=[column], use_threads=False):
            for image in batch[column].to_pylist():
                if isinstance(image, dict) and not image["bytes"] and image.get("path"):
                    yield _NAMES_A_FILE + image["path"].encode()
                else:
                    yield (image["bytes"] if isinstance(image, dict) else image) or b""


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
