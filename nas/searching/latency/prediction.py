"""A network's latency, from those of its ops."""

from functools import partial

import numpy as np

from nas.common.seeds import uniform_draws
from nas.genotype import AnyGenotype
from nas.searching.latency.table import NETWORK_SECONDS, OP_SECONDS, Timings
from nas.spaces.base import Part, Space
from nas.spaces.decisions import Decisions, Pick
from nas.spaces.derivation import Limit, best_picks

_RANDOM_NETWORKS = 2
_SCALES = 0.25, 4.0  # beyond these, the fit has followed noise


def whole(space: Space, genotype: AnyGenotype | None) -> Part:
    name = f"network {genotype.text if genotype else space.family}"
    return Part(name, space.task.input_shape, partial(space.network, genotype))


def latency_limit(timings: Timings, decisions: Decisions) -> Limit:
    """In microseconds: a base, and a multiple of the sum of the ops' own timings.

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
    wholes = [whole(space, space.genotype_of(picks, decisions)) for picks in networks]
    timed = 1000 * np.array(timings.of(wholes, NETWORK_SECONDS))
    more = sums - sums[0]
    scale = np.clip(more @ (timed - timed[0]) / (more @ more), *_SCALES) if more.any() else 1.0
    base, amounts = round(timed[0] - scale * sums[0]), np.rint(scale * alone).astype(np.int64)
    return Limit(
        "search.max_latency_ms", "µs of latency", int(1000 * (space.search.max_latency_ms or 0)), base, amounts
    )
