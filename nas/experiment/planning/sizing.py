"""The network that is best when the time is up: the largest that still gets enough epochs."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from nas.config import Config
from nas.errors import InputError
from nas.experiment.planning.rehearsing import typical_genotype
from nas.genotype import AnyGenotype
from nas.runtime.ranks import Ranks
from nas.searching.latency.prediction import whole
from nas.searching.latency.table import OP_SECONDS, Timings
from nas.spaces.families import space_of

log = logging.getLogger("nas")

_GROWTH = 0.8  # a step's time grows with at most about this power of the MACs
_FORWARD = 0.5  # of a training step's time, since scoring is in float32
_NEARLY_FREE = 1.3  # where loading or launching sets the pace, a network this much slower than the least is taken


class _Rung(NamedTuple):
    size: dict[str, Any]
    config: Config
    genotype: AnyGenotype | None  # stands for those of this size
    macs: int


def fit_network(
    config: Config,
    images: int,
    seconds: float,
    time_step: Callable[[Config, AnyGenotype | None], float],
    ranks: Ranks,
    scored: int = 0,
) -> dict[str, Any]:
    """For a training of so many seconds. Only a few sizes are timed, and none that is far too large.

    Those seconds must also pay for a forward pass of `scored` images.
    """
    rungs = ranks.from_leader(lambda: _rungs(config))
    if len(rungs) < 2:
        return rungs[0].size if rungs else {}
    log.info("Timing networks of several sizes.")
    macs = [rung.macs for rung in rungs]
    timed = cache(lambda rung: time_step(rungs[rung].config, rungs[rung].genotype))
    fixed_epochs = 0 if "train.epochs" in config.open_keys else config.train.length

    def fits(rung: int, step: float) -> bool:
        epochs = max(space_of(config).enough_epochs(images, macs[rung]), fixed_epochs)
        steps = epochs * config.train.steps_per_epoch(images) + _FORWARD * scored / config.train.batch_size
        is_in_time = step * steps <= seconds
        return is_in_time or step <= _NEARLY_FREE * timed(0)

    best, end = 0, len(rungs)  # the first is known to fit, and the second not to
    while best + 1 < end:
        sure = [rung for rung in range(best, end) if fits(rung, timed(best) * (macs[rung] / macs[best]) ** _GROWTH)]
        rung = max([*sure, best + 1])
        best, end = (rung, end) if fits(rung, timed(rung)) else (best, rung)
    fast = (rung.size for rung in rungs[best:0:-1] if not _is_too_slow(config.updated(rung.size), rung.genotype))
    return ranks.from_leader(lambda: next(fast, rungs[0].size))


def _rungs(config: Config) -> list[_Rung]:
    """Without those that a budget forbids, or cuts down to a smaller one."""
    rungs: list[_Rung] = []
    for size in space_of(config).open_sizes(config.open_keys):
        if space_of(sized := config.updated(size)).costs_add_up:  # each op would be timed at each size
            sized = sized.updated({"search.max_latency_ms": None})
        with suppress(InputError):
            genotype = None
            if space_of(sized).has_decisions:
                is_reusable = rungs and not any(space_of(sized).guesses())  # a genotype without sizes suits them all
                genotype = rungs[-1].genotype if is_reusable else typical_genotype(sized)
            macs = space_of(sized).cost(genotype).macs
            if not rungs or macs > rungs[-1].macs:
                rungs.append(_Rung(size, sized, genotype, macs))
    return rungs


def _is_too_slow(config: Config, typical: AnyGenotype | None) -> bool:
    """The search could meet the latency budget at this size only by leaving ops out."""
    space, budget = space_of(config), config.search.max_latency_ms
    network = whole(space, typical, is_estimate=True)
    if not (budget and space.costs_add_up) or not (timings := Timings(space)).can_give(network):
        return False
    return timings.of([network], OP_SECONDS)[0] > budget
