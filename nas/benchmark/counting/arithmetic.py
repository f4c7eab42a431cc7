"""The integer instructions of sm_90, on arrays with a number for each program.

Each function takes the modifiers and the operands, as unsigned numbers, and gives the results in order.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

Modifiers = Sequence[str]
Word = Any  # int64 arrays that hold 32 bits, or 64 where an operand is a pair of registers

WORD = 2**32 - 1

_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")}
_CONNECTIVES = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def _number(modifiers: Modifiers, word: Word) -> Word:
    return word & WORD if "U32" in modifiers else ((word & WORD) ^ 2**31) - 2**31


def _float(word: Word) -> Word:
    return word.astype(np.uint32).view(np.float32)


def _bits(number: Word) -> Word:
    return number.astype(np.float32).view(np.uint32).astype(np.int64)


def _add(modifiers: Modifiers, *terms: Word) -> list[Word]:
    total = sum(terms)
    return [total, total >> 32 > 0, total >> 32 > 1]


def _multiply_add(modifiers: Modifiers, a: Word, b: Word, c: Word, carry: Word = 0) -> list[Word]:
    total = _number(modifiers, a) * _number(modifiers, b) + c + carry
    return [total >> 32] if "HI" in modifiers else [total, total >> 32] if "WIDE" in modifiers else [total]


def _shift_add(modifiers: Modifiers, low: Word, addend: Word, *rest: Word) -> list[Word]:
    if "HI" not in modifiers:
        return _add(modifiers, (low << rest[0]) & WORD, addend)
    high, shift, *carry = (_number((), low) >> 32, *rest) if "SX32" in modifiers else rest
    return _add(modifiers, ((high << 32 | low) << shift >> 32) & WORD, addend, *carry)


def _funnel_shift(modifiers: Modifiers, low: Word, shift: Word, high: Word) -> list[Word]:
    shift = shift & 31 if "W" in modifiers else np.minimum(shift, 63 if {"U64", "S64"} & set(modifiers) else 32)
    both = high << 32 | low
    if "L" in modifiers:
        both = both << shift
    else:
        both = both >> shift if {"S32", "S64"} & set(modifiers) else both.view(np.uint64) >> shift.view(np.uint64)
    return [(both >> 32 if "HI" in modifiers else both).view(np.int64)]


def _truth_table(a: Word, b: Word, c: Word, table: Word) -> Word:
    rows = [row for row in range(8) if table[0] >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return reduce(operator.or_, terms, a & 0) & WORD


def _compare(modifiers: Modifiers, a: Word, b: Word, other: Word, lower_half: Word = None) -> list[Word]:
    holds = _COMPARISONS[modifiers[0]](_number(modifiers, a), _number(modifiers, b))
    if "EX" in modifiers:
        holds = np.where(a == b, lower_half, holds)
    (connective,) = (_CONNECTIVES[name] for name in modifiers if name in _CONNECTIVES)
    return [connective(holds, other), connective(1 - holds, other)]


def _extreme(modifiers: Modifiers, a: Word, b: Word, least: Word) -> list[Word]:
    return [np.where((_number(modifiers, a) < _number(modifiers, b)) == least, a, b)]


def _extend(modifiers: Modifiers, word: Word, bits: Word) -> list[Word]:
    sign = 0 if "U32" in modifiers else 1 << bits - 1
    return [((word & (1 << bits) - 1) ^ sign) - sign]


def _permute(modifiers: Modifiers, low: Word, order: Word, high: Word) -> list[Word]:
    def byte(choice: Word) -> Word:
        own = (high << 32 | low) >> 8 * (choice & 7) & 255
        return np.where(choice & 8, 255 * (own >> 7), own)

    return [sum(byte(order >> 4 * place) << 8 * place for place in range(4))]


def _pack_predicates(modifiers: Modifiers, *operands: Word) -> list[Word]:
    *predicates, rest, mask = operands
    return [sum(own << bit for bit, own in enumerate(predicates)) & mask | rest & ~mask]


ARITHMETIC: dict[str, Callable[..., list[Word]]] = {
    **dict.fromkeys(("MOV", "R2UR", "S2R", "S2UR", "CS2R", "LDC", "LDG"), lambda _, word: [word, word >> 32]),
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _funnel_shift,
    "LOP3": lambda _, a, b, c, table, __: [_truth_table(a, b, c, table)],
    "PLOP3": lambda _, a, b, c, *tables: [_truth_table(a, b, c, table) & 1 for table in tables],
    "ISETP": _compare,
    "SEL": lambda _, a, b, first: [np.where(first, a, b)],
    "VIMNMX": _extreme,
    "VIADDMNMX": lambda modifiers, a, b, c, least: _extreme(modifiers, a + b, c, least),
    "IABS": lambda _, word: [abs(_number((), word))],
    "SGXT": _extend,
    "PRMT": _permute,
    "P2R": _pack_predicates,
    "R2P": lambda _, word, mask: [word >> bit & 1 for bit in range(7) if mask[0] >> bit & 1],
    # A division starts from a float's reciprocal, and then corrects its rounding.
    "I2F": lambda modifiers, word: [_bits(_number(modifiers, word))],
    "MUFU": lambda _, word: [_bits(1 / _float(word))],
    "F2I": lambda _, word: [_float(word).clip(0, WORD).astype(np.int64).clip(0, WORD)],
}
