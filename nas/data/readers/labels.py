"""From labels as they are written to classes."""

import re
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from nas.common import limits
from nas.config import DataConfig
from nas.data.readers.names import composed
from nas.data.sources import Notes
from nas.errors import InputError, listed

EMPTY, MULTIPLE = -1, -2
ONE_LABEL_EACH = (
    "nas trains classifiers that give each image one class. Several labels, soft labels and masks are not supported."
)
NOTHING = {"", "nan", "na", "n/a", "#n/a", "null", "<na>", "[]"}  # in lower case, what may stand for no value

_NO_WORDS = {"", "#N/A", "<NA>", "[]"}
_WORDS_FOR_NOTHING = {"NA", "N/A", "n/a", "nan", "NaN", "null", "NULL"}  # as R, NumPy and databases write it
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_NARROWED = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # East Asian keyboards type full-width letters
_WHOLE = re.compile(r"[+-]?\d{1,18}")
_WHOLE_AS_FLOAT = re.compile(r"(-?\d+)[.,]0+")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")  # as np.savetxt writes whole numbers
_FRACTION = re.compile(r"-?\d*[.,]\d+(e-?\d+)?")
_BOXED_SYNSET = re.compile(r"(n\d{8})( \d+){4}( \1( \d+){4})*")  # as Kaggle gives ImageNet's
_LIST = re.compile(r".*\S ?[;|] ?\S.*|[\[({].*[, ].*[\])}]|\d+( \d+)+")
_SLIPS = 0.05  # a spelling that is rarer than this, beside the usual one, is a slip
_MOST_NUMBERS = 30  # more fractional labels than this are measurements


def spelt(label: str, data: DataConfig) -> str:
    """Labels that look the same are the same, whatever spaces and line breaks they have."""
    return composed(label.strip() if data.edition == 1 else " ".join(label.translate(_INVISIBLE).split()))


def tidy(label: str, data: DataConfig) -> str:
    label = spelt(label, data)
    if match := _WHOLE_AS_FLOAT.fullmatch(label) or _BOXED_SYNSET.fullmatch(label):
        return match[1]
    return str(int(float(label))) if _EXPONENT.fullmatch(label) and float(label).is_integer() else label


def name_classes(used: Counter[str], data: DataConfig, origin: str, notes: Notes) -> tuple[list[str], dict[str, int]]:
    """From tidy labels and how often each is used: the classes, and each label's, `EMPTY` or `MULTIPLE`.

    Classes are in the order of class folders, except that whole numbers are in their own.
    """
    codes = dict.fromkeys(_meaning_nothing(used, data), EMPTY)
    lists = {label: parts for label in used if len(parts := re.split(r" ?[;|] ?", label)) > 1}
    codes |= {label: MULTIPLE for label, parts in lists.items() if all(part in used for part in parts)}
    single = {label: count for label, count in used.most_common() if label not in codes}
    if data.no_label is None and data.edition != 1:
        _ask_about_doubtful(single, origin)
    usual: dict[str, str] = {}  # a letter's case may tell two classes apart, but not a word's
    folded = {label: label.lower() for label in single if len(label) > 2 and data.merge_case is not False}
    spelling = {label: usual.setdefault(folded.get(label, label).translate(_NARROWED), label) for label in single}
    for label, kept in spelling.items() if data.merge_case is None and data.edition != 1 else ():
        if label != kept and label.lower() == kept.lower() and single[label] > max(2, _SLIPS * single[kept]):
            mend = "Set data.merge_case=true if they are one class, or data.merge_case=false if they are two."
            raise InputError(f"In {origin}, {kept!r} and {label!r} are both common, and differ only in case. {mend}")
    if joined := [f"'{label}' as '{kept}'" for label, kept in spelling.items() if label != kept]:
        notes.warnings.append(f"In {origin}, some labels differ only in letter case or width. Read {listed(joined)}.")
    classes = sorted(usual.values())
    if all(map(_WHOLE.fullmatch, classes)):
        classes.sort(key=int)
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, codes | {label: numbers[kept] for label, kept in spelling.items()}


def check_class_count(count: int, origin: object) -> None:
    if count > limits.CLASSES:
        raise InputError(f"The labels of {origin} make over {limits.CLASSES:,} classes, the limit. Are they labels?")


