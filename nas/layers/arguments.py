"""Checks of the arguments that layers and networks share."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Literal

from nas.errors import InputError, suggest

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
Pair = tuple[int, int]
Size = int | Sequence[int]


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def pair(name: str, value: Size, least: int = 1) -> Pair:
    """(height, width), from one number or two."""
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise InputError(f"{name} must be one number or two, not {value!r}.")
    return whole(name, sides[0], least), whole(name, sides[1], least)


def odd_square(name: str, value: Size) -> int:
    """The side of a kernel that has a centre tap."""
    height, width = pair(name, value)
    if height != width or height % 2 == 0:
        raise InputError(f"{name} must be odd and square, such as 3, 5 or 7, not {value!r}.")
    return height


def one_of(name: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise InputError(f"Unknown {name} {value!r}. {suggest(str(value), known)}")
