"""BN's statistics: settling them for the final weights, and sharing them among ranks."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nas.config import TrainConfig
from nas.runtime.ranks import Ranks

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


def with_shared_statistics(network: nn.Module, ranks: Ranks, device: torch.device) -> nn.Module:
    network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
    for norm in network.modules():
        if isinstance(norm, nn.SyncBatchNorm) and device.type != "cuda":
            norm.__class__ = _SharedOnCpu
            vars(norm)["ranks"] = ranks
    return network


class _SharedOnCpu(nn.SyncBatchNorm):
    """PyTorch's own needs a card."""

    ranks: Ranks

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(1, -1)
        axes, count = tuple(range(x.dim() - 1)), self.ranks.add_up(torch.tensor(x[..., 0].numel()))
        mean = _SumOverRanks.apply(x.sum(axes), self.ranks) / count
        variance = _SumOverRanks.apply((x - mean).square().sum(axes), self.ranks) / count
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach(), momentum)
            self.running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        x = (x - mean) * (variance + self.eps).rsqrt()
        return (x * self.weight + self.bias if self.affine else x).movedim(-1, 1).to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.add_up(tensor.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.add_up(gradient.clone(memory_format=torch.contiguous_format)), None
