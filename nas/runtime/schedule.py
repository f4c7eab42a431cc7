"""The weights' learning rate."""

import math
from collections.abc import Sequence

from nas.config import StageConfig


def learning_rate(settings: StageConfig, step: float, steps_per_epoch: int = 1, progress: float | None = None) -> float:
    """The rate of a step, counted from 0. Where the rate changes once an epoch, an epoch is one step."""
    progress = step / (settings.epochs * steps_per_epoch) if progress is None else progress
    if settings.schedule in ("cosine", "linear"):
        left = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
        rate = settings.min_lr + (settings.lr - settings.min_lr) * left
    else:
        milestones = settings.milestones if settings.schedule == "step" else ()
        rate = settings.lr / 10 ** sum(progress >= milestone for milestone in milestones)
    return rate * min((step + 1) / max(settings.ramp_epochs * steps_per_epoch, 1), 1)


def planned_progress(plan: Sequence[tuple[int, int]], step: int) -> float:
    """From 0 to 1. Each revision of the plan spreads what is left evenly over the steps that then remain."""
    left = 1.0
    for (first, total), (until, _) in zip(plan, [*plan[1:], (step, 0)], strict=True):
        if first < step:
            left *= 1 - (min(until, step) - first) / (total - first)
    return 1 - left
