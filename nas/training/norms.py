"""Settling BN's statistics for the final weights."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nas.config import TrainConfig

_SETTLING_IMAGES, _SETTLING_SHARE = 2048, 0.25  # the most images, and the greatest share of the training's steps


def settling_steps(settings: TrainConfig, training_steps: float) -> int:
    if not settings.settle_bn:
        return 0
    return math.ceil(min(_SETTLING_IMAGES / settings.batch_size, _SETTLING_SHARE * training_steps))


def settle(network: nn.Module, batches: Iterable[Tensor], forward: Callable[[Tensor], Tensor]) -> None:
    """Replaces the running statistics, which lag behind the weights, by their mean over these batches.

    All else runs as it does when scoring. A BN that the network keeps frozen in training stays so.
    """
    norms = [
        layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.training and layer.momentum != 0
    ]
    if not (norms := [norm for norm in norms if norm.track_running_stats]):
        return
    with ExitStack() as undo:
        undo.callback(network.train)
        network.eval()
        for norm in norms:
            assert norm.num_batches_tracked is not None
            undo.callback(norm.num_batches_tracked.copy_, norm.num_batches_tracked.clone())
            undo.callback(setattr, norm, "momentum", norm.momentum)
            norm.train()
        seen = 0
        for images in batches:
            seen += len(images)
            for norm in norms:
                norm.momentum = len(images) / seen
            forward(images)
