"""The size at which images are read. On a CPU, pixels that a network will only average cost more than its steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from nas.choosing import Chooser
from nas.config import Config
from nas.experiment.planning.sizing import fit_network
from nas.genotype import AnyGenotype
from nas.jobs import Job
from nas.runtime.compute import Compute
from nas.runtime.session import Session
from nas.runtime.step_timing import seconds_of
from nas.spaces.families import space_of

_ALWAYS_KEPT = 96  # pixels of the longer side
_TIMED_STEPS = 3


def may_shrink_images(config: Config) -> bool:
    is_open = {"data.image_size", "data.padding"} <= {*config.open_keys} and not config.train.cutout
    is_for_others = config.train.teacher or config.search.latency_table
    is_large = max(config.data.image_size or [0]) > _ALWAYS_KEPT
    return is_open and is_large and not is_for_others and bool(space_of(config).finest_side())


def fit_images(session: Session, chooser: Chooser, seconds: float) -> dict[str, Any]:
    """For the network that so many seconds allow. None has been read yet, so it is timed on random ones."""
    config, ranks = session.config, session.ranks
    if session.device.type != "cpu" or not may_shrink_images(config):
        return {}
    compute = cache(lambda: chooser.compute(Job("train", config, next(session.space.guesses()), ranks.size)))
    unbudgeted = config.updated({"search.max_latency_ms": None})  # its timings are of one size of image
    size = fit_network(unbudgeted, len(session.data.splits["train"]), seconds, partial(_step, compute), ranks)
    return _shrunk(unbudgeted.updated(size))


def reading_as(session: Session, config: Config) -> Session:
    """With `config`, whose images may have another size or padding."""
    changes = {"image_size": config.data.image_size, "padding": config.data.padding}
    return replace(
        session.with_config(config), data=replace(session.data, config=session.data.config.model_copy(update=changes))
    )


def _shrunk(config: Config) -> dict[str, Any]:
    sides, padding, finest = config.data.image_size, config.data.padding, space_of(config).finest_side()
    assert sides is not None and padding is not None and finest is not None
    if (scale := finest / max(sides)) >= 1:
        return {}
    return {
        "data.image_size": tuple(max(round(scale * side), 1) for side in sides),
        "data.padding": round(scale * padding),
    }


def _step(compute: Callable[[], Compute], config: Config, genotype: AnyGenotype | None) -> float:
    ranks = compute().ranks
    (step,) = Job("train", config.updated(_shrunk(config)), genotype, ranks.size).workload(compute()).halves
    seconds = min(seconds_of(step, compute().device) for _ in range(_TIMED_STEPS))
    return ranks.from_leader(lambda: seconds)
