"""Which of a table's columns give the label and the split."""

import random
import re
import unicodedata
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from nas.config import DataConfig
from nas.data.readers.groups import group_columns, surely_names_groups
from nas.data.readers.labels import NOTHING, ONE_LABEL_EACH, tidy
from nas.data.readers.names import role, without_role, words
from nas.data.sources import SPLITS
from nas.errors import InputError, listed, suggest

Row = Sequence[str]

SAMPLED = 2000  # rows, from which the columns are told
_LABEL = (
    r"(labels?|class(es)?|categor(y|ies)|targets?|species|breed|diagnosis|dx|disease|synset|wnid|classification"
    r"|emotion|finding|ground ?truth)( ?(id|name|idx|index))?"
)
_NOT_THE_TRUTH = re.compile(r"(pred\w*|prob\w*|pseudo|old|num|n|is|has) .*")
_IMAGE = re.compile(r"images?|img|files?|filenames?|fname|filepaths?|paths?|photo|picture|pic|image(id|name|path|file)")
_ID = re.compile(r"id|name|uid|key")
_SPLIT = {"split", "set", "subset", "dataset", "partition", "phase", "usage", "data"}
_IN_A_FLAG = {"is", "in", "for", "image", "img", *_SPLIT}  # as in is_valid
_SYNSET = re.compile(r"n\d{8}")  # Tiny-ImageNet's table has no header
_SHARE = re.compile(r"(\d?[.,]\d+(e-\d+)?)?")
_FLAG = re.compile(r"(?P<yes>1([.,]0+)?(e\+0+)?|true|yes)|0([.,]0+)?(e[+-]\d+)?|false|no")
_MOST_SPLITS = 6  # ways to write them; more are names of files, such as train_17
_ONE_HOT = 0.9  # of the rows must have exactly one 1


class NotLabels(InputError):
    """This table does not label images. Among the files of a folder, it is passed over."""


def image_rank(name: str) -> int:
    """How strongly a column's name says that it names the images."""
    return 2 if any(map(_IMAGE.fullmatch, words(name))) else 1 if any(map(_ID.fullmatch, words(name))) else 0


def names_labels(name: str) -> bool:
    """`true_label` does, and `label_source` and `target_x` do not."""
    text = " ".join(words(name))
    return bool(re.fullmatch(f"(.* )?{_LABEL}", text)) and not _NOT_THE_TRUTH.fullmatch(text)


def label_names(names: Sequence[str], data: DataConfig, image: str = "") -> list[str]:
    """Those that say that they are the label. `y` is one only beside images that are called `x`."""
    if data.edition == 1:  # any of a name's words would do
        about = r"\b(pred\w*|prob\w*|conf\w*|score|count|num|min|max|source|site|method|date|time|by|version|quality)\b"
        pattern = rf"(?!.*{about})(y|.*\b({_LABEL}|grade|tags?)\b.*)"
        return [name for name in names if re.fullmatch(pattern, " ".join(words(name)))]
    spoken = [words(name) for name in names]
    found = [name for name in names if names_labels(name) and (words(name)[-1] != "dx" or ["dy"] not in spoken)]
    return found + [name for name in names if (image + name).lower() == "xy"]


def column_named(header: Row, name: str) -> list[int]:
    exact = [number for number, own in enumerate(header) if own == name]
    return exact or [number for number, own in enumerate(header) if own.strip().lower() == name.strip().lower()]


def chosen(header: Row, likely: Sequence[int], wanted: str | None, key: str, origin: object, more: str = "") -> int:
    """The `wanted` column, or else the only `likely` one, or else the only one. `key` is the setting that chooses."""
    if wanted is not None and not (likely := column_named(header, wanted)):
        raise NotLabels(f"data.{key} is '{wanted}', but {origin} has no such column. {suggest(wanted, header[:50])}")
    if len(likely := likely or range(len(header))) == 1:
        return likely[0]
    names, what = listed(repr(header[column]) for column in likely), key.removesuffix("_column")
    more = f" If one has masks: {ONE_LABEL_EACH}" if what == "image" else more
    mend = "Rename all but one" if wanted else f"Choose one with data.{key}"
    raise InputError(f"In {origin}, each of {names} could be the {what}. {mend}.{more}")


def sampled(rows: Iterable[Any], count: int, most: int = SAMPLED) -> list[Any]:
    draw = random.Random(0)
    return [row for row in rows if draw.random() * count < most]


def refuse_settings(data: DataConfig, keys: Sequence[str], origin: object) -> None:
    """Those that this kind of data has no use for."""
    if data.edition != 1 and (given := [key for key in keys if getattr(data, key) not in (None, False, "auto", ())]):
        raise InputError(f"data.{given[0]} is set, but {origin} has nothing that it could choose. Remove it.")


@dataclass(frozen=True)
class Columns:
    header: Row
    labels: list[int]  # several are one-hot
    split: int | None
    groups: list[int]  # those that may hold them

    @property
    def is_named_so(self) -> bool:
        return len(self.labels) > 1 or names_labels(self.header[self.labels[0]])

    def label(self, row: Row) -> str:
        if len(self.labels) == 1:
            return row[self.labels[0]]
        return ";".join(self.header[column] for column in self.labels if _flag(row[column]))

    def split_of(self, row: Row) -> str | None:
        return None if self.split is None else _split_value(self.header[self.split], row[self.split])

    def described(self) -> str:
        text = "labels in " + listed(f"'{self.header[column]}'" for column in self.labels)
        return text if self.split is None else f"{text}, splits in '{self.header[self.split]}'"


