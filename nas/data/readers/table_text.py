"""A labels table as people save it. Its separator and header are found from where its images are named."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from nas.common import limits
from nas.common.files import read_text
from nas.data.readers.columns import SAMPLED, NotLabels, Row, chosen, image_rank, names_labels, sampled
from nas.data.readers.finder import Finder
from nas.errors import InputError, listed

_SEPARATORS = ",;\t| "
_HEAD_LINES, _HEAD_CHARACTERS, _SAMPLED_CHARACTERS = 200, 4000, 2**20
CELL = re.compile(r'[^,;\t|\n" ][^,;\t|\n"]*')  # however cells may be separated
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(frozen=True)
class Table:
    path: Path
    split: str | None  # that its name or its folder's gives
    header: Row
    rows: Callable[[], Iterator[tuple[int, list[str]]]]  # below the header, each with its line
    sample: Sequence[Row]  # of rows that name an image, from all over the table
    unit: str = "line"
    image: int = 0  # the column that names the images
    image_columns: frozenset[int] = frozenset()  # with others that name them too

    def names(self, wanted: list[int]) -> list[str]:
        """Of some rows, for which it is read again."""
        rows = (row for place, row in enumerate(islice(self.rows(), wanted[-1] + 1)) if place in wanted)
        return [f"'{''.join(row[self.image :][:1])}' ({self.path.name}, {self.unit} {line})" for line, row in rows]


class TableText:
    def __init__(self, path: Path) -> None:
        self.path, self.text = path, read_text(path, limits.TABLE_BYTES)
        self.count = self.text.count("\n") + 1
        most = min(SAMPLED, _SAMPLED_CHARACTERS * self.count // (len(self.text) + 1) + 1)
        self.lines = sampled((line[0] for line in _LINE.finditer(self.text)), self.count, most)
        self.plain = CELL.findall(self.text[:_HEAD_CHARACTERS])  # its columns' names are among these

    def table(self, split: str | None, finder: Finder, image_column: str | None) -> Table:
        def images_named(separator: str) -> tuple[int, bool]:
            rows = [next(csv.reader([line[:100_000]], delimiter=separator)) for line in self.lines]
            return max(_counts(rows, finder), default=0), any(len(row) > 1 for row in rows)

        def body() -> Iterator[tuple[int, list[str]]]:
            for number, row in self._rows(separator):
                if "\n" in "".join(row):  # a cell may have line breaks, but no further rows
                    inner = [part.split(separator) for cell in row for part in cell.split("\n")[1:]]
                    if finder.count_named([cells[best] for cells in inner if len(cells) > max(best, 1)]):
                        raise InputError(f"{self.path}, line {number}: a quotation mark is left open. Close it.")
                if number > line:
                    yield number, row

        separator = max(_SEPARATORS, key=images_named)
        rows = sampled((row for _, row in self._rows(separator)), self.count, len(self.lines))
        if not any(counts := _counts(rows, finder)):
            raise _no_images(self.path, finder, rows)
        best = counts.index(max(counts))
        rows = [row for row in rows if finder.count_named(row[best : best + 1])]
        line, header = self._header(separator, finder, best, rows)
        header = [name.strip() or f"column {number + 1}" for number, name in enumerate(header)]
        return with_image_column(Table(self.path, split, header, body, rows), finder, image_column)

    def _header(self, separator: str, finder: Finder, image: int, data: list[list[str]]) -> tuple[int, list[str]]:
        """Its line and names. Above the first image there may also be titles, and rows whose image is missing."""
        width = Counter(map(len, data)).most_common(1)[0][0]
        seen = {(column, cell.strip()) for row in data for column, cell in enumerate(row) if cell.strip()}
        above = []
        for line, row in islice(self._rows(separator), _HEAD_LINES):
            if finder.count_named(row[image : image + 1]):
                break
            is_data = any((column, cell.strip()) in seen for column, cell in enumerate(row))
            is_data |= any(cell.strip().lower().endswith(tuple(finder.suffixes)) for cell in row)
            filled = sum(bool(cell.strip()) for cell in row)
            known = sum(image_rank(cell) > 0 or names_labels(cell) for cell in row if len(cell.split()) <= 3)
            if len(row) > image and (known > 1 or not is_data) and (filled > 1 or known):
                above.append(((min(filled, width), known, line if known else -line), line, row))
        return max(above, default=((), 0, [""] * width))[1:]

    def _rows(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        lines = (match[0] for match in _LINE.finditer(self.text))
        reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
        try:
            for row in reader:
                if len(row) > limits.TABLE_COLUMNS:
                    raise NotLabels(f"{self.path} has more than the limit of {limits.TABLE_COLUMNS:,} columns.")
                if any(map(str.strip, row)):
                    yield start, row
                start = reader.line_num + 1
        except csv.Error as error:
            raise NotLabels(f"{self.path}, line {start}: {error}. Is a quotation mark left open?") from None


def with_image_column(table: Table, finder: Finder, wanted: str | None) -> Table:
    """Its sample becomes as wide as its header."""
    header, sample = table.header, [[*row, *[""] * len(table.header)][: len(table.header)] for row in table.sample]
    counts, cells = _counts(sample, finder), list(zip(*sample, strict=True))
    if not any(counts):
        raise _no_images(table.path, finder, sample)
    # Numbered images are also "named" by an index or by the labels, but those name fewer, or are called so.
    naming = [column for column, count in enumerate(counts) if 2 * count >= max(counts)]
    naming = [each for each in naming if not names_labels(header[each]) or image_rank(header[each]) > 1] or naming

    def rank(column: int) -> tuple[bool, bool, int, int]:
        has_suffix = any(cell.strip().lower().endswith(tuple(finder.suffixes)) for cell in cells[column])
        return has_suffix, bool({"/", "\\"} & {*"".join(cells[column])}), image_rank(header[column]), counts[column]

    def images(column: int) -> bytes:
        return finder.find(cells[column], finder.best_depth(cells[column]), np.zeros(len(sample), int)).tobytes()

    top = max(map(rank, naming))
    rivals = {images(column): column for column in reversed(naming) if rank(column) == top}
    image = chosen(header, sorted(rivals.values()), wanted, "image_column", table.path)
    alike = {column for column in naming if counts[column] >= counts[image]}
    return replace(table, sample=sample, image=image, image_columns=frozenset({*alike, image}))


def _counts(rows: Sequence[Row], finder: Finder) -> list[int]:
    width = min(max(map(len, rows), default=0), limits.TABLE_COLUMNS)
    return [finder.count_named([row[column] for row in rows if len(row) > column]) for column in range(width)]


def _no_images(path: Path, finder: Finder, rows: Sequence[Row]) -> NotLabels:
    count = len(finder.files.labels)
    there = f"Its folder has {count:,}, such as {finder.files.name(0)}" if count else "Its folder has none"
    row = f"one row is {listed(map(repr, rows[-1]), 5)}" if rows else "it has no rows"
    return NotLabels(
        f"No column of {path} names images: {row}. {there}. Put the table beside the images or their folders, "
        "and check that the names are written in full, with any leading zeros."
    )
