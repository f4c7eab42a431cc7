"""`train.sync_bn`: BN over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nas.runtime.ranks import Ranks


def share_statistics(network: nn.Module, ranks: Ranks) -> None:
    """In place, since PyTorch's own conversion drops a layer's hooks and whatever its subclass adds."""
    for norm in network.modules():
        if isinstance(norm, _BatchNorm):
            norm.__class__ = _shared_form(type(norm))
            vars(norm).update(ranks=ranks, process_group=None)


def _shared_form(kind: type[_BatchNorm]) -> type:
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        return _Shared
    if kind.forward.__qualname__ == "BatchNormAct2d.forward":
        return _SharedAndActivated
    return type(kind.__name__, (kind, _Shared), {})  # its `super().forward` is now the shared one


class _Shared(nn.SyncBatchNorm):
    ranks: Ranks

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or not self.training:  # PyTorch's own needs a card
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


class _SharedAndActivated(_Shared):
    """For timm's BN, which holds the activation and never calls its parent."""

    def forward(self, input: Tensor) -> Tensor:
        return self.get_submodule("act")(self.get_submodule("drop")(super().forward(input)))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.add_up(tensor.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.add_up(gradient.clone(memory_format=torch.contiguous_format)), None
