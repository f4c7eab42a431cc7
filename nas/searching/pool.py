"""The networks that a search may propose: connected, within every limit, and in its table if it has one."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from random import Random
from typing import TypeVar

import numpy as np

from nas.costs.counting import Cost
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.searching.search_space import SearchSpace
from nas.spaces.decisions import CostTable, Pick

T = TypeVar("T")

_MISSES = 300  # even draws in a row that bring nothing new, before the pool is walked instead
_LONGEST_WALK = 20_000
_SAMPLED, _FAVOURED = 15, 0.85  # and the quantile of their MACs that stands for the choice of proxies


class Pool:
    def __init__(self, search_space: SearchSpace, listed: Sequence[AnyGenotype] | None = None) -> None:
        """With `listed`, no other genotype is in it."""
        self.search_space, self.space, self.decisions = search_space, search_space.space, search_space.decisions
        self.listed, self.is_listed = listed, None if listed is None else {genotype.text for genotype in listed}
        self.columns = [np.flatnonzero(row).tolist() for row in self.decisions.keepable]
        self.contests = [rows.tolist() for rows in self.decisions.contests]
        self.rivals = {row: rows for rows in self.contests for row in rows}
        self._counted: dict[AnyGenotype, Cost] = {}

    def __contains__(self, genotype: AnyGenotype) -> bool:
        if self.is_listed is not None and genotype.text not in self.is_listed:
            return False
        picks = self.picks(genotype)
        return picks is not None and self._fits(picks) and self.space.is_connected(genotype)

    def picks(self, genotype: AnyGenotype) -> list[Pick] | None:
        """None if the decisions cannot give it."""
        if genotype.family != self.space.family:
            return None
        try:
            picks = self.space.picks_of(genotype, self.decisions)
        except (ValueError, LookupError):
            return None
        count = len(self.decisions.kinds) * len(self.contests) * self.decisions.winners
        if not len(picks) == len({pick[:2] for pick in picks}) == count:
            return None
        is_kept = all(pick.column in self.columns[pick.row] for pick in picks)
        return picks if is_kept and self.space.identity(self._built(picks)) == self.space.identity(genotype) else None

    def cost(self, genotype: AnyGenotype) -> Cost:
        if genotype not in self._counted:
            picks = self.picks(genotype)
            self._counted[genotype] = self._costs.total(picks) if self._costs and picks else self.space.cost(genotype)
        return self._counted[genotype]

    @cached_property
    def first_guess(self) -> AnyGenotype | None:
        """The best of the family's that is within the limits."""
        return next((guess for guess in self.space.guesses() if guess in self), None)

    def typical(self, has_proxies: bool) -> AnyGenotype:
        """It stands for the one that a search will find. Proxies favour large networks."""
        if self.first_guess and not self.space.search.has_supernet:
            return self.first_guess
        drawn = list(islice(self.draws(Random(0)), _SAMPLED)) or [self.search_space.random_genotype(0)]
        drawn.sort(key=lambda genotype: self.cost(genotype).macs)
        return drawn[int(len(drawn) * (_FAVOURED if has_proxies else 0.5))]

    def draws(self, rng: Random) -> Iterator[AnyGenotype]:
        """Distinct networks in a random order, until no other is found."""
        seen: set[Hashable] = set()

        def is_new(genotype: AnyGenotype) -> bool:
            if genotype not in self or (identity := self.space.identity(genotype)) in seen:
                return False
            seen.add(identity)
            return True

        if self.listed is not None:
            yield from filter(is_new, _shuffled(self.listed, rng))
            return
        misses = 0
        while misses < _MISSES:
            misses += 1
            if self._fits(picks := self._drawn(rng)) and is_new(genotype := self._built(picks)):
                misses = 0
                yield genotype
        yield from filter(is_new, self._walk(rng))  # the limits are tight, or the space is nearly used up

    def neighbours(self, genotype: AnyGenotype, rng: Random) -> Iterator[AnyGenotype]:
        """Those that differ in one option, or in one edge's source, in a random order."""
        picks = self.picks(genotype)
        assert picks is not None
        return (near for near in map(self._built, self._changes(picks, rng)) if near in self)

    def crossed(self, first: AnyGenotype, second: AnyGenotype, rng: Random) -> AnyGenotype:
        """Each contest is taken from one of the two. The result may break a limit."""
        parents, size = [self.picks(first) or [], self.picks(second) or []], self.decisions.winners
        starts = range(0, len(parents[0]), size)
        return self._built([pick for start in starts for pick in rng.choice(parents)[start : start + size]])

    @cached_property
    def _costs(self) -> CostTable | None:
        with suppress(InputError):  # the costs of a user's choices need not add up
            return self.search_space.costs if self.space.costs_add_up else None
        return None

    def _built(self, picks: Sequence[Pick]) -> AnyGenotype:
        return self.space.genotype_of(list(picks), self.decisions)

    def _fits(self, picks: Sequence[Pick]) -> bool:
        return all(limit.used(picks) <= limit.most for limit in self.search_space.limits)

    def _drawn(self, rng: Random) -> list[Pick]:
        return [
            Pick(kind, row, rng.choice(self.columns[row]))
            for kind in range(len(self.decisions.kinds))
            for rows in self.contests
            for row in rng.sample(rows, self.decisions.winners)
        ]

    def _changes(self, picks: Sequence[Pick], rng: Random) -> Iterator[tuple[Pick, ...]]:
        taken, changes = {pick[:2] for pick in picks}, []
        for place, (kind, row, column) in enumerate(picks):
            changes += [(place, Pick(kind, row, other)) for other in self.columns[row] if other != column]
            changes += [(place, Pick(kind, other, column)) for other in self.rivals[row] if (kind, other) not in taken]
        return ((*picks[:place], pick, *picks[place + 1 :]) for place, pick in _shuffled(changes, rng))

    def _walk(self, rng: Random) -> Iterator[AnyGenotype]:
        """Depth first from a network within the limits, so that it soon leaves its start behind."""
        start = self.search_space.random_genotype(rng.getrandbits(60))
        waiting = [tuple(self.space.picks_of(start, self.decisions))]
        met = set(waiting)
        for _ in range(_LONGEST_WALK):
            if not waiting:
                return
            yield self._built(picks := waiting.pop())
            fresh = [near for near in self._changes(picks, rng) if near not in met and self._fits(near)]
            met.update(fresh)
            waiting.extend(fresh)


def _shuffled(items: Sequence[T], rng: Random) -> Iterator[T]:
    """Fisher and Yates's shuffle, done only as far as it is read."""
    moved: dict[int, int] = {}
    for first in range(len(items)):
        chosen = rng.randrange(first, len(items))
        yield items[moved.get(chosen, chosen)]
        moved[chosen] = moved.get(first, first)
