"""Images that are named and labelled by tables."""

from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from nas.config import DataConfig
from nas.data.readers.columns import Columns
from nas.data.readers.finder import MISSING, SEVERAL, Finder
from nas.data.readers.labels import EMPTY, ONE_LABEL_EACH
from nas.data.readers.rows import NO_SPLIT, Rows
from nas.data.readers.table_text import Table
from nas.data.sources import SPLITS, Sources
from nas.errors import InputError, listed

Labelling = tuple[Table, Columns]

_CHUNK = 20_000  # rows
_RAGGED = -3


def found_rows(table: Table, finder: Finder, columns: Columns | None, places: array) -> Iterator[list[str]]:
    """Each as wide as the header. `places` gains their images' places in `finder.files`."""
    width, rows = len(table.header), table.rows()
    depth = finder.best_depth([row[table.image] for row in table.sample])
    while chunk := [row + [""] * (width - len(row)) for _, row in islice(rows, _CHUNK)]:
        names = [table.split or (columns and columns.split_of(row)) for row in chunk]
        splits = np.array([SPLITS.index(name) if name in SPLITS else NO_SPLIT for name in names])
        found = finder.find([row[table.image] for row in chunk], depth, splits)
        found[[any(map(str.strip, row[width:])) for row in chunk]] = _RAGGED
        places.extend(found.tolist())
        yield from chunk


def table_sources(tables: list[Labelling], finder: Finder, data: DataConfig, as_test: bool = False) -> Sources:
    rows, places = Rows(data, " and ".join(str(table.path) for table, _ in tables)), array("i")
    for table, columns in tables:
        image = table.header[table.image]
        rows.notes.understood.append(f"Read {table.path}: images in '{image}', {columns.described()}.")
        rows.add(table, columns, table.split if tables[1:] else None, found_rows(table, finder, columns, places))
    images, splits = np.array(places), rows.written_splits()
    if len(tables) == 1 and columns.split is None:  # then the images' folders may give the splits
        of_folders = np.where(images >= 0, finder.splits[np.maximum(images, 0)], 0)
        splits = of_folders if NO_SPLIT not in of_folders and 0 in of_folders[images >= 0] else splits
    rows.settle(np.full_like(splits, SPLITS.index("test")) if as_test else splits)
    _leave_out_faulty(rows, images, finder)
    if len(left := np.flatnonzero(np.bincount(images[images >= 0], minlength=len(finder.files.labels)) == 0)):
        folders = Counter(finder.files.name(index).rpartition("/")[0] or "." for index in left.data)
        where = listed(f"{count:,} in {folder}/" for folder, count in folders.most_common())
        example = finder.files.name(left[0])
        rows.notes.warnings.append(f"Left out {len(left):,} image(s) with no labels, such as {example}: {where}.")
    order = np.lexsort((images, rows.labels))  # as class folders are listed, whatever the rows' order
    sources = rows.sources(lambda own, labels: finder.files.selected(images[own], labels), order)
    if len(sources.classes) > max(rows.kept.sum() / 2, 20) and not as_test and data.label_column is None:
        raise InputError(
            f"{rows.origin} has {len(sources.classes):,} labels for {rows.kept.sum():,} images, so they are hardly "
            f"classes. Name the labels' column with data.label_column. {ONE_LABEL_EACH}"
        )
    return sources


def _leave_out_faulty(rows: Rows, images: np.ndarray, finder: Finder) -> None:
    quote = f"Put quotation marks around a label that holds the separator. If it is several labels: {ONE_LABEL_EACH}"
    rows.leave_out(images == _RAGGED, "with more cells than the header has", quote)
    rows.leave_out(images == SEVERAL, "whose name fits several images", f"Add folder and suffix.{finder.first_tie}")
    way = "Add the images, remove their rows, or list classes in data.no_label to leave them out."
    classes = np.flatnonzero(np.bincount(rows.labels[rows.labels >= 0]) > 2)  # a rarer label may be a stray line's
    for number in np.unique(rows.splits[(images >= 0) & (rows.splits >= 0)]) if rows.data.edition != 1 else ():
        own = (rows.splits == number) & rows.kept
        lost = np.setdiff1d(np.intersect1d(rows.labels[own], classes), rows.labels[own & (images != MISSING)])
        if names := listed(repr(rows.classes[label]) for label in lost):
            raise InputError(f"In {rows.origin}, every {SPLITS[number]} image of {names} is missing. {way}")
        mend = f"A score on the rest would not be the {SPLITS[number]} split's. {way}" if number else ""
        rows.leave_out(images == MISSING, "whose image is missing", mend, among=own)
    rows.leave_out(images == MISSING, "whose image is missing")
    rows.leave_out(rows.labels == EMPTY, "with an empty label")
    # Of an image's rows the most held-out one stays, so that no test image is trained on.
    order = np.flatnonzero(rows.kept)
    order = order[np.lexsort((-rows.splits[order], images[order]))]
    is_repeated, before = np.zeros_like(rows.kept), order[:-1]
    is_repeated[order[1:]] = images[order[1:]] == images[before]
    contradicted = images[before][is_repeated[order[1:]] & (rows.labels[order[1:]] != rows.labels[before])]
    rows.leave_out_unusable(np.isin(images, contradicted))
    rows.leave_out(is_repeated, "for an image that another row has, in a held-out split if any")
