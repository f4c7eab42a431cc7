"""Which of a table's columns give the label and the split."""

import re
import unicodedata
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache

from nas.config import DataConfig
from nas.data.readers.groups import group_columns, surely_names_groups
from nas.data.readers.labels import NOTHING, ONE_LABEL_EACH, tidy
from nas.data.readers.names import listed, role, without_role, words
from nas.data.sources import SPLITS
from nas.errors import InputError, suggest

Row = Sequence[str]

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
_SHARE = re.compile(r"[01]|0?\.\d+(e-\d+)?")
_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no")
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


def column_named(header: Row, name: str, key: str, origin: object) -> int:
    for spelling in (str, lambda text: text.strip().lower()):
        if found := [number for number, own in enumerate(header) if spelling(own) == spelling(name)]:
            if len(found) > 1:
                raise InputError(f"{origin} has {len(found)} columns called '{name}'. Rename all but one.")
            return found[0]
    raise NotLabels(f"data.{key} is '{name}', but {origin} has no such column. {suggest(name, header[:50])}")


def choice(names: Sequence[str], key: str, origin: object, more: str = "") -> InputError:
    what = key.removesuffix("_column")
    text = f"In {origin}, each of {listed(map(repr, names))} could be the {what}. Choose one with data.{key}."
    return InputError(f"{text} {more}".strip())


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
        return ";".join(self.header[column] for column in self.labels if _is_yes(row[column]))

    def split_of(self, row: Row) -> str | None:
        return None if self.split is None else _split_value(self.header[self.split], row[self.split])

    def described(self) -> str:
        text = "labels in " + listed(f"'{self.header[column]}'" for column in self.labels)
        return text if self.split is None else f"{text}, splits in '{self.header[self.split]}'"


def choose_columns(header: Row, sample: Sequence[Row], images: Set[int], data: DataConfig, origin: object) -> Columns:
    """`sample` has rows from all over the table, as wide as `header`. `images` are the columns that name images."""
    label, split, group = (
        column_named(header, name, key, origin) if (name := getattr(data, key)) else None
        for key in ("label_column", "split_column", "group_column")
    )
    free = (column for column in range(len(header)) if column not in {*images, label, split, group})
    values = {column: [tidy(row[column], data) for row in sample] for column in free}
    values = {column: ["" if cell.lower() in NOTHING else cell for cell in cells] for column, cells in values.items()}
    values = {column: cells for column, cells in values.items() if any(cells)}
    if data.split_column is None and (split := _split_column(header, values, data, origin)) is not None:
        del values[split]
    labels = [label] if label is not None else _label_columns(header, values, data, origin, len(images) > 1)
    groups = [column for column in group_columns(header, data) if column == group or column in values.keys() - labels]
    return Columns(header, labels, split, groups)


def _is_yes(cell: str) -> bool:
    return bool(re.fullmatch(r"1([.,]0+(e\+00)?)?|true|yes", cell.strip().lower()))


@lru_cache(maxsize=4096)
def _split_value(column: str, value: str) -> str | None:
    value = unicodedata.normalize("NFKC", value).strip()
    if (own := role(column)) in SPLITS and value.lower() in (*_YES, *_NO):  # such as is_valid
        return own if _is_yes(value) else "test" if own == "train" else "train"
    return role(value) if role(value) in SPLITS else None


def _split_column(header: Row, values: dict[int, list[str]], data: DataConfig, origin: object) -> int | None:
    found, mend = [], "Choose with data.split_column, or set it to false."
    for column, cells in values.items():
        name, given = header[column], [cell for cell in cells if cell]
        splits = [_split_value(name, cell) for cell in given]
        is_named = bool(words(name)) and set(words(name)) <= _SPLIT
        is_flag = {cell.lower() for cell in given} <= {*_YES, *_NO}
        # A path, or `bullet_train`, only has a split's name in it. So has `test_result`.
        is_meant = set(without_role(name)) <= _IN_A_FLAG if is_flag else not any(map(without_role, given))
        is_meant = (is_meant or bool(role(name) is None and _SPLIT & {*words(name)[-1:]})) and not any(
            re.search(r"[/\\]|\.[a-zA-Z]", cell) for cell in given
        )
        if not names_labels(name) and (is_meant or data.edition == 1) and (all if not is_named else any)(splits):
            found.append(column)
            if is_flag and 2 * splits.count("train") < len(splits) and role(name) != "train" and data.edition != 1:
                raise InputError(f"In {origin}, '{name}' could hold out most images, or say something else. {mend}")
        elif words(name) == ["split"]:
            raise InputError(
                f"The column '{name}' of {origin} has {listed(map(repr, sorted(set(cells))), 5)}, which name no split. "
                "Write train, val or test there, or set data.split_column=false."
            )
    found = [column for column in found if words(header[column]) == ["split"]] or found
    if len(found) > 1:
        raise choice([header[column] for column in found], "split_column", origin)
    return found[0] if found else None


def _label_columns(
    header: Row, values: dict[int, list[str]], data: DataConfig, origin: object, has_masks: bool
) -> list[int]:
    said = label_names([header[column] for column in values], data)
    named = [column for column in values if header[column] in said]
    shares = [column for column in values if all(_SHARE.fullmatch(cell or "0") for cell in values[column])]
    flags = [column for column, cells in values.items() if {cell.lower() for cell in cells} <= {*_YES, *_NO, ""}]
    ones = [sum(map(_is_yes, row)) for row in zip(*(values[column] for column in flags), strict=True)]
    is_only_flags = set(named) < set(flags) or (len(named) > 1 and set(named) == set(flags))
    if len(flags) > 1 and is_only_flags and ones.count(1) >= _ONE_HOT * len(ones):
        return flags
    sums = [sum(float(cell or 0) for cell in row) for row in zip(*(values[column] for column in shares), strict=True)]
    if len(shares) > 1 and set(shares) - set(flags) and not named and all(abs(each - 1) < 0.05 for each in sums):
        raise InputError(f"In {origin}, {listed(header[each] for each in shares)} are soft labels. {ONE_LABEL_EACH}")
    # A column in which no value comes twice is an index or a measurement.
    repeating = [column for column, cells in values.items() if len(set(cells)) < len(cells)] or list(values)
    varying = [column for column in repeating if len(set(values[column])) > 1]
    is_no_label = image_rank if data.edition == 1 else surely_names_groups
    likely = [column for column in named if column in varying] or named
    likely = likely or [column for column in varying if all(map(_SYNSET.fullmatch, values[column]))]
    likely = likely or [column for column in varying if not is_no_label(header[column])] or varying or repeating
    if not likely:
        masks = f" If its other files are masks: {ONE_LABEL_EACH}" if has_masks else ""
        raise NotLabels(f"{origin} has no column of labels.{masks}")
    # Columns that agree are one label if they are copies, or if one has names and the others their numbers.
    cells = [tuple(values[column]) for column in likely]
    texts = {own for own in cells if not all(cell.isdecimal() for cell in own)}
    agree = {len(set(own)) for own in cells} == {len(set(zip(*cells, strict=True)))}
    if agree and 1 in (len(texts), len(set(cells))):
        return [max(likely, key=lambda column: tuple(values[column]) in texts)]
    together = f"They cannot be used together: {ONE_LABEL_EACH}" if set(likely) <= {*flags, *shares} else ""
    raise choice([header[column] for column in likely], "label_column", origin, together)
