"""A search's choice is timed whole, and gives way to a faster one if it is over the budget."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.ops import NONE
from nas.searching.latency.prediction import whole
from nas.searching.latency.table import NETWORK_SECONDS
from nas.searching.search_space import SearchSpace
from nas.spaces.derivation import Limit, extreme_picks

log = logging.getLogger("nas")

_MOST_TRIES = 8
_MOST_MISPREDICTED = 1.3  # as a factor, either way


def accepted(
    search_space: SearchSpace, best_first: Sequence[AnyGenotype], scores: np.ndarray | None, run: Path
) -> AnyGenotype:
    """The first that is fast enough. After those, one is derived from `scores`, or else close to the first."""
    space, timings, budget = search_space.space, search_space.timings, search_space.settings.max_latency_ms
    assert budget is not None
    scores = _favouring(search_space, best_first[0]) if scores is None else scores
    timed: dict[AnyGenotype, float] = {}
    for genotype in _tries(search_space, best_first, scores, timed):
        if not timings.can_give(network := whole(space, genotype)):
            log.warning(f"The timings are those of {timings.content.machine}, so the network is not timed whole here.")
            return genotype
        if not timed:
            _warn_if_mispredicted(search_space, genotype)
        (timed[genotype],) = timings.of([network], NETWORK_SECONDS)
        if timed[genotype] <= budget:
            return genotype
        log.info(f"Timed whole, this {space.noun} takes {timed[genotype]:.3f} ms, so a faster one is sought.")
    least = min(timed[best_first[0]], timed[genotype])  # the first and the last are tried under any budget
    raise InputError(
        f"No {space.noun} that was timed whole meets search.max_latency_ms={budget:g}. The least that this search can "
        f"meet is {math.ceil(1000 * least) / 1000:g}. The search is kept: raise the budget, and go on with --out {run}."
    )


def _tries(
    search_space: SearchSpace, best_first: Sequence[AnyGenotype], scores: np.ndarray, timed: Mapping[AnyGenotype, float]
) -> Iterator[AnyGenotype]:
    """Each is chosen by the time of the one before. The last is the fastest that there is, by the prediction."""
    budget = search_space.settings.max_latency_ms
    assert budget is not None
    genotype, most = best_first[0], budget
    for _ in range(_MOST_TRIES):
        yield genotype
        most = min(most, search_space.predicted_ms(genotype) * min(budget / timed[genotype], 0.99))
        fitting = next((other for other in best_first if search_space.predicted_ms(other) <= most), None)
        try:
            genotype = fitting or SearchSpace(
                search_space.space.searching_with(max_latency_ms=max(most, 0.001))
            ).derive(scores)
        except InputError:  # none is predicted to be that fast
            break
    if isinstance(latency := search_space.latency, Limit):
        yield search_space.derive(latency.amounts.max() + 1.0 - latency.amounts)
    else:
        fastest = search_space.space.genotype_of(extreme_picks(latency, search_space.decisions), search_space.decisions)
        yield search_space.derive(_favouring(search_space, fastest))


def _warn_if_mispredicted(search_space: SearchSpace, genotype: AnyGenotype) -> None:
    (timed,) = search_space.timings.of([whole(search_space.space, genotype)], NETWORK_SECONDS)
    predicted = search_space.predicted_ms(genotype)
    if max(timed, predicted) > _MOST_MISPREDICTED * min(timed, predicted):
        log.warning(
            f"This {search_space.space.noun} takes {timed:.3f} ms, where {predicted:.3f} was predicted, so the timings "
            "may be unsteady. Take them again with `nas latency` on an idle machine. Those of one thread "
            "(OMP_NUM_THREADS=1) are the steadiest."
        )


def _favouring(search_space: SearchSpace, genotype: AnyGenotype) -> np.ndarray:
    """Scores by which as many of its picks stay as can, and none gives way to a cut."""
    scores = np.ones(search_space.decisions.shape) - search_space.decisions.where(NONE.__eq__) / 2
    for pick in search_space.space.picks_of(genotype, search_space.decisions):
        scores[pick] = 2
    return scores
