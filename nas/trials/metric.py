"""The score by which every trial, study and baseline is judged. It needs no torch, so that reports can ask."""

from nas.config import TrainConfig


def metric_for(settings: TrainConfig) -> str:
    return "balanced_top1" if settings.balance_classes else "top1"
