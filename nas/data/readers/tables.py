"""Images that are named and labelled by tables."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from nas.config import DataConfig
from nas.data.readers.columns import Columns
from nas.data.readers.finder import MISSING, SEVERAL, Finder
from nas.data.readers.labels import EMPTY, ONE_LABEL_EACH
from nas.data.readers.names import listed
from nas.data.readers.rows import NO_SPLIT, Rows
from nas.data.readers.table_text import Table
from nas.data.sources import SPLITS, Notes, Sources
from nas.errors import InputError

_CHUNK = 20_000  # rows
_RAGGED = -3


@dataclass(frozen=True)
class Labelling:
    table: Table
    columns: Columns


def found_rows(table: Table, finder: Finder, columns: Columns | None) -> Iterator[tuple[list[list[str]], np.ndarray]]:
    """Some rows at a time, as wide as the header, and their images' places in `finder.files`."""
    width, rows = len(table.header), table.rows()
    depth = finder.best_depth([row[table.image] for row in table.sample])
    while chunk := [row + [""] * (width - len(row)) for _, row in islice(rows, _CHUNK)]:
        names = [table.split or (columns and columns.split_of(row)) for row in chunk]
        splits = np.array([SPLITS.index(name) if name in SPLITS else NO_SPLIT for name in names])
        found = finder.find([row[table.image] for row in chunk], depth, splits)
        found[[any(map(str.strip, row[width:])) for row in chunk]] = _RAGGED
        yield chunk, found


def table_sources(labellings: list[Labelling], finder: Finder, data: DataConfig, as_test: bool = False) -> Sources:
    origin = " and ".join(str(each.table.path) for each in labellings)
    starts, places = list[tuple[int, Table]](), array("i")
    rows = Rows(data, origin, partial(_row_names, starts))
    for each in labellings:
        table, columns = each.table, each.columns
        rows.notes.understood.append(
            f"Read {table.path}: images in '{table.header[table.image]}', {columns.described()}."
        )
        starts.append((len(rows), table))
        for chunk, found in found_rows(table, finder, columns):
            rows.add(columns, table.split if len(labellings) > 1 else None, chunk)
            places.extend(found.tolist())
    images, splits = np.array(places), rows.written_splits()
    if len(labellings) == 1 and columns.split is None:  # then the images' folders may give the splits
        of_folders = np.where(images >= 0, finder.splits[np.maximum(images, 0)], 0)
        splits = of_folders if NO_SPLIT not in of_folders and 0 in of_folders[images >= 0] else splits
    rows.settle(np.full_like(splits, SPLITS.index("test")) if as_test else splits)
    _leave_out_faulty(rows, images, finder)
    _note_unlabelled(finder, images, rows.notes)
    order = np.lexsort((images, rows.labels))  # as class folders are listed, whatever the rows' order
    sources = rows.sources(lambda own, labels: finder.files.selected(images[own], labels), order)
    if len(sources.classes) > max(rows.kept.sum() / 2, 20) and not as_test and data.label_column is None:
        raise InputError(
            f"{origin} has {len(sources.classes):,} labels for {rows.kept.sum():,} images, so they are hardly classes. "
            f"Name the labels' column with data.label_column. {ONE_LABEL_EACH}"
        )
    return sources


def _row_names(starts: list[tuple[int, Table]], wanted: list[int]) -> Iterator[str]:
    """The tables are read again for these."""
    for start, table in starts:
        for place, (line, row) in enumerate(islice(table.rows(), max(wanted[-1] + 1 - start, 0)), start):
            if place in wanted:
                cell = row[table.image].strip() if len(row) > table.image else ""
                yield f"'{cell}' ({table.path.name}, {table.unit} {line})"


def _leave_out_faulty(rows: Rows, images: np.ndarray, finder: Finder) -> None:
    if rows.is_usual(several := images == SEVERAL):
        raise InputError(
            f"{several.sum():,} rows of {rows.origin} fit several images, such as {' or '.join(finder.first_tie)}: "
            f"{rows.named(several)}. Write each name with its folder and suffix."
        )
    if rows.is_usual(ragged := images == _RAGGED):
        raise InputError(
            f"{ragged.sum():,} rows of {rows.origin} have more cells than the header: {rows.named(ragged)}. Put "
            f"quotation marks around a label that holds the separator. If these are several labels: {ONE_LABEL_EACH}"
        )
    rows.leave_out(ragged, "with more cells than the header has")
    rows.leave_out(images == MISSING, "whose image is missing")
    rows.leave_out(several, "whose name fits several images")
    rows.leave_out(rows.labels == EMPTY, "with an empty label")
    # Of an image's rows the most held-out one stays, so that no test image is trained on.
    order = np.flatnonzero(rows.kept)
    order = order[np.lexsort((-rows.splits[order], images[order]))]
    is_repeated, before = np.zeros_like(rows.kept), order[:-1]
    is_repeated[order[1:]] = images[order[1:]] == images[before]
    contradicted = images[before][is_repeated[order[1:]] & (rows.labels[order[1:]] != rows.labels[before])]
    rows.leave_out_unusable(np.isin(images, contradicted))
    rows.leave_out(is_repeated, "for an image that another row has, in a held-out split if any")


def _note_unlabelled(finder: Finder, images: np.ndarray, notes: Notes) -> None:
    has_no_row = np.ones(len(finder.files.labels), bool)
    has_no_row[images[images >= 0]] = False
    if len(left := np.flatnonzero(has_no_row)):
        folders = Counter(finder.files.name(index).rpartition("/")[0] or "." for index in left.data)
        where = listed(f"{count:,} in {folder}/" for folder, count in folders.most_common())
        notes.warnings.append(
            f"Left out {len(left):,} image(s) with no labels, such as {finder.files.name(left[0])}: {where}."
        )
