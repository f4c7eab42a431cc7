"""A labels table as people save it. Its separator and header are found from where its images are named."""

import csv
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from nas.common import limits
from nas.common.files import read_text
from nas.data.readers.columns import NotLabels, Row, choice, column_named, image_rank, names_labels
from nas.data.readers.finder import Finder
from nas.data.readers.labels import ONE_LABEL_EACH
from nas.data.readers.names import listed
from nas.errors import InputError

_SEPARATORS = ",;\t| "
_SAMPLED_CHARACTERS, _SAMPLED_LINES, _HEAD_LINES, _HEAD_CHARACTERS = 2**18, 2000, 200, 4000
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


class TableText:
    def __init__(self, path: Path) -> None:
        self.path, self.text = path, read_text(path, limits.TABLE_BYTES)

    def cells(self) -> set[str]:
        """Some of them, however they may be separated."""
        return {cell.strip() for mark in _SEPARATORS for row in self._sample(mark, 20) for cell in row[:50]}

    def first_cells(self) -> list[str]:
        """Its columns' names are among these."""
        return [cell.strip(' "') for cell in re.split(r"[,;\t|\n]", self.text[:_HEAD_CHARACTERS])]

    def table(self, split: str | None, finder: Finder, image_column: str | None) -> Table:
        def images_named(separator: str) -> tuple[int, bool]:
            rows = self._sample(separator)
            return max(_counts(rows, finder), default=0), any(len(row) > 1 for row in rows)

        separator = max(_SEPARATORS, key=images_named)
        rows = self._sample(separator)
        if not any(counts := _counts(rows, finder)):
            raise _no_images(self.path, finder, rows)
        naming = [column for column, count in enumerate(counts) if 2 * count >= max(counts)]
        best = counts.index(max(counts))
        rows = [row for row in rows if any(finder.count_named(row[column : column + 1]) for column in naming[:5])]
        line, header = self._header(separator, finder, best, rows)
        header = [name.strip() or f"column {number + 1}" for number, name in enumerate(header)]

        def body() -> Iterator[tuple[int, list[str]]]:
            for number, row in self._rows(separator):
                # A cell may have line breaks, but no further rows.
                inner = (part.split(separator) for cell in row if "\n" in cell for part in cell.split("\n")[1:])
                if (names := [cells[best] for cells in inner if len(cells) > max(best, 1)]) and finder.count_named(
                    names
                ):
                    raise InputError(f"{self.path}, line {number}: a quotation mark is left open. Close it.")
                if number > line:
                    yield number, row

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
        _, line, header = max(above, default=((), 0, [""] * width))
        return line, header

    def _rows(self, separator: str, text: str | None = None) -> Iterator[tuple[int, list[str]]]:
        lines = (match[0] for match in _LINE.finditer(self.text if text is None else text))
        reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
        try:
            for row in reader:
                if len(row) > limits.TABLE_COLUMNS and separator != " ":
                    raise NotLabels(f"{self.path} has more than the limit of {limits.TABLE_COLUMNS:,} columns.")
                if any(map(str.strip, row)):
                    yield start, row
                start = reader.line_num + 1
        except csv.Error as error:
            if text is None:
                raise NotLabels(f"{self.path}, line {start}: {error}. Is a quotation mark left open?") from None

    def _sample(self, separator: str, most: int = _SAMPLED_LINES) -> list[list[str]]:
        text, draw = self.text, random.Random(0)
        if len(text) <= _SAMPLED_CHARACTERS:
            rows = [row for _, row in self._rows(separator, text)]
            return rows if len(rows) <= most else draw.sample(rows, most)
        rows, size = [], 0
        for start in dict.fromkeys(text.rfind("\n", 0, draw.randrange(len(text))) + 1 for _ in range(most)):
            line = text[start : text.find("\n", start) % (len(text) + 1)]
            rows += [row for _, row in self._rows(separator, line)]
            if (size := size + len(line)) > 4 * _SAMPLED_CHARACTERS:
                break
        return rows


def with_image_column(table: Table, finder: Finder, wanted: str | None) -> Table:
    """Its sample becomes as wide as its header."""
    header, path = table.header, table.path
    sample = [[*row, *[""] * len(header)][: len(header)] for row in table.sample]
    counts, cells = _counts(sample, finder), list(zip(*sample, strict=True))
    # Numbered images are also "named" by an index or by the labels, but those name fewer, or are called so.
    naming = [column for column, count in enumerate(counts) if 2 * count >= max(counts) and count]
    naming = [each for each in naming if not names_labels(header[each]) or image_rank(header[each]) > 1] or naming

    def rank(column: int) -> tuple[bool, bool, int, int]:
        has_suffix = any(cell.strip().lower().endswith(tuple(finder.suffixes)) for cell in cells[column])
        has_folder = any("/" in cell or "\\" in cell for cell in cells[column])
        return has_suffix, has_folder, image_rank(header[column]), counts[column]

    def images(column: int) -> bytes:
        return finder.find(cells[column], finder.best_depth(cells[column]), np.zeros(len(sample), int)).tobytes()

    top = max(map(rank, naming), default=None)
    best = [column_named(header, wanted, "image_column", path)] if wanted else [n for n in naming if rank(n) == top]
    if not naming or not counts[best[0]]:
        raise _no_images(path, finder, [[row[best[0]]] for row in sample] if best else sample)
    if len(best) > 1 and len(set(map(images, best))) > 1:
        raise choice([header[column] for column in best], "image_column", path, f"If one has masks: {ONE_LABEL_EACH}")
    alike = {column for column in naming if counts[column] >= counts[best[0]]}
    return replace(table, sample=sample, image=best[0], image_columns=frozenset({*alike, best[0]}))


def _counts(rows: Sequence[Row], finder: Finder) -> list[int]:
    width = max(map(len, rows), default=0)
    return [finder.count_named([row[column] for row in rows if len(row) > column]) for column in range(width)]


def _no_images(path: Path, finder: Finder, rows: Sequence[Row]) -> NotLabels:
    count = len(finder.files.labels)
    there = f"Its folder has {count:,}, such as {finder.files.name(0)}" if count else "Its folder has none"
    row = f"one row is {listed(map(repr, rows[-1]), 5)}" if rows else "it has no rows"
    return NotLabels(
        f"No column of {path} names images: {row}. {there}. Put the table beside the images or their folders, "
        "and check that the names are written in full, with any leading zeros."
    )