def choose_columns(header: Row, sample: Sequence[Row], images: Set[int], data: DataConfig, origin: object) -> Columns:
    """`sample` has rows from all over the table, as wide as `header`. `images` are the columns that name images."""
    label = None if data.label_column is None else chosen(header, [], data.label_column, "label_column", origin)
    # One file of several may lack these two.
    splits, groups = column_named(header, data.split_column or "\0"), group_columns(header, data)
    taken = {*images, label, *splits, *(groups if data.group_column else ())}
    values = {column: [tidy(row[column], data) for row in sample] for column in range(len(header))}
    values = {column: ["" if cell.lower() in NOTHING else cell for cell in cells] for column, cells in values.items()}
    said = [column for column in values if names_labels(header[column]) and column not in taken]
    if said and label is None and data.edition != 1 and not any(any(values[column]) for column in said):
        raise NotLabels(f"'{header[said[0]]}' of {origin} has no labels. If another column has, set data.label_column.")
    values = {column: cells for column, cells in values.items() if any(cells) and column not in taken}
    if data.split_column is None and (splits := _split_columns(header, values, data, origin)):
        del values[chosen(header, splits, None, "split_column", origin)]
    labels = [label] if label is not None else _label_columns(header, values, data, origin)
    groups = [column for column in groups if data.group_column or column not in {*images, *labels}]
    return Columns(header, labels, splits[0] if splits else None, groups)


@lru_cache(maxsize=4096)
def _flag(cell: str) -> bool | None:
    """None for what is neither a yes nor a no."""
    match = _FLAG.fullmatch(unicodedata.normalize("NFKC", cell).strip().lower())
    return match and bool(match["yes"])


@lru_cache(maxsize=4096)
def _split_value(column: str, value: str) -> str | None:
    if (split := role(column)) in SPLITS and _flag(value) is not None:  # such as is_valid
        return split if _flag(value) else "test" if split == "train" else "train"
    return split if (split := role(unicodedata.normalize("NFKC", value).strip())) in SPLITS else None


def _split_columns(header: Row, values: dict[int, list[str]], data: DataConfig, origin: object) -> list[int]:
    found, mend = [], "Choose with data.split_column, or set it to false."
    for column, cells in values.items():
        name, given = header[column], [cell for cell in cells if cell]
        splits, parts = [_split_value(name, cell) for cell in given], set(words(name))
        is_flag = role(name) is not None and None not in map(_flag, given)
        # A path, or `toy train`, only has a split's name in it. So has a flag called `test_result`.
        are_plain = bool(parts & _SPLIT) or (len(set(given)) <= _MOST_SPLITS and not any(map(without_role, given)))
        is_meant = set(without_role(name)) <= _IN_A_FLAG if is_flag else are_plain
        is_meant = data.edition == 1 or (is_meant and not re.search(r"[/\\]|\.[a-zA-Z]", " ".join(given)))
        if is_meant and not names_labels(name) and (any if parts and parts <= _SPLIT else all)(splits):
            found.append(column)
            if is_flag and 2 * splits.count("train") < len(splits) and role(name) != "train" and data.edition != 1:
                raise InputError(f"In {origin}, '{name}' could hold out most images, or say something else. {mend}")
        elif parts == {"split"}:
            shown = listed(map(repr, sorted(set(cells))), 5)
            raise InputError(f"'{name}' of {origin} has {shown}, which name no split: train, val or test. {mend}")
    return [column for column in found if words(header[column]) == ["split"]] or found


def _label_columns(header: Row, values: dict[int, list[str]], data: DataConfig, origin: object) -> list[int]:
    said = label_names([header[column] for column in values], data)
    named = [column for column in values if header[column] in said]
    flags = [column for column, cells in values.items() if None not in map(_flag, filter(None, cells))]
    ones = [[*map(_flag, row)].count(True) for row in zip(*(values[column] for column in flags), strict=True)]
    is_only_flags = set(named) < set(flags) or (len(named) > 1 and set(named) == set(flags))
    if len(flags) > 1 and is_only_flags and ones.count(1) >= _ONE_HOT * len(ones):
        return flags
    # A column in which no value comes twice is an index or a measurement.
    repeating = [column for column, cells in values.items() if len(set(cells)) < len(cells)] or list(values)
    varying = [column for column in repeating if len(set(values[column])) > 1]
    is_no_label = image_rank if data.edition == 1 else surely_names_groups
    likely = [column for column in named if column in varying] or named
    likely = likely or [column for column in varying if all(map(_SYNSET.fullmatch, values[column]))]
    likely = likely or [column for column in varying if not is_no_label(header[column])] or varying or repeating
    if not likely:
        raise NotLabels(f"{origin} has no column of labels. {ONE_LABEL_EACH}")
    # Columns that agree are one label if they are copies, or if one has names and the others their numbers.
    cells = [tuple(values[column]) for column in likely]
    texts = {own for own in cells if not all(cell.isdecimal() for cell in own)}
    agree = {len(set(own)) for own in cells} == {len(set(zip(*cells, strict=True)))}
    if agree and 1 in (len(texts), len(set(cells))):
        return [max(likely, key=lambda column: tuple(values[column]) in texts)]
    odd = [cell for own in cells for cell in own if _flag(cell) is None and not _SHARE.fullmatch(cell)]
    more = f" As one-hot columns, they cannot hold {odd[0]!r}." if odd else f" They are not one-hot: {ONE_LABEL_EACH}"
    return [chosen(header, likely, None, "label_column", origin, more if 10 * len(odd) <= len(cells[0]) else "")]
