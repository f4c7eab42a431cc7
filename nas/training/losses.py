"""The loss that every stage minimises."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from nas.config import StageConfig, TrainConfig


class Outputs(NamedTuple):
    """Of one pass."""

    logits: Tensor
    labels: Tensor  # the classes, or for mixed images, each one's share
    auxiliary_logits: Tensor | None = None


Loss = Callable[[Outputs], Tensor]


def build_loss(settings: StageConfig) -> Loss:
    if isinstance(settings, TrainConfig):
        return partial(cross_entropy, smoothing=settings.label_smoothing, auxiliary_weight=settings.auxiliary_weight)
    return cross_entropy


def cross_entropy(outputs: Outputs, smoothing: float = 0.0, auxiliary_weight: float = 0.0) -> Tensor:
    loss = F.cross_entropy(outputs.logits, outputs.labels, label_smoothing=smoothing)
    if outputs.auxiliary_logits is None:
        return loss
    return loss + auxiliary_weight * cross_entropy(Outputs(outputs.auxiliary_logits, outputs.labels), smoothing)
