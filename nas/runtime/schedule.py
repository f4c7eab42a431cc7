"""The weights' learning rate."""

import math

from nas.config import StageConfig


def learning_rate(settings: StageConfig, epoch: int) -> float:
    """The rate of an epoch, counted from 0."""
    progress = epoch / settings.epochs
    if settings.schedule in ("cosine", "linear"):
        left = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
        rate = settings.min_lr + (settings.lr - settings.min_lr) * left
    else:
        milestones = settings.milestones if settings.schedule == "step" else ()
        rate = settings.lr / 10 ** sum(progress >= milestone for milestone in milestones)
    return rate * min((epoch + 1) / max(settings.ramp_epochs, 1), 1)
