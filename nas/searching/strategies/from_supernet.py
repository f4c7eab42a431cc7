"""The strategies whose candidates come from a trained supernet."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from random import Random

import numpy as np

from nas.genotype import AnyGenotype
from nas.searching.oneshot.single_path import SinglePathStage
from nas.searching.oneshot.stage import SearchStage
from nas.searching.strategies.base import Strategy, register_strategy

_MISSES = 50  # proposals in a row that bring nothing new
_TEMPERATURE, _WARMING = 0.5, 1.2  # of the noise, in deviations of the log scores; and its growth at each miss
_GENERATIONS, _PARENT_SHARE = 6, 0.2
_LEAST_POPULATION = 4


class _Ranked(Strategy):
    """Has its candidates in order before the first trial."""

    def propose(self) -> AnyGenotype | None:
        return self._first_untried(self._ranking) or self.random()

    @cached_property
    def _ranking(self) -> list[AnyGenotype]:
        return self._ranked()

    def _ranked(self) -> list[AnyGenotype]:
        raise NotImplementedError

    def _distinct(self, genotypes: Iterable[AnyGenotype], seen: set[Hashable]) -> Iterator[AnyGenotype]:
        """Those of the pool, each network once. `seen` has their identities, and grows."""
        space = self._pool.space
        for genotype in genotypes:
            if genotype in self._pool and (identity := space.identity(genotype)) not in seen:
                seen.add(identity)
                yield genotype


@register_strategy("gradient")
class Gradient(_Ranked):
    """DARTS and its successors. The first candidate is the genotype of α; the others are drawn near it."""

    supernet_stage = SearchStage

    def _ranked(self) -> list[AnyGenotype]:
        count = max(self.settings.trials, self.settings.shortlist if self._estimator.proxies else 1)
        drawn = self._estimator.shortlist(self._near_alpha(), count)
        if not self._estimator.proxies or len(drawn) < 2:
            return drawn
        ranked = [drawn[place] for place in np.argsort(-self.proxy_ranks(drawn), kind="stable")]
        return [drawn[0], *ranked] if self.settings.trials > 1 else ranked

    def _near_alpha(self) -> Iterator[AnyGenotype]:
        search_space, scores, rng = self._pool.search_space, self._estimator.option_scores(), self._fixed_rng("noise")
        seen: set[Hashable] = set()
        yield from self._distinct([search_space.derive(scores)], seen)
        preferences, misses = _standardised(scores, self._pool.contests), 0
        while misses < _MISSES:
            noise = -np.log([rng.expovariate(1) for _ in range(scores.size)]).reshape(scores.shape)  # Gumbel's
            noisy = search_space.favoured(preferences + _TEMPERATURE * _WARMING**misses * noise)
            fresh = list(self._distinct([noisy], seen))
            misses = 0 if fresh else misses + 1
            yield from fresh


def _standardised(scores: np.ndarray, contests: list[list[int]]) -> np.ndarray:
    """Log scores of unit spread within the contests, so that the noise means the same however far α has moved."""
    is_alive = scores > 1e-30 if scores.min() >= 0 else np.ones(scores.shape, bool)  # a user's method may go below 0
    logs = np.ma.masked_array(np.log(np.where(is_alive, scores, 1)) if scores.min() >= 0 else scores.copy(), ~is_alive)
    for kind in logs:
        for rows in contests:
            kind[rows] -= kind[rows].mean()
    return (logs / (logs.std() or 1)).filled(-1e3)


@register_strategy("single_path")
class SinglePath(_Ranked):
    """Single-path one-shot (Guo et al., 2020): trains a supernet a path at a time, then evolves paths in it."""

    supernet_stage = SinglePathStage

    def _ranked(self) -> list[AnyGenotype]:
        estimator, rng, most = self._estimator, self._fixed_rng("evolution"), self.settings.shortlist
        size, draws = max(-(-most // _GENERATIONS), _LEAST_POPULATION), self._pool.draws(rng)
        scores, seen = dict[AnyGenotype, float](), set[Hashable]()
        scorer = estimator.path_scorer()
        while room := min(size, most - len(scores)):
            parents = sorted(scores, key=lambda genotype: -scores[genotype])[: max(round(_PARENT_SHARE * size), 2)]
            generation = list(islice(self._distinct(self._offspring(parents, room, rng), seen), room))
            generation += islice(self._distinct(draws, seen), room - len(generation))
            if not generation:
                break
            scores |= dict(zip(generation, scorer(generation), strict=True))
        listed, merit = list(scores), np.array(list(scores.values()))
        merit = estimator.proxy_ranks(listed, merit) if estimator.proxies else merit
        return [listed[place] for place in np.argsort(-merit, kind="stable")]

    def _offspring(self, parents: list[AnyGenotype], room: int, rng: Random) -> Iterator[AnyGenotype]:
        """Mutants and crosses in turn."""
        for _ in range(_MISSES * room if parents else 0):
            yield from islice(self._pool.neighbours(rng.choice(parents), rng), 1)
            yield self._pool.crossed(rng.choice(parents), rng.choice(parents), rng)
