"""`train.sync_bn`: BN over the batches of all ranks."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from nas.runtime.ranks import Ranks


def share_statistics(network: nn.Module, ranks: Ranks, device: torch.device) -> None:
    """In place, since PyTorch's own conversion drops a layer's hooks and whatever its subclass adds."""
    for norm in network.modules():
        if device.type == "cuda" and type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            norm.__class__ = nn.SyncBatchNorm  # which has fused kernels, and needs a card
            vars(norm)["process_group"] = None
        elif isinstance(norm, _BatchNorm) and not (device.type == "cuda" and isinstance(norm, nn.SyncBatchNorm)):
            norm.__class__ = _sharing(type(norm), ranks)


def _sharing(kind: type[_BatchNorm], ranks: Ranks) -> type:
    # On the CPU, a SyncBatchNorm's own pass would refuse to run.
    own_pass: Callable[..., Any] = _BatchNorm.forward if kind is nn.SyncBatchNorm else kind.forward

    def forward(self: _BatchNorm, *inputs: Any, **options: Any) -> Any:
        with _Sharing(ranks) if self.training else nullcontext():  # ranks score different numbers of batches
            return own_pass(self, *inputs, **options)

    return type(kind.__name__, (kind,), {"forward": forward})


class _Sharing(TorchFunctionMode):
    """Stands in for `F.batch_norm`, which a subclass may call by itself, as timm's does."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        options = dict(kwargs or {})
        if func is F.batch_norm and options.pop("training"):
            return self._normalised(*args, **options)
        return func(*args, **(kwargs or {}))

    def _normalised(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        x = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(1, -1)
        axes, count = tuple(range(x.dim() - 1)), self.ranks.add_up(torch.tensor(x[..., 0].numel()))
        mean = _SumOverRanks.apply(x.sum(axes), self.ranks) / count
        variance = _SumOverRanks.apply((x - mean).square().sum(axes), self.ranks) / count
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        x = (x - mean) * (variance + eps).rsqrt()
        x = x if weight is None else x * weight
        return (x if bias is None else x + bias).movedim(-1, 1).to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.add_up(tensor.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.add_up(gradient.clone(memory_format=torch.contiguous_format)), None
