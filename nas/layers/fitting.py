"""Giving a convolution of any kind the weights with which it comes nearest to a square kernel, by least squares."""

import torch
from torch import Tensor, nn

from nas.layers.circular import CircularConv2d, interpolation_matrix
from nas.layers.optimal import OptimalSeparableConv2d

_UNREACHED = 1e-6  # singular values of B below this belong to the corners of a large kernel, which no point reads
_SWEEPS = 10


@torch.no_grad()
def fit_to_kernel(layer: nn.Module, kernel: Tensor) -> None:
    """An optimal separable `layer` must have the default two convolutions."""
    if isinstance(layer, OptimalSeparableConv2d):
        _fit_separable(layer, kernel.flatten(2).to("cpu", torch.promote_types(kernel.dtype, torch.float32)))
    elif isinstance(layer, CircularConv2d):
        inverse = torch.linalg.pinv(interpolation_matrix(kernel.shape[-1], layer.layout), rtol=_UNREACHED)
        layer.weight.copy_((kernel.flatten(2).cpu().double() @ inverse).view(kernel.shape))
    else:
        layer.get_parameter("weight").copy_(kernel)


def _fit_separable(layer: OptimalSeparableConv2d, kernel: Tensor) -> None:
    """Each channel in between joins one group of inputs to one group of outputs, so it fits that block at rank one.

    Where the widths do not divide, the last group of inputs wraps round into the first, and those two take turns.
    """
    first, second = layer.plan
    inputs = torch.tensor(first.gather or range(layer.in_channels), device="cpu").view(first.groups, -1)
    missing = kernel.new_zeros(second.out_channels, *kernel.shape[1:])
    missing[list(layer.selection or range(layer.out_channels))] = kernel
    missing = missing.unflatten(0, (second.groups, -1))
    filters = kernel.new_zeros(first.groups, second.groups, first.fan_in, kernel.shape[-1])
    mixing = kernel.new_zeros(first.groups, *missing.shape[:2])

    def fitted(group: int) -> Tensor:
        return mixing[group, :, :, None, None] * filters[group, :, None]

    overlapping = [0, first.groups - 1] * _SWEEPS * (inputs.numel() > layer.in_channels)
    for group in [*range(first.groups), *overlapping]:
        blocks = missing[:, :, inputs[group]] + fitted(group)
        rows = blocks.flatten(2)
        mixing[group] = torch.linalg.eigh(rows @ rows.mT).eigenvectors[..., -1]
        filters[group] = (mixing[group, :, None] @ rows).view_as(filters[group])
        missing[:, :, inputs[group]] = blocks - fitted(group)
    for conv, values in zip(layer.convs, (filters, mixing.permute(1, 2, 0)), strict=True):
        (weight := conv.get_parameter("weight")).copy_(values.reshape(weight.shape))
