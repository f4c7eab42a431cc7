"""Which of a table's columns give the label and the split."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from nas.data.readers.labels import ONE_LABEL_EACH, tidy
from nas.data.readers.names import listed, role, words
from nas.data.sources import SPLITS
from nas.errors import InputError, suggest

Row = Sequence[str]

_LABEL = re.compile(
    r"labels?|class(es)?|categor(y|ies)|targets?|y|species|breed|diagnosis|dx|disease|grade|tags?|synset|wnid"
    r"|(class|label|category)(id|name|idx|index)|classification|emotion|finding|groundtruth"
)
_ABOUT_A_LABEL = re.compile(
    r"pred\w*|prob\w*|conf\w*|score|count|num|min|max|source|site|method|date|time|by|version|quality"
)
_IMAGE = re.compile(r"images?|img|files?|filenames?|fname|filepaths?|paths?|photo|picture|pic|image(id|name|path|file)")
_ID = re.compile(r"id|name|uid|key")
_SPLIT = re.compile(r"split|set|subset|dataset|partition|phase|usage")
_SYNSET = re.compile(r"n\d{8}")  # Tiny-ImageNet's table has no header
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")
_ONE_HOT = 0.9  # of the rows must have exactly one 1


class NotLabels(InputError):
    """This table does not label images. Among the files of a folder, it is passed over."""


def image_rank(name: str) -> int:
    """How strongly a column's name says that it names the images."""
    return 2 if _says(name, _IMAGE) else 1 if _says(name, _ID) else 0


def names_labels(name: str) -> bool:
    return _says(name, _LABEL) and not _says(name, _ABOUT_A_LABEL)


def _says(name: str, pattern: re.Pattern[str]) -> bool:
    parts = words(name)
    return any(pattern.fullmatch(word) and (word != "y" or len(parts) == 1) for word in parts)


def column_named(header: Row, name: str, key: str, origin: object) -> int:
    for spelling in (str, lambda text: text.strip().lower()):
        if found := [number for number, own in enumerate(header) if spelling(own) == spelling(name)]:
            if len(found) > 1:
                raise InputError(f"{origin} has {len(found)} columns called '{name}'. Rename all but one.")
            return found[0]
    raise NotLabels(f"data.{key} is '{name}', but {origin} has no such column. {suggest(name, header[:50])}")


@dataclass(frozen=True)
class Columns:
    header: Row
    labels: list[int]  # several are one-hot
    split: int | None

    @property
    def is_named_so(self) -> bool:
        return len(self.labels) > 1 or names_labels(self.header[self.labels[0]])

    def label(self, row: Row) -> str:
        if len(self.labels) == 1:
            return row[self.labels[0]]
        return ";".join(self.header[column] for column in self.labels if tidy(row[column]).lower() in _YES)

    def split_of(self, row: Row) -> str | None:
        return None if self.split is None else _split_value(self.header[self.split], row[self.split])

    def described(self) -> str:
        text = "labels in " + listed(f"'{self.header[column]}'" for column in self.labels)
        return text if self.split is None else f"{text}, splits in '{self.header[self.split]}'"


def choose_columns(
    header: Row, sample: Sequence[Row], images: set[int], label_column: str | None, origin: object
) -> Columns:
    """`sample` has rows from all over the table, as wide as `header`. `images` are the columns that name images."""
    chosen = None if label_column is None else column_named(header, label_column, "label_column", origin)
    values = {column: [tidy(row[column]) for row in sample] for column in range(len(header)) if column not in images}
    values = {column: cells for column, cells in values.items() if any(cells) and column != chosen}
    split = _split_column(header, values, origin)
    values = {column: cells for column, cells in values.items() if column != split}
    return Columns(header, [chosen] if chosen is not None else _label_columns(header, values, origin), split)


def _split_value(column: str, value: str) -> str | None:
    value = tidy(unicodedata.normalize("NFKC", value))
    if (own := role(column)) in SPLITS and value.lower() in (*_YES, *_NO):  # such as is_valid
        return own if value.lower() in _YES else "test" if own == "train" else "train"
    return role(value) if role(value) in SPLITS else None


def _split_column(header: Row, values: dict[int, list[str]], origin: object) -> int | None:
    found = []
    for column, cells in values.items():
        name = header[column]
        splits = [_split_value(name, cell) for cell in cells if cell]
        is_named = bool(words(name)) and all(_SPLIT.fullmatch(word) or word == "data" for word in words(name))
        if not names_labels(name) and (all(splits) or (is_named and any(splits))):
            found.append(column)
        elif words(name) == ["split"]:
            raise InputError(
                f"The column '{name}' of {origin} has {listed(map(repr, sorted(set(cells))), 5)}, which name no split. "
                "Write train, val or test there, or rename the column."
            )
    if len(found) > 1:
        found = [column for column in found if words(header[column]) == ["split"]] or found
    if len(found) > 1:
        names = " and ".join(f"'{header[column]}'" for column in found[:5])
        raise InputError(f"In {origin}, {names} could each give the split. Name the right one 'split'.")
    return found[0] if found else None


def _label_columns(header: Row, values: dict[int, list[str]], origin: object) -> list[int]:
    flags = [column for column, cells in values.items() if {cell.lower() for cell in cells} <= {*_YES, *_NO, ""}]
    named = [column for column in values if names_labels(header[column])]
    ones = [
        sum(cell.lower() in _YES for cell in row) for row in zip(*(values[column] for column in flags), strict=True)
    ]
    is_only_flags = set(named) < set(flags) or (len(named) > 1 and set(named) == set(flags))
    if len(flags) > 1 and is_only_flags and ones.count(1) >= _ONE_HOT * len(ones):
        return flags
    # A column in which no value comes twice is an index or a measurement.
    repeating = [column for column, cells in values.items() if len(set(cells)) < len(cells)] or list(values)
    varying = [column for column in repeating if len(set(values[column])) > 1]
    likely = [column for column in named if column in varying] or named
    likely = likely or [column for column in varying if all(map(_SYNSET.fullmatch, values[column]))]
    likely = likely or [column for column in varying if not image_rank(header[column])] or varying or repeating
    if not likely:
        raise NotLabels(f"{origin} has no column of labels.")
    pairs = set(zip(*(values[column] for column in likely), strict=True))
    if all(len(set(values[column])) == len(pairs) for column in likely) and (
        len(likely) == 1 or _is_coded(likely, values)
    ):
        return [min(likely, key=lambda column: all(cell.isdecimal() for cell in values[column]))]
    names = listed(f"'{header[column]}'" for column in likely)
    together = f" They cannot be used together: {ONE_LABEL_EACH}" if set(likely) <= set(flags) else ""
    raise InputError(f"In {origin}, each of {names} could be the label. Choose one with data.label_column.{together}")


def _is_coded(columns: list[int], values: dict[int, list[str]]) -> bool:
    """Whether columns that agree are one of names and others of their numbers, or are simply copies."""
    texts = {tuple(values[column]) for column in columns if not all(cell.isdecimal() for cell in values[column])}
    return len(texts) == 1 or len({tuple(values[column]) for column in columns}) == 1
