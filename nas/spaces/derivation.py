"""From scores to picks: by the usual rule, or as near to it as a cap and the budgets allow."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nas.errors import InputError, RunError
from nas.spaces.decisions import Decisions, Pick

_SCORE_RANGE = 1e6  # the solver's tolerances are absolute, and early in a search the scores hardly differ
_INFEASIBLE = 2  # its status


@dataclass(frozen=True)
class Limit:
    """`base`, plus the `amounts` of the picks, may be at most `most`."""

    key: str  # the setting
    unit: str
    most: int
    base: int
    amounts: np.ndarray  # whole numbers

    def used(self, picks: Sequence[Pick]) -> int:
        return self.base + sum(int(self.amounts[pick]) for pick in picks)


@dataclass(frozen=True)
class JointLimit:
    """On a cost that is no sum over the picks, such as one that grows with the product of two widths."""

    key: str
    unit: str
    most: int
    used: Callable[[Sequence[Pick]], int]


AnyLimit = Limit | JointLimit


def extreme_picks(limit: AnyLimit, decisions: Decisions, dearest: bool = False) -> list[Pick]:
    """The cheapest, or the dearest. Under a joint limit, those that no one change would make more so."""
    sign = -1 if dearest else 1
    if isinstance(limit, Limit):
        return _usual(-sign * limit.amounts, decisions)
    first = _usual(sign * -np.indices(decisions.shape)[2], decisions)
    return _descend(first, decisions, lambda picks: (sign * limit.used(picks),))


def best_picks(
    scores: np.ndarray, decisions: Decisions, limits: Sequence[AnyLimit] = (), noun: str = "cell"
) -> list[Pick]:
    """Each contest keeps its best rows, best first, each with its best option.

    If that breaks a limit, the result is the picks of highest total score that break none. Under a joint limit, it is
    picks that no one change improves.
    """
    picks = _usual(scores, decisions)
    if all(limit.used(picks) <= limit.most for limit in limits):
        return picks
    if len(sums := [limit for limit in limits if isinstance(limit, Limit)]) < len(limits):
        if found := _within_jointly(scores, decisions, limits):
            return found
    elif (kept := _within(scores, decisions, sums)) is not None:
        return _usual(np.where(kept, scores, -np.inf), decisions)
    least = {limit.key: limit.used(extreme_picks(limit, decisions)) for limit in limits}
    unmet = [limit for limit in limits if least[limit.key] > limit.most]
    reason = (
        "the cheapest retrained networks have " + " and ".join(f"{least[limit.key]:,} {limit.unit}" for limit in unmet)
        if unmet
        else "each limit can be met, but not all at once"
    )
    raise InputError(f"No {noun} fits the limits: {reason}. Raise {' or '.join(own.key for own in unmet or limits)}.")


def _usual(scores: np.ndarray, decisions: Decisions) -> list[Pick]:
    scores = np.where(decisions.keepable, scores, -np.inf)
    return [
        Pick(kind, int(row), int(table[row].argmax()))
        for kind, table in enumerate(scores)
        for rows in decisions.contests
        for row in rows[np.argsort(-table[rows].max(axis=1), kind="stable")[: decisions.winners]]
    ]


def _within_jointly(scores: np.ndarray, decisions: Decisions, limits: Sequence[AnyLimit]) -> list[Pick] | None:
    """The best of a few local searches: one from the usual picks, and one from the cheapest by each limit."""

    def badness(picks: list[Pick]) -> tuple[float, ...]:
        excess = sum(max(limit.used(picks) - limit.most, 0) / max(limit.most, 1) for limit in limits)
        return excess, -sum(scores[pick] for pick in picks)

    starts = [_usual(scores, decisions), *(extreme_picks(limit, decisions) for limit in limits)]
    best = min((_descend(start, decisions, badness) for start in starts), key=badness)
    return None if badness(best)[0] else best


def _descend(picks: list[Pick], decisions: Decisions, badness: Callable[[list[Pick]], tuple[float, ...]]) -> list[Pick]:
    """Changes one option at a time, for as long as that helps."""
    columns = [np.flatnonzero(row).tolist() for row in decisions.keepable]
    while True:
        changed = (
            [*picks[:place], pick._replace(column=column), *picks[place + 1 :]]
            for place, pick in enumerate(picks)
            for column in columns[pick.row]
        )
        if (best := min([picks, *changed], key=badness)) == picks:
            return picks
        picks = best


def _within(scores: np.ndarray, decisions: Decisions, limits: Sequence[Limit]) -> np.ndarray | None:
    """Which entries to keep, by an integer program. None if no choice meets the limits."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    kinds, rows, columns = scores.shape
    in_row = np.kron(np.eye(kinds * rows), np.ones(columns)).reshape(kinds, rows, -1)
    in_contest = np.concatenate([in_row[:, contest].sum(axis=1) for contest in decisions.contests])
    rule = [
        LinearConstraint(in_row.reshape(kinds * rows, -1), ub=1),
        LinearConstraint(in_contest, decisions.winners, decisions.winners),
    ]
    allowed = np.broadcast_to(decisions.keepable, scores.shape).flatten()
    values = scores.flatten()
    gains = np.where(allowed, (values - values[allowed].min()) * _SCORE_RANGE / (np.ptp(values[allowed]) or 1), 0)

    amounts = np.stack([limit.amounts.flatten() for limit in limits])
    room = np.array([limit.most - limit.base for limit in limits])
    units = np.maximum(np.gcd.reduce(amounts, axis=1), 1)
    margins = np.zeros_like(room)
    while True:
        budgets = LinearConstraint(amounts // units[:, None], ub=room // units - margins)
        options = {"mip_rel_gap": 0, "presolve": False}
        with _without_standard_output():
            found = milp(
                -gains, integrality=1, bounds=Bounds(0, allowed), constraints=[*rule, budgets], options=options
            )
        if found.status == _INFEASIBLE:
            return None
        if not found.success:
            raise RunError(f"Deriving within the limits failed: {found.message}")
        kept = found.x > 0.5
        if not (is_over := amounts @ kept > room).any():
            return kept.reshape(scores.shape)
        margins[is_over] = 2 * margins[is_over] + 1  # it took a value such as 0.9999999 for 1


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """The solver, HiGHS, prints some remarks from C whatever its options say."""
    flush, original = ctypes.CDLL(None).fflush, os.dup(1)
    flush(None)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(original, 1)
        os.close(original)
