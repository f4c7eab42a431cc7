"""A shortlist by zero-cost proxies, from which the trials so far steer the next."""

from functools import cache, cached_property
from itertools import islice

import numpy as np

from nas.genotype import AnyGenotype
from nas.searching.estimator import Estimator
from nas.searching.pool import Pool
from nas.searching.strategies.base import Strategy, register_strategy

_UNSTEERED = 8  # first trials, which follow the proxies alone
_PARENTS = 3  # the best trials, whose neighbours join the shortlist
_NEIGHBOURS = 1 / 15  # of each, as a share of `search.shortlist`
_ELIGIBLE = 0.25  # the proxies' best share. Short trainings favour small networks, and would lead out of it
_STEERING, _OPTIMISM = 0.2, 2.0  # the weight of the expected score against the proxies' rank, and of its doubt
_NOISE = 0.2  # a score's variance that the architecture does not explain
_COUNT_WEIGHT = 0.7  # of how often an op is used, against where


@register_strategy("guided")
class Guided(Strategy):
    """Shortlists by zero-cost proxies, and steers by a Gaussian process over the trials' scores."""

    default_proxies = ("nwot", "synflow", "jacov")

    def __init__(self, pool: Pool, estimator: Estimator, seed: int) -> None:
        super().__init__(pool, estimator, seed)
        self._near, self._encoded = cache(self._neighbours), cache(self._encoding)

    def propose(self) -> AnyGenotype | None:
        from scipy.stats import rankdata

        is_steered = len(self.trials) >= max(min(_UNSTEERED, 0.4 * self.settings.trials), 2)
        parents = sorted(self.trials, key=lambda trial: -trial.score)[: _PARENTS * is_steered]
        nearby = [near for parent in parents for near in self._near(parent.genotype)]
        listed = list(dict.fromkeys([*self._drawn, *nearby]))
        promise = self.proxy_ranks(listed)
        promise -= 10 * (promise < 1 - _ELIGIBLE)
        if is_steered:
            tried = np.stack([self._encoded(trial.genotype) for trial in self.trials])
            new = np.stack(list(map(self._encoded, listed)))
            width = 2 * len(self._pool.picks(listed[0]) or ())
            mean, deviation = expected_scores(tried, rankdata([trial.score for trial in self.trials]), new, width)
            promise += _STEERING * (mean + _OPTIMISM * deviation)
        return self._first_untried(listed[place] for place in np.argsort(-promise, kind="stable")) or self.random()

    @cached_property
    def _drawn(self) -> list[AnyGenotype]:
        return self._estimator.shortlist(self._pool.draws(self._fixed_rng("shortlist")), self.settings.shortlist)

    def _neighbours(self, parent: AnyGenotype) -> list[AnyGenotype]:
        nearby = self._pool.neighbours(parent, self._fixed_rng("near", parent.text))
        return list(islice(nearby, max(round(_NEIGHBOURS * self.settings.shortlist), 2)))

    def _encoding(self, genotype: AnyGenotype) -> np.ndarray:
        """Which options it keeps, and how often each op in each kind of cell."""
        pool = self._pool
        decisions, ops = pool.decisions, pool.decisions.ops
        kept, counts = np.zeros(decisions.shape), np.zeros((len(decisions.kinds), len(ops)))
        for pick in pool.picks(genotype) or ():
            kept[pick] = 1
            counts[pick.kind, ops.index(decisions.option(pick))] += _COUNT_WEIGHT
        return np.concatenate([kept.flatten(), counts.flatten()])


def expected_scores(
    tried: np.ndarray, scores: np.ndarray, new: np.ndarray, width: float
) -> tuple[np.ndarray, np.ndarray]:
    """A Gaussian process's mean and deviation at `new`, in deviations of `scores` from their mean."""
    from scipy.spatial.distance import cdist

    among, across = (np.exp(-cdist(points, tried, "sqeuclidean") / width) for points in (tried, new))
    weights = across @ np.linalg.inv(among + _NOISE * np.eye(len(tried)))
    mean = weights @ ((scores - scores.mean()) / (scores.std() or 1))
    return mean, np.sqrt(np.maximum(1 - (weights * across).sum(axis=1), 0))
