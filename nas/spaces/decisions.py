"""What a search decides, as a table. α, scores and costs all have its shape: (kinds, rows, columns)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nas.costs.counting import Cost
from nas.errors import InputError

Options = tuple[str, ...]


class Pick(NamedTuple):
    """One option that a genotype keeps."""

    kind: int
    row: int
    column: int


@dataclass(frozen=True)
class Decisions:
    """A row is an edge, a block or a `Choice`, and keeps at most one of its options. All kinds have the same rows."""

    kinds: tuple[str, ...]  # of cell, each with its own α
    options: tuple[Options, ...]  # of each row; the table is as wide as the longest
    contest_sizes: tuple[int, ...] = ()  # runs of rows that compete; without any, every row is kept
    winners: int = 1  # the rows that each contest keeps
    barred: frozenset[str] = frozenset()  # options that a supernet has, but no genotype
    edge_groups: tuple[int, ...] = ()  # runs of rows that share a softmax of β; without any, there is no β

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.kinds), len(self.options), max(map(len, self.options), default=0)

    @property
    def ops(self) -> Options:
        """Every option once. Where all rows have the same, these are the columns."""
        return tuple(dict.fromkeys(option for options in self.options for option in options))

    @property
    def contests(self) -> list[np.ndarray]:
        rows = np.arange(len(self.options))
        return np.split(rows, np.cumsum(self.contest_sizes or [1] * len(rows))[:-1])

    def where(self, condition: Callable[[str], bool]) -> np.ndarray:
        """(rows, columns). False past the end of a short row."""
        table = np.zeros(self.shape[1:], bool)
        for row, options in enumerate(self.options):
            table[row, : len(options)] = list(map(condition, options))
        return table

    @property
    def keepable(self) -> np.ndarray:
        return self.where(lambda option: option not in self.barred)

    def option(self, pick: Pick) -> str:
        return self.options[pick.row][pick.column]

    def narrowed(self, keep: Callable[[Options], Options]) -> "Decisions":
        narrowed = replace(self, options=tuple(tuple(keep(options)) for options in self.options))
        if not narrowed.keepable.any(axis=1).all():
            raise InputError("search.methods leave nothing to choose from. Add options to search.space.")
        return narrowed


@dataclass(frozen=True)
class CostTable:
    """A network costs `base`, plus the entries of its picks."""

    base: Cost
    parameters: np.ndarray
    macs: np.ndarray

    @classmethod
    def of(cls, base: Cost, decisions: Decisions, cost_of: Callable[[Pick], Cost]) -> "CostTable":
        parameters, macs = np.zeros(decisions.shape, np.int64), np.zeros(decisions.shape, np.int64)
        for kind in range(len(decisions.kinds)):
            for row, column in np.argwhere(decisions.keepable).tolist():
                cost = cost_of(pick := Pick(kind, row, column))
                parameters[pick], macs[pick] = cost.parameters, cost.macs
        return cls(base, parameters, macs)

    def total(self, picks: list[Pick]) -> Cost:
        return sum((Cost(int(self.parameters[pick]), int(self.macs[pick])) for pick in picks), self.base)
