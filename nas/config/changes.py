"""Which settings may change when a run is continued. It follows from the keys' marks."""

from collections.abc import Collection
from math import inf
from typing import Any, NamedTuple

from nas.config.fields import Key
from nas.config.schema import MARKS, Config

_MAY_CHANGE = Key.FREE | Key.ROUNDING
_FIXED_BY = {"search": Key.SEARCH, "trials": Key.TRAIN, "train": Key.TRAIN, "study": Key.SEARCH | Key.TRAIN | Key.STUDY}

# These may change too, but only if the user says so.
STANDING_KEYS = tuple(key for key, marks in MARKS.items() if marks & _MAY_CHANGE and Key.LOCAL not in marks)


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} was {self.before} and is now {self.after}"


def changes(stored: Config, requested: Config) -> list[Change]:
    """Those that bear on a result."""
    before, after = stored.flat(), requested.flat()
    keys = (key for key, marks in MARKS.items() if not marks & _MAY_CHANGE)
    return [Change(key, before[key], after[key]) for key in keys if before[key] != after[key]]


def refused_changes(stored: Config, requested: Config, stages_begun: Collection[str]) -> list[Change]:
    """Those on which a stage that has begun depends."""

    def is_fixed(marks: Key, stage: str) -> bool:
        if stage == "search" and (stored.search.has_budget or stored.search.horizon_epochs) and Key.COST in marks:
            return True
        return bool(marks & _FIXED_BY[stage]) and not (stage == "trials" and Key.FINAL in marks)

    def has_risen(key: str, before: Any, after: Any) -> bool:
        return Key.RISES in MARKS[key] and {*stages_begun} == {key.partition(".")[0]} and (after or 0) > (before or inf)

    return [
        change
        for change in changes(stored, requested)
        if any(is_fixed(MARKS[change.key], stage) for stage in stages_begun) and not has_risen(*change)
    ]