def _meaning_nothing(used: Counter[str], data: DataConfig) -> set[str]:
    if data.no_label is not None:
        return {"", *(tidy(label, data) for label in data.no_label)}
    if data.edition == 1:
        return {label for label in used if label.lower() in NOTHING}
    are_numbers = all(map(_WHOLE.fullmatch, used.keys() - _NO_WORDS - _WORDS_FOR_NOTHING))
    return _NO_WORDS | _WORDS_FOR_NOTHING if are_numbers else _NO_WORDS


def _ask_about_doubtful(used: dict[str, int], origin: str) -> None:
    def stands_out(word: str) -> bool:
        """`NA` is at home among `EU` and `SA`, and not among `cat` and `dog`."""
        case = word.isupper(), word.islower()
        alike = [used[label] for label in used if label != word and (label.isupper(), label.islower()) == case]
        return not word.isalpha() or not alike or 2 * used[word] < min(alike)

    def is_compound(label: str) -> bool:
        ways = re.split(r" ?[,+/&] ?", label), label.split()
        return any(len(parts) > 1 and all(part in used for part in parts) for parts in ways)

    tags = {label: frozenset(re.split(r"[ ,]+", label)) for label in used}
    sets = set(tags.values())
    longer = [label for label, own in tags.items() if any(own - {tag} in sets for tag in own)]
    are_tags = len(sets) > len(set().union(*sets)) and 2 * len(longer) > len(sets)  # as in `clear forest road`
    if several := longer if are_tags else [label for label in used if _LIST.fullmatch(label) or is_compound(label)]:
        raise InputError(
            f"In {origin}, each of {listed(map(repr, several), 5)} could be one class, or several labels. If they are "
            f"classes, set data.no_label=[]. If not, leave them out by listing them there: {ONE_LABEL_EACH}"
        )
    fractions = list(filter(_FRACTION.fullmatch, used))
    if len(fractions) > _MOST_NUMBERS or (fractions and all(label[0] in "0.," or label == "1" for label in used)):
        raise InputError(
            f"The labels of {origin} could be measurements or shares, such as {fractions[0]}. {ONE_LABEL_EACH} "
            "If each value is a class, set data.no_label=[]."
        )
    doubtful = sorted(filter(stands_out, used.keys() & _WORDS_FOR_NOTHING))
    doubtful += ["-1"] * ("-1" in used and "-2" not in used and used.keys() != {"-1", "1"})
    if doubtful:
        raise InputError(
            f"In {origin}, {listed(map(repr, doubtful))} could be a class, or mean that an image has no label. Set "
            f"data.no_label=[] to keep it as a class, or data.no_label=[{','.join(doubtful)}] to leave such images out."
        )


def plain_label(label: Any, origin: object) -> str | float:
    """One item's label: a text or a number, bare, in an array of one, or one-hot. None is -1."""
    if label is None or isinstance(label, str | int | float):
        return -1 if label is None else label
    values = label.detach().cpu().double().numpy() if isinstance(label, Tensor) else np.asarray(label)
    if isinstance(label, list | tuple) and values.size == 2:  # [0, 1] may as well be two labels
        raise InputError(f"An image of {origin} has several labels: {label!r}. {ONE_LABEL_EACH}")
    return flat_labels(values[None], origin).tolist()[0]


def flat_labels(labels: np.ndarray, origin: object) -> np.ndarray:
    """One text or number for each image, from (N,), (N, 1) or one-hot (N, K)."""
    rows = labels.reshape(len(labels), -1 if labels.size else 0)
    if rows.dtype.kind not in "biufSU" and not all(isinstance(label, str | int | float) for label in rows.flat):
        raise InputError(f"The labels of {origin} must be texts or whole numbers. {ONE_LABEL_EACH}")
    if rows.shape[1] == 1:
        return np.char.decode(rows[:, 0], errors="replace") if rows.dtype.kind == "S" else rows[:, 0]
    is_mask = rows.shape[1] > max(labels.shape[1:], default=0)
    if not is_mask and rows.dtype.kind in "biuf" and ((rows == 0) | (rows == 1)).all() and (rows.sum(1) == 1).all():
        return rows.argmax(1)
    is_soft = rows.dtype.kind == "f" and (rows % 1).any()
    what = "masks" if is_mask else "soft labels" if is_soft else "several labels each, or none"
    raise InputError(f"The images of {origin} have {what}. {ONE_LABEL_EACH}")
