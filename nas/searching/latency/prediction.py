"""A network's latency, from those of its ops."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nas.common.seeds import uniform_draws
from nas.genotype import AnyGenotype
from nas.searching.latency.table import NETWORK_SECONDS, OP_SECONDS, Timings
from nas.spaces.base import Part, Space
from nas.spaces.decisions import Decisions, Pick
from nas.spaces.derivation import AnyLimit, JointLimit, Limit, best_picks

_BASE = "base"
_RANDOM_NETWORKS = 2
_SCALES = 0.25, 4.0  # beyond these, the fit has followed noise


def whole(space: Space, genotype: AnyGenotype | None, is_estimate: bool = False) -> Part:
    name = f"network {genotype.text if genotype else space.family}"
    name += f" at {space.model.resolution}" * bool(space.model.resolution)  # which its layers do not show
    return Part(name, space.task.input_shape, partial(space.network, genotype), is_estimate)


def latency_limit(timings: Timings, decisions: Decisions) -> AnyLimit:
    """In microseconds."""
    setting = "search.max_latency_ms", "µs of latency", int(1000 * (timings.space.search.max_latency_ms or 0))
    if timings.space.costs_add_up:
        return Limit(*setting, *_from_parts(timings, decisions))
    space, weights = timings.space, _weights_of_terms(timings)

    def predicted(picks: Sequence[Pick]) -> int:
        terms = space.latency_terms(space.genotype_of([*picks], decisions)) | {_BASE: 1}
        return round(sum(weights[name] * amount for name, amount in terms.items()))

    return JointLimit(*setting, predicted)


def _weights_of_terms(timings: Timings) -> dict[str, float]:
    """Fitted to whole networks, for the least relative error. No work may save time."""
    from scipy.optimize import nnls

    space, samples = timings.space, timings.space.latency_samples()
    timed = 1000 * np.array(timings.of([whole(space, sample, is_estimate=True) for sample in samples], OP_SECONDS))
    terms = [space.latency_terms(sample) | {_BASE: 1} for sample in samples]
    names = sorted({name for own in terms for name in own})
    shares = np.array([[own.get(name, 0) for name in names] for own in terms]) / timed[:, None]
    scales = shares.max(axis=0)
    return dict(zip(names, nnls(shares / scales, np.ones(len(samples)))[0] / scales, strict=True))


def _from_parts(timings: Timings, decisions: Decisions) -> tuple[int, np.ndarray]:
    """A base, and for each pick a multiple of its ops' own timings.

    A runtime fuses ops and keeps their layout, so they cost less together than apart. The line goes through the
    fastest whole network, so nothing is predicted to beat that. Its slope is fitted to the slowest and some at random.
    """
    space, parts_of = timings.space, timings.space.parts(decisions)
    picks = [Pick(*place) for place in np.argwhere(np.broadcast_to(decisions.keepable, decisions.shape)).tolist()]
    placed = [(pick, part) for pick in picks for part in parts_of(pick)]
    alone = np.zeros(decisions.shape)
    for (pick, _), time in zip(placed, timings.of([part for _, part in placed], OP_SECONDS), strict=True):
        alone[pick] += 1000 * time

    draws = uniform_draws(0, np.arange(_RANDOM_NETWORKS * alone.size), 1).reshape(-1, *alone.shape)
    networks = [best_picks(scores, decisions) for scores in (-alone, alone, *draws)]
    sums = np.array([sum(alone[pick] for pick in picks) for picks in networks])
    wholes = [whole(space, space.genotype_of(picks, decisions), is_estimate=True) for picks in networks]
    timed = 1000 * np.array(timings.of(wholes, NETWORK_SECONDS))
    more = sums - sums[0]
    scale = np.clip(more @ (timed - timed[0]) / (more @ more), *_SCALES) if more.any() else 1.0
    return round(timed[0] - scale * sums[0]), np.rint(scale * alone).astype(np.int64)
