"""From labels as they are written to classes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nas.common import limits
from nas.data.readers.names import composed, listed
from nas.data.sources import Notes
from nas.errors import InputError

EMPTY, MULTIPLE = -1, -2
ONE_LABEL_EACH = "nas trains classifiers that give each image one class. Keep one label for each image."

_NOTHING = {"", "nan", "na", "n/a", "#n/a", "null", "<na>", "[]"}
_WHOLE = re.compile(r"[+-]?\d{1,18}")
_WHOLE_AS_FLOAT = re.compile(r"(-?\d+)[.,]0+")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")  # as np.savetxt writes whole numbers
_NARROWED = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # East Asian keyboards type full-width letters
_FRACTION = re.compile(r"-?\d*[.,]\d+(e-?\d+)?")
_BOXED_SYNSET = re.compile(r"(n\d{8})( \d+){4}( \1( \d+){4})*")  # as Kaggle gives ImageNet's
_BETWEEN_TAGS = re.compile(r"[\s,]+")
_MOST_NUMBERS = 30  # more fractional labels than this are measurements


def tidy(label: str) -> str:
    """Empty for the ways in which tools write no value."""
    label = composed(label.strip())
    if match := _WHOLE_AS_FLOAT.fullmatch(label) or _BOXED_SYNSET.fullmatch(label):
        return match[1]
    if _EXPONENT.fullmatch(label) and float(label).is_integer():
        return str(int(float(label)))
    return "" if label.lower() in _NOTHING else label


def name_classes(
    labels: Sequence[str], counts: np.ndarray, origin: object, notes: Notes
) -> tuple[list[str], np.ndarray]:
    """For the different `labels` and how often each is used: the classes, and each one's, `EMPTY` or `MULTIPLE`.

    Classes are in the order of class folders, except that whole numbers are in their own.
    """
    tidied, used = [tidy(label) for label in labels], Counter[str]()
    for label, count in zip(tidied, counts.tolist(), strict=True):
        used[label] += count
    single = [label for label, _ in used.most_common() if label and not _is_several(label, used)]
    if _are_tags(single):
        single = [label for label in single if not _BETWEEN_TAGS.search(label)]
    check_class_count(len(single), origin)
    if sum(bool(_FRACTION.fullmatch(label)) for label in single) > _MOST_NUMBERS:
        raise InputError(f"The labels of {origin} are measurements, such as {single[0]}. Group them into classes.")
    usual: dict[str, str] = {}  # a letter's case may tell two classes apart, but not a word's
    keys = {label: (label.lower() if len(label) > 2 else label).translate(_NARROWED) for label in single}
    spelling = {label: usual.setdefault(key, label) for label, key in keys.items()}
    if joined := [f"'{label}' as '{kept}'" for label, kept in spelling.items() if label != kept]:
        notes.warnings.append(f"In {origin}, some labels differ only in letter case or width. Read {listed(joined)}.")
    classes = sorted(usual.values())
    if all(_WHOLE.fullmatch(name) for name in classes):
        classes.sort(key=int)
        if classes[:2] == ["-1", "0"]:
            notes.warnings.append(f"In {origin}, -1 is read as a class. If it means no label, remove those images.")
    numbers = {name: number for number, name in enumerate(classes)}
    codes = [numbers[spelling[label]] if label in spelling else MULTIPLE if label else EMPTY for label in tidied]
    return classes, np.array(codes, np.int64)


def check_class_count(count: int, origin: object) -> None:
    if count > limits.CLASSES:
        raise InputError(f"The labels of {origin} make over {limits.CLASSES:,} classes, the limit. Are they labels?")


def _is_several(label: str, all_labels: Counter[str]) -> bool:
    """`hot dog` is one label, unless `hot` and `dog` are labels too."""
    if re.search(r"\S\s*[;|]\s*\S", label) or re.fullmatch(r"[\[({].*[, ].*[\])}]|\d+( +\d+)+", label):
        return True
    ways = (re.split(r"\s*[,+/&]\s*", label), label.split())
    return any(len(parts) > 1 and all(part in all_labels for part in parts) for parts in ways)


def _are_tags(labels: list[str]) -> bool:
    """Whether few words make many labels, most of which are another with one word more: `clear forest road`."""
    sets = {frozenset(_BETWEEN_TAGS.split(label)) for label in labels}
    longer = sum(any(tags - {tag} in sets for tag in tags) for tags in sets)
    return len(sets) > len(set().union(*sets)) and 2 * longer > len(sets)


def plain_label(label: Any, origin: object) -> str | float:
    """One item's label: a text or a number, bare, in an array of one, or one-hot."""
    if isinstance(label, str | int | float):
        return label
    values = label.detach().cpu().double().numpy() if isinstance(label, Tensor) else np.asarray(label)
    is_list = isinstance(label, list | tuple)  # [0, 1] may as well be two labels
    if values.size > 1 and is_list and values.size < 3:
        raise InputError(f"An image of {origin} has several labels: {label!r}. {ONE_LABEL_EACH}")
    return flat_labels(values.reshape(1, -1), origin).tolist()[0]


def flat_labels(labels: np.ndarray, origin: object) -> np.ndarray:
    """One text or number for each image, from (N,), (N, 1) or one-hot (N, K)."""
    rows = labels.reshape(len(labels), -1) if labels.size else labels.reshape(len(labels), 0)
    if rows.dtype.kind not in "biufSU" and not all(isinstance(label, str | int | float) for label in rows.flat):
        raise InputError(f"The labels of {origin} must be texts or whole numbers.")
    if rows.shape[1] == 1:
        return np.char.decode(rows[:, 0], errors="replace") if rows.dtype.kind == "S" else rows[:, 0]
    if rows.dtype.kind in "biuf" and ((rows == 0) | (rows == 1)).all() and (rows.sum(1) == 1).all():
        return rows.argmax(1)
    raise InputError(f"The images of {origin} have several labels each, or none. {ONE_LABEL_EACH}")
