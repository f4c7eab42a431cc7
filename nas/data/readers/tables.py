"""Images that are labelled by tables. Every row is used, or named and counted."""

from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np

from nas.config import DataConfig
from nas.data.readers.columns import Columns, NotLabels, choose_columns
from nas.data.readers.finder import MISSING, NO_SPLIT, SEVERAL, Finder
from nas.data.readers.labels import EMPTY, MULTIPLE, ONE_LABEL_EACH, check_class_count, name_classes
from nas.data.readers.names import listed
from nas.data.readers.table_text import Table
from nas.data.sources import SPLITS, Notes, Source, Sources
from nas.errors import InputError

_CHUNK = 20_000  # rows
_NAMED = 20  # of the rows that are left out for one reason
_MOSTLY = 0.1  # a fault in more of the rows than this is the table's nature, not a slip
_RAGGED, _UNKNOWN_SPLIT = -3, -1


@dataclass(frozen=True)
class Labelling:
    table: Table
    columns: Columns
    split: str | None  # that its name or its folder's gives

    @classmethod
    def of(cls, table: Table, split: str | None, data: DataConfig) -> "Labelling":
        columns = choose_columns(table.header, table.sample, table.image_columns, data.label_column, table.path)
        return cls(table, columns, split)


class Rows:
    """Those of all the tables, as arrays."""

    def __init__(self, labellings: list[Labelling], finder: Finder) -> None:
        self.labellings, self.spellings = labellings, dict[str, int]()
        images, labels, splits, self.starts = array("i"), array("i"), array("b"), [0]
        for labelling in labellings:
            table, columns = labelling.table, labelling.columns
            own, width = SPLITS.index(labelling.split) if labelling.split else NO_SPLIT, len(table.header)
            depth, rows = finder.best_depth([row[table.image] for row in table.sample]), table.rows()
            while chunk := list(islice(rows, _CHUNK)):
                for line, row in chunk:
                    row += [""] * (width - len(row))
                    if "\n" in (label := columns.label(row)).strip() or "\n" in row[table.image].strip():
                        raise InputError(f"{table.path}, line {line}: a quotation mark is left open. Close it.")
                    labels.append(self.spellings.setdefault(label, len(self.spellings)))
                    splits.append(own if columns.split is None else _split_number(columns.split_of(row)))
                check_class_count(len(self.spellings), table.path)
                sought = np.array(splits[-len(chunk) :]) if own == NO_SPLIT else np.full(len(chunk), own)
                found = finder.find([row[table.image] for _, row in chunk], depth, sought)
                found[[any(map(str.strip, row[width:])) for _, row in chunk]] = _RAGGED
                images.extend(found.tolist())
            self.starts.append(len(images))
        self.images, self.labels, self.splits = np.array(images), np.array(labels), np.array(splits)

    def first(self, chosen: np.ndarray) -> list[tuple[Table, int, list[str]]]:
        """The first few chosen rows, read again."""
        wanted, found = np.flatnonzero(chosen)[:_NAMED], []
        for labelling, start, end in zip(self.labellings, self.starts, self.starts[1:], strict=False):
            if own := {place - start for place in wanted.tolist() if start <= place < end}:
                rows = enumerate(islice(labelling.table.rows(), max(own) + 1))
                found += [(labelling.table, line, row) for place, (line, row) in rows if place in own]
        return found

    def named(self, chosen: np.ndarray) -> str:
        def name(table: Table, line: int, row: list[str]) -> str:
            cell = row[table.image].strip() if len(row) > table.image else ""
            return f"'{cell}' ({table.path.name}, {table.unit} {line})"

        return listed((name(*each) for each in self.first(chosen)), _NAMED, int(chosen.sum()))


