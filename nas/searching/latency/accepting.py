"""A search's choice is timed whole, and gives way to a faster one if it is over the budget."""

import logging
from collections.abc import Sequence

import numpy as np

from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.ops import NONE
from nas.searching.latency.prediction import whole
from nas.searching.latency.table import NETWORK_SECONDS
from nas.searching.problem import Problem

log = logging.getLogger("nas")

_MOST_TRIES = 8
_MOST_MISPREDICTED = 1.3  # as a factor, either way


def accepted(problem: Problem, best_first: Sequence[AnyGenotype], scores: np.ndarray | None) -> AnyGenotype:
    """The first that is fast enough. After those, one is derived from `scores`, or else close to the first."""
    space, timings, budget = problem.space, problem.timings, problem.settings.max_latency_ms
    assert budget is not None
    if timings.content.closed:
        log.warning(f"The timings are those of {timings.content.machine}, so the network is not timed whole here.")
        return best_first[0]
    _warn_if_mispredicted(problem, best_first[0])
    scores = _favouring(problem, best_first[0]) if scores is None else scores
    genotype, most, timed = best_first[0], budget, dict[AnyGenotype, float]()
    for _ in range(_MOST_TRIES):
        (timed[genotype],) = timings.of([whole(space, genotype)], NETWORK_SECONDS)
        if timed[genotype] <= budget:
            return genotype
        log.info(f"Timed whole, this {space.noun} takes {timed[genotype]:.3f} ms, so a faster one is sought.")
        most = min(most, problem.predicted_ms(genotype) * min(budget / timed[genotype], 0.99))
        fitting = next((own for own in best_first if problem.predicted_ms(own) <= most), None)
        try:
            genotype = fitting or Problem(space.searching_with(max_latency_ms=max(most, 0.001))).derive(scores)
        except InputError:  # none is predicted to be that fast
            break
    fastest = min(timed, key=timed.__getitem__)
    log.warning(f"No {space.noun} that was timed meets the budget. The fastest stays, at {timed[fastest]:.3f} ms.")
    return fastest


def _warn_if_mispredicted(problem: Problem, genotype: AnyGenotype) -> None:
    (timed,) = problem.timings.of([whole(problem.space, genotype)], NETWORK_SECONDS)
    predicted = problem.predicted_ms(genotype)
    if max(timed, predicted) > _MOST_MISPREDICTED * min(timed, predicted):
        log.warning(
            f"This {problem.space.noun} takes {timed:.3f} ms, where {predicted:.3f} was predicted, so the timings may "
            "be unsteady. Take them again with `nas latency` on an idle machine. Those of one thread "
            "(OMP_NUM_THREADS=1) are the steadiest."
        )


def _favouring(problem: Problem, genotype: AnyGenotype) -> np.ndarray:
    """Scores by which as many of its picks stay as can, and none gives way to a cut."""
    scores = np.ones(problem.decisions.shape) - problem.decisions.where(NONE.__eq__) / 2
    for pick in problem.space.picks_of(genotype, problem.decisions):
        scores[pick] = 2
    return scores
