"""Classes, splits and groups from rows of text: a table's, a Parquet file's or arrays'. Each row is used or counted."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nas.config import DataConfig
from nas.data.readers.columns import Columns, NotLabels, Row
from nas.data.readers.groups import cell_key, with_groups
from nas.data.readers.labels import EMPTY, MULTIPLE, NOTHING, ONE_LABEL_EACH, check_class_count, name_classes, tidy
from nas.data.sources import SPLITS, Notes, Picture, Source, Sources
from nas.errors import InputError, listed

NO_SPLIT, _UNKNOWN_SPLIT = len(SPLITS), -1  # any other split is its place in `SPLITS`

_NAMED = 20  # of the rows that are left out for one reason
_MOSTLY = 0.1  # a fault in more of the rows than this is the table's nature, not a slip
_FILLED = 20  # held-out rows that all have one label are a competition's placeholders


@dataclass(frozen=True)
class RowSource:
    """Images that lie in the rows of some files."""

    parts: list[Any]  # each has a row's `picture` and `file`, and the `names` of rows
    places: np.ndarray  # each image's part and row
    labels: np.ndarray

    def picture(self, index: int, seed: int = 0) -> Picture:
        return self.parts[self.places[index, 0]].picture(int(self.places[index, 1]))

    def file(self, index: int) -> Path:
        """Changes when the image does."""
        return self.parts[self.places[index, 0]].file(int(self.places[index, 1]))

    def name(self, index: int) -> str:
        return self.parts[self.places[index, 0]].names([int(self.places[index, 1])])[0]


class Rows:
    """Held as numbers, so that a million stay small. `add` each file's, `settle` them, and take the `sources`."""

    def __init__(self, data: DataConfig, origin: str) -> None:
        self.data, self.origin, self.notes, self.parts, self._starts = data, origin, Notes(), list[Any](), list[int]()
        self._spellings, self._groups = dict[str, int](), dict[str, array]()
        self._written, self._of_files, self._of_column = array("i"), array("b"), array("b")

    def __len__(self) -> int:
        return len(self._written)

    def add(self, part: Any, columns: Columns, split: str | None, rows: Iterable[Row]) -> None:
        """`split` is the one that the rows' file is named after."""
        before, numbers = len(self), {name: number for number, name in enumerate(SPLITS)} | {None: NO_SPLIT}
        self.parts.append(part)
        self._starts.append(before)
        groups = {n: self._groups.setdefault(columns.header[n], array("q", bytes(8 * before))) for n in columns.groups}
        for row in rows:
            self._written.append(self._spellings.setdefault(columns.label(row), len(self._spellings)))
            own = columns.split_of(row)
            self._of_column.append(numbers[own] if own or columns.split is None else _UNKNOWN_SPLIT)
            for column, keys in groups.items():
                keys.append(cell_key(row[column]))
        self._of_files.extend([numbers[split]] * (len(self) - before))
        for keys in self._groups.values():  # those that this file lacks
            keys.frombytes(bytes(8 * (len(self) - len(keys))))
        check_class_count(len(self._spellings), self.origin)

    def written_splits(self) -> np.ndarray:
        """A column may divide the training file. If it contradicts the other files, it is of an earlier division."""
        of_files, of_column = np.array(self._of_files), np.array(self._of_column)
        is_by_column = (of_column != NO_SPLIT) & (of_files % NO_SPLIT == 0)
        named = np.setdiff1d(of_files, [NO_SPLIT])
        is_contradicted = len(named) > 1 and (np.isin(of_column, named) & (of_column != of_files % NO_SPLIT)).any()
        if wanted := self.data.split_column:
            if (of_column == NO_SPLIT).all():
                raise InputError(f"data.split_column is '{wanted}', but {self.origin} has no such column.")
            is_by_column |= (of_column != NO_SPLIT) & (of_column != _UNKNOWN_SPLIT)
        elif is_contradicted and self.data.edition != 1:
            self.notes.understood.append("The files give the splits, and not their column (data.split_column).")
            return of_files % NO_SPLIT
        return np.where(is_by_column, of_column, of_files % NO_SPLIT)

    def settle(self, splits: np.ndarray, declared: list[str] | None = None) -> None:
        """With `declared` classes, the labels are places in that list."""
        self.splits, self.kept, self.declared = splits, np.ones(len(self), bool), declared
        written, texts = np.array(self._written, np.int32), [tidy(text, self.data) for text in self._spellings]
        for number, split in enumerate(SPLITS):
            if (own := splits == number).any() and self._is_unlabelled(written, texts, own, split):
                self.notes.warnings.append(f"The {own.sum():,} images of the {split} split are left out: no labels.")
                self.kept[own] = False
        used = Counter[str]()
        for place, count in zip(*np.unique(written[self.kept], return_counts=True), strict=True):
            used[texts[place]] += int(count)
        if declared is None:
            self.classes, codes = name_classes(used, self.data, self.origin, self.notes)
        else:
            self.classes, codes = declared, {str(place): place for place in range(len(declared))}
            nothing = {"", "-1", *(self.data.no_label or ())}
            codes |= {text: EMPTY for text, code in codes.items() if declared[code] in nothing}
            codes |= dict.fromkeys(nothing, EMPTY)
            if unknown := used.keys() - codes:
                raise InputError(f"{self.origin} names {len(declared)} classes, but has the label {min(unknown)}.")
        self.labels = np.array([codes.get(text, EMPTY) for text in texts], np.int64)[written]

    def _is_unlabelled(self, written: np.ndarray, texts: Sequence[str], own: np.ndarray, split: str) -> bool:
        given, others = ({texts[place] for place in np.unique(written[rows])} for rows in (own, ~own))
        given = {text for text in given if text.lower() not in NOTHING or (text and text in others)}
        if self.data.edition == 1 or split == "train" or len(given) != 1 or not others:
            return given <= {"-1"}
        return given <= {"-1", "?"} - others or own.sum() >= _FILLED

    def named(self, chosen: np.ndarray) -> str:
        parts, rows = self.places(np.flatnonzero(chosen)[:_NAMED]).T
        names = (name for part in np.unique(parts) for name in self.parts[part].names(rows[parts == part].tolist()))
        return listed(names, _NAMED, int(chosen.sum()))

    def places(self, rows: np.ndarray) -> np.ndarray:
        parts = np.searchsorted(self._starts, rows, "right") - 1
        return np.stack([parts, rows - np.array(self._starts)[parts]], 1)

    def leave_out(self, chosen: np.ndarray, reason: str, mend: str = "", among: np.ndarray | bool = True) -> None:
        """With a `mend`, a fault that is usual `among` some rows is refused instead."""
        if count := (chosen := chosen & among & self.kept).sum():
            found = f"{count:,} row(s) {reason}: {self.named(chosen)}."
            if mend and count > max(_MOSTLY * (among & self.kept).sum(), 2):
                raise InputError(f"{self.origin} has {found} {mend}")
            self.notes.warnings.append(f"Left out {found}")
            self.kept[chosen] = False

    def leave_out_unusable(self, is_contradicted: np.ndarray | bool = False) -> None:
        self.leave_out(self.labels == EMPTY, "with no label")
        self.leave_out(self.splits == _UNKNOWN_SPLIT, "whose split is not train, val or test")
        self.leave_out((self.labels == MULTIPLE) | is_contradicted, "for images with several labels", ONE_LABEL_EACH)

    def own_images(self, declared: list[str] | None = None) -> Sources:
        """Where the files hold the images too."""
        self.settle(self.written_splits(), declared)
        return self.sources(lambda rows, labels: RowSource(self.parts, self.places(rows), labels))

    def sources(self, select: Callable[[np.ndarray, np.ndarray], Source], order: np.ndarray | None = None) -> Sources:
        """`select` makes a source of one split's rows and their labels. They come in `order`."""
        self.leave_out_unusable()
        kept, labels, classes = self.kept, self.labels, self.classes
        if not kept.any():
            raise NotLabels(f"No row of {self.origin} has both an image and a label. {' '.join(self.notes.warnings)}")
        if self.declared is None:
            used, labels[kept] = np.unique(labels[kept], return_inverse=True)
            classes = [classes[label] for label in used]
        order = np.flatnonzero(kept) if order is None else order[kept[order]]
        chosen = {name: own for n, name in enumerate(SPLITS) if len(own := order[self.splits[order] == n])}
        sources = Sources(classes, {name: select(own, labels[own]) for name, own in chosen.items()}, self.notes)
        every = np.concatenate(list(chosen.values()))
        groups = {name: np.frombuffer(keys, np.int64)[every] for name, keys in self._groups.items()}
        return with_groups(sources, groups, self.data, self.origin)
