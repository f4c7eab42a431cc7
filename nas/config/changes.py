"""Which settings may change when a run is continued."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nas.config.schema import Config

# These say how or where a run goes, not what it computes.
_FREE = (
    "device",
    "plugins",
    "runtime.",
    "data.root",
    "data.memory_mb",
    "data.cache",
    "study.parallel",
    "study.seeds",
    "study.baseline",
    "search.latency_table",  # a run goes on by its own copy
    "search.engine",
    "search.accumulation",
    "search.recompute",
    "train.engine",
    "train.accumulation",
    "train.compile",
    "train.sync_bn",
    "train.baseline",
    "train.shown_mistakes",
    "train.test_every",
)


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} was {self.before} and is now {self.after}"


def refused_changes(stored: Config, requested: Config, stages_begun: Collection[str]) -> list[Change]:
    """Each key that differs although a stage that has begun depends on it."""
    fixed: tuple[str, ...] = ("seed", "data.") if stages_begun else ()
    if "search" in stages_begun:
        fixed += ("search.", "model.family", "model.circular_layout", "model.stages", "model.stem_channels")
        fixed += ("model.head_channels",)
        if stored.search.max_macs or stored.search.max_parameters or stored.search.max_latency_ms:
            fixed += ("model.channels", "model.cells", "model.stem")
    if "train" in stages_begun or "trials" in stages_begun:
        fixed += ("model.", "train.")
    if "study" in stages_begun:
        fixed += ("search.", "model.", "train.", "study.")
    raisable = ["study.searches"] + (["search.max_latency_ms"] if set(stages_begun) == {"search"} else [])
    before = stored.flat()
    changes = [
        Change(key, before[key], value)
        for key, value in requested.flat().items()
        # The genotype is compared by its cells, wherever it is read from.
        if key.startswith(fixed) and not key.startswith((*_FREE, "model.genotype")) and value != before[key]
    ]
    return [own for own in changes if not (own.key in raisable and own.before and (own.after or 0) > own.before)]