def table_sources(labellings: list[Labelling], finder: Finder, as_one: str | None = None) -> Sources:
    """With `as_one`, all rows are of that split."""
    rows, notes = Rows(labellings, finder), Notes()
    origin = " and ".join(str(labelling.table.path) for labelling in labellings)
    for each in labellings:
        table = each.table
        notes.understood.append(
            f"Read {table.path}: images in '{table.header[table.image]}', {each.columns.described()}."
        )
    classes, codes = name_classes(list(rows.spellings), np.bincount(rows.labels), origin, notes)
    labels, images = codes[rows.labels], rows.images
    splits = np.full_like(rows.splits, SPLITS.index(as_one)) if as_one else _splits(rows, finder, classes, labels)
    kept = np.ones(len(images), bool)

    def leave_out(chosen: np.ndarray, reason: str) -> None:
        if (chosen := chosen & kept).any():
            notes.warnings.append(f"Left out {chosen.sum():,} row(s) {reason}: {rows.named(chosen)}.")
            kept[chosen] = False

    for number, split in enumerate(SPLITS[1:], 1):
        if (own := splits == number).any() and _is_unlabelled(labels[own], classes, labels[~own]):
            notes.warnings.append(f"The {own.sum():,} {split} rows are left out, as they have no real labels.")
            kept[own] = False
    _refuse_if_usual(rows, kept, labels, finder, origin)
    leave_out(images == _RAGGED, "with more cells than the header has")
    leave_out(images == MISSING, "whose image is missing")
    leave_out(images == SEVERAL, "whose name fits several images")
    leave_out(labels == EMPTY, "with an empty label")
    leave_out(splits == _UNKNOWN_SPLIT, "whose split is not train, val or test")
    is_multiple = (labels == MULTIPLE) | _is_contradicted(images, labels, kept)
    if len(np.unique(images[is_multiple & kept])) > max(_MOSTLY * len(np.unique(images[kept])), 2):
        raise InputError(f"{origin} gives images several labels: {rows.named(is_multiple & kept)}. {ONE_LABEL_EACH}")
    leave_out(is_multiple, "for images with several labels")
    leave_out(_is_repeated(images, splits, kept), "for an image that another row has, in a held-out split if any")
    if not kept.any():
        raise NotLabels(f"No row of {origin} has both an image and a label. {' '.join(notes.warnings)}")
    _note_unlabelled(finder, images, notes)

    used, labels[kept] = np.unique(labels[kept], return_inverse=True)
    if len(used) > max(kept.sum() / 2, 20) and not as_one:
        raise InputError(
            f"{origin} has {len(used):,} labels for {kept.sum():,} images, so they are hardly classes. "
            "Choose another column with data.label_column."
        )
    sources: dict[str, Source] = {}
    for number, split in enumerate(SPLITS):
        if len(own := np.flatnonzero(kept & (splits == number))):
            own = own[np.lexsort((images[own], labels[own]))]  # as class folders are listed, whatever the rows' order
            sources[split] = finder.files.selected(images[own], labels[own])
    return Sources([classes[label] for label in used], sources, notes)


def _split_number(split: str | None) -> int:
    return _UNKNOWN_SPLIT if split is None else SPLITS.index(split)


def _splits(rows: Rows, finder: Finder, classes: list[str], labels: np.ndarray) -> np.ndarray:
    """Where a lone table does not give the splits, the images' folders may."""
    if len(rows.labellings) > 1 or rows.labellings[0].columns.split is not None:
        return np.where(rows.splits == NO_SPLIT, 0, rows.splits)
    found = rows.images >= 0
    of_folders = np.where(found, finder.splits[np.maximum(rows.images, 0)], 0)
    is_divided = NO_SPLIT not in of_folders and 0 in of_folders[found]
    return of_folders if is_divided else np.zeros_like(rows.splits)


def _is_unlabelled(labels: np.ndarray, classes: list[str], others: np.ndarray) -> bool:
    """Competitions fill their test rows with nothing, with -1, or with one label for all."""
    given = np.unique(labels[labels != EMPTY])
    if len(given) != 1 or given[0] < 0 or not len(others):
        return not len(given)
    return (classes[given[0]] in ("-1", "?") and given[0] not in others) or len(labels) >= 20


def _refuse_if_usual(rows: Rows, kept: np.ndarray, labels: np.ndarray, finder: Finder, origin: str) -> None:
    def is_usual(chosen: np.ndarray) -> bool:
        return (chosen & kept).sum() > max(_MOSTLY * kept.sum(), 2)

    if is_usual(several := rows.images == SEVERAL):
        table, _, row = rows.first(several)[0]
        raise InputError(
            f"{several.sum():,} rows of {origin} fit several images: '{row[table.image]}' could be "
            f"{' or '.join(finder.namesakes(row[table.image]))}. Write each name with its folder and suffix."
        )
    if is_usual(ragged := rows.images == _RAGGED):
        raise InputError(
            f"{ragged.sum():,} rows of {origin} have more cells than the header: {rows.named(ragged)}. Put quotation "
            f"marks around a label that holds the separator. If these are several labels: {ONE_LABEL_EACH}"
        )


def _is_contradicted(images: np.ndarray, labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    last = np.zeros(images.max() + 1 if kept.any() else 0, np.int32)
    last[images[kept]] = labels[kept]
    return np.isin(images, images[kept][last[images[kept]] != labels[kept]])


def _is_repeated(images: np.ndarray, splits: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Of an image's rows the most held-out one stays, so that no test image is trained on."""
    order = np.flatnonzero(kept)
    order = order[np.lexsort((-splits[order], images[order]))]
    repeated = np.zeros_like(kept)
    repeated[order[1:]] = images[order[1:]] == images[order[:-1]]
    return repeated


def _note_unlabelled(finder: Finder, images: np.ndarray, notes: Notes) -> None:
    has_no_row = np.ones(len(finder.files.labels), bool)
    has_no_row[images[images >= 0]] = False
    if len(left := np.flatnonzero(has_no_row)):
        folders = Counter(finder.files.name(index).rpartition("/")[0] or "." for index in left.data)
        where = listed(f"{count:,} in {folder}/" for folder, count in folders.most_common())
        notes.warnings.append(
            f"Left out {len(left):,} image(s) with no labels, such as {finder.files.name(left[0])}: {where}."
        )
