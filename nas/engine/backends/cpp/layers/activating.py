"""The pool, BN and GELU of a layer, on the kernels of activation.h."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nas.engine.backends.cpp.layers.calling import call, map_of, new_maps, packed, summing_type


class Activate(torch.autograd.Function):
    """`scale` and `shift` are those of `norm`, if it has them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None, norm: nn.BatchNorm2d, pools: bool
    ) -> Tensor:
        x, channels = packed(x), x.shape[1]
        y = new_maps(x, channels, [side // (1 + pools) for side in x.shape[2:]])
        z, corners = (torch.empty_like(y), torch.empty_like(y)) if pools else (x, None)
        ctx.shape, ctx.sides = (len(x), *map_of(x), *map_of(y)), x.shape[2:]
        ctx.uses_batch = norm.training or not norm.track_running_stats
        sums = torch.empty(len(x), 2, channels, dtype=summing_type(x))
        if pools or ctx.uses_batch:
            call("pool", x.dtype, ctx.shape, x, z, corners, sums)
        mean, variance = (
            _statistics(sums, norm, y[:, 0].numel()) if ctx.uses_batch else (norm.running_mean, norm.running_var)
        )
        assert mean is not None and variance is not None
        inverse = (variance + norm.eps).rsqrt()
        factors = torch.stack(
            [mean, inverse, torch.zeros_like(mean)]
            if scale is None or shift is None
            else [mean, inverse * scale, shift]
        )
        call("activate", x.dtype, ctx.shape, z, factors, y)
        ctx.save_for_backward(z, corners, factors, inverse)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        z, corners, factors, inverse = ctx.saved_tensors
        slopes, sums = torch.empty_like(z), factors.new_empty(len(z), 2, z.shape[1])
        call("through_gelu", z.dtype, ctx.shape, packed(upstream), z, factors, slopes, sums)
        for_shift, products = sums.sum(0)
        for_scale, share = products * inverse, factors[1] * (-ctx.uses_batch / z[:, 0].numel())
        through_statistics = torch.stack([factors[0], share * for_scale * inverse, share * for_shift])
        gradient = slopes if corners is None else new_maps(z, z.shape[1], ctx.sides)
        if corners is not None and any(side % 2 for side in ctx.sides):  # no window holds the last row or column
            gradient.zero_()
        call("through_norm", z.dtype, ctx.shape, slopes, z, corners, factors, through_statistics, gradient)
        found = gradient, for_scale, for_shift, None, None
        return tuple(each if is_needed else None for each, is_needed in zip(found, ctx.needs_input_grad, strict=True))


def _statistics(each_images: Tensor, norm: nn.BatchNorm2d, count: int) -> tuple[Tensor, Tensor]:
    """The batch's mean and variance, which the running ones then follow."""
    mean, within = each_images.mean(0)
    variance = within + (each_images[:, 0] - mean).square().mean(0)
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        norm.num_batches_tracked += 1
        momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean, momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), momentum)
    return mean, variance
