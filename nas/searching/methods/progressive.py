"""The settings and schedules of a search in phases. `oneshot/phases.py` leads from one to the next."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated

from pydantic import Field

from nas.common import limits
from nas.config import SearchConfig
from nas.config.fields import Count, Fraction, Section, Whole
from nas.searching.methods.against_collapse import HessianWatch
from nas.searching.methods.base import Method, StepMethod, register_method
from nas.spaces.base import Space

_DROPOUT_DECAY = 0.2  # for each epoch after the warm-up


class Phase(Section):
    ops: Count | None = None  # that each edge keeps. By default, half of those before, rounded up.
    added_cells: Whole = 0  # to `search.cells`
    channel_divisor: Count | None = None  # by default, `search.channel_divisor`
    skip_dropout: Fraction = 0.0

    def resized(self, space: Space) -> Space:
        search = space.search
        divisor = self.channel_divisor or search.channel_divisor
        return space.searching_with(cells=search.cells + self.added_cells, channel_divisor=divisor)


@register_method("progressive")
class Progressive(StepMethod):
    """P-DARTS (Chen et al., 2019) and DrNAS: phases that prune each edge's ops, and deepen or widen the supernet."""

    phases: Annotated[tuple[Phase, ...], Field(min_length=2)] = (Phase(), Phase())
    restart: bool = False  # whether each has new weights, a new α and its own schedule of the rate

    def check(self, settings: SearchConfig) -> None:
        needed = len(self.phases) * (settings.warmup_epochs + 1)
        if settings.epochs < needed:
            raise ValueError(
                f"its {len(self.phases)} phases share search.epochs, and each has its own warm-up, so they need "
                f"{needed}. Raise search.epochs, or lower search.warmup_epochs."
            )
        if self.phases[0].ops:
            raise ValueError("the first phase has all of search.space. Remove its `ops`.")
        counts = [phase.ops for phase in self.phases if phase.ops]
        if counts != sorted(counts, reverse=True):
            raise ValueError(f"a pruned op never returns, but the phases' `ops` are {counts}. Make them fall.")
        if not self.restart and len({phase.added_cells for phase in self.phases}) > 1:
            raise ValueError("weights cannot pass to a supernet of another depth. With `added_cells`, set `restart`.")
        for phase in self.phases:
            if settings.channels % (phase.channel_divisor or 1):
                raise ValueError(
                    f"a phase's channel_divisor ({phase.channel_divisor}) must divide search.channels "
                    f"({settings.channels}). Change one of them."
                )
            if settings.cells + phase.added_cells > limits.CELLS:
                raise ValueError(f"a supernet may have {limits.CELLS} cells at most. Lower `added_cells`.")

    def check_among(self, methods: Mapping[str, Method], space: Space) -> None:
        if any(isinstance(method, HessianWatch) and method.stop for method in methods.values()):
            raise ValueError("hessian would compare readings of different supernets. Remove its `stop`.")
        possible = {
            "added_cells": "cells" in space.search_keys,
            "channel_divisor": "channel_divisor" in space.search_keys,
            "skip_dropout": space.uses_registered_ops,
        }
        for option, is_possible in possible.items():
            if not is_possible and any(getattr(phase, option) for phase in self.phases):
                raise ValueError(f"`{option}` is for supernets of cells, which '{space.family}' has not. Remove it.")

    def spans(self, settings: SearchConfig) -> list[range]:
        """Each phase's epochs."""
        count = len(self.phases)
        return [range(*ends) for ends in pairwise(phase * settings.epochs // count for phase in range(count + 1))]

    def skip_dropout(self, phase: int, epoch: int, settings: SearchConfig) -> float:
        span, first = self.spans(settings)[phase], self.phases[phase].skip_dropout
        searched = epoch - span.start - settings.warmup_epochs
        return first * ((span[-1] - epoch) / len(span) if searched < 0 else math.exp(-_DROPOUT_DECAY * searched))
