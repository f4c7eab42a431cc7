"""Reads the built-in blocks as chains of one common stage: ReLU, K×K filters, a pointwise product, BN.

The fused engine runs these descriptions on the plain modules' own weights, so checkpoints do not depend on
the engine. A module that is not recognised, such as a user's op, is simply called.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor, nn

from nas.layers import CircularConv2d, OptimalSeparableConv2d
from nas.layers.blocks import AveragePool, DepthwiseSeparable, FactorizedReduce, ReluConvNorm


class Kind(IntEnum):
    IDENTITY = 0
    CONVOLUTION = 1
    MAX_POOL = 2
    AVERAGE_POOL = 3


@dataclass(frozen=True)
class Stage:
    kind: Kind
    in_channels: int
    out_channels: int
    kernel: int = 1  # a window of 2 starts at its pixel; odd ones are centred on it
    stride: int = 1
    dilation: int = 1
    gather: tuple[int, ...] = ()  # the `fan_in` input channels of each filter
    fan_in: int = 1
    spatial: Callable[[], Tensor] | None = None  # (filters, fan_in, K, K)
    pointwise: Callable[[], Tensor] | None = None  # (out_channels, filters, 1, 1)
    circular: CircularConv2d | None = None  # its B is yet to be multiplied into `spatial`
    pool: nn.Module | None = None
    norm: nn.BatchNorm2d | None = None

    @property
    def filters(self) -> int:
        return len(self.gather) // self.fan_in


Chain = tuple[Stage, ...]


def spatial_filters(stages: Sequence[Stage]) -> list[Tensor]:
    """The K×K filters of the stages that have some. Circular ones of one shape take B in a single product."""
    stages = [stage for stage in stages if stage.spatial]
    filters = [stage.spatial() for stage in stages if stage.spatial]
    groups: dict[tuple, tuple[Tensor, list[int]]] = {}
    for index, stage in enumerate(stages):
        if layer := stage.circular:
            groups.setdefault((layer.layout, stage.kernel, stage.fan_in), (layer.interpolation, []))[1].append(index)
    for matrix, indices in groups.values():
        joined = torch.cat([filters[index] for index in indices])
        with nullcontext() if joined.is_meta else torch.autocast(joined.device.type, enabled=False):
            product = (joined.view(-1, len(matrix)) @ matrix).view_as(joined)
        for index, piece in zip(indices, product.split([stages[index].filters for index in indices]), strict=True):
            filters[index] = piece
    return filters


def describe(module: nn.Module, channels: int) -> Chain | None:
    """The one or two stages that `module` amounts to, on `channels` inputs; None if it is something else."""
    if type(module) is not nn.Sequential:
        stage = _stage(module, channels)
        return (stage,) if stage else None
    if len(module) != 2 or not (first := _stage(module[0], channels)):
        return None
    if first.kind in (Kind.MAX_POOL, Kind.AVERAGE_POOL):
        return (replace(first, norm=module[1]),) if type(module[1]) is nn.BatchNorm2d and _usual(module[1]) else None
    second = _stage(module[1], first.out_channels)
    return (first, second) if second and first.kind == second.kind == Kind.CONVOLUTION else None


def _stage(module: nn.Module, channels: int) -> Stage | None:
    if type(module) is nn.Identity:
        return Stage(Kind.IDENTITY, channels, channels)
    if type(module) is ReluConvNorm and type(module.norm) is nn.BatchNorm2d and _usual(module.norm):
        stage = _convolution(module.conv)
        return replace(stage, norm=module.norm) if stage and stage.in_channels == channels else None
    if type(module) is AveragePool and isinstance(module.stride, int) and module.stride in (1, 2):
        return Stage(Kind.AVERAGE_POOL, channels, channels, kernel=3, stride=module.stride, pool=module)
    if type(module) is nn.MaxPool2d and isinstance(module.stride, int) and module.stride in (1, 2):
        settings = module.kernel_size, module.padding, module.dilation, module.ceil_mode, module.return_indices
        if settings == (3, 1, 1, False, False):
            return Stage(Kind.MAX_POOL, channels, channels, kernel=3, stride=module.stride, pool=module)
    return None


def _usual(norm: nn.BatchNorm2d) -> bool:
    return norm.momentum is not None


def _convolution(conv: nn.Module) -> Stage | None:
    if type(conv) is nn.Conv2d and _is_pointwise(conv) and conv.groups == 1:
        inputs = tuple(range(conv.in_channels))
        return Stage(Kind.CONVOLUTION, len(inputs), conv.out_channels, gather=inputs, pointwise=_weight(conv))
    if type(conv) is DepthwiseSeparable:
        return _separable(conv.depthwise, None, conv.pointwise.in_channels, _weight(conv.pointwise))
    if type(conv) is OptimalSeparableConv2d and len(conv.plan) == 2 and not conv.norms:
        first, last = conv.convs
        if conv.in_channels == conv.out_channels and isinstance(last, nn.Conv2d) and _is_pointwise(last):
            return _separable(first, conv.plan[0].gather, conv.in_channels, _dense_last_layer(conv, last))
    if type(conv) is FactorizedReduce:
        return _factorized_reduce(conv)
    return None


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == conv.stride == (1, 1) and conv.padding == (0, 0) and conv.bias is None


def _weight(conv: nn.Conv2d) -> Callable[[], Tensor]:
    return partial(getattr, conv, "weight")


def _separable(
    conv: nn.Module, inputs: tuple[int, ...] | None, channels: int, pointwise: Callable[[], Tensor]
) -> Stage | None:
    if not isinstance(conv, nn.Conv2d) or type(conv) not in (nn.Conv2d, CircularConv2d):
        return None
    size, stride, dilation = conv.kernel_size[0], conv.stride[0], conv.dilation[0]
    geometry = tuple((value, value) for value in (size, stride, dilation, size // 2 * dilation))
    if (conv.kernel_size, conv.stride, conv.dilation, conv.padding) != geometry:
        return None
    if size % 2 == 0 or stride > 2 or conv.bias is not None or conv.padding_mode != "zeros":
        return None
    fan_in, per_group = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    source = inputs or range(conv.in_channels)
    gather = tuple(source[m // per_group * fan_in + i] for m in range(conv.out_channels) for i in range(fan_in))
    weights = _weight(conv), pointwise, conv if isinstance(conv, CircularConv2d) else None
    return Stage(Kind.CONVOLUTION, channels, channels, size, stride, dilation, gather, fan_in, *weights)


def _dense_last_layer(conv: OptimalSeparableConv2d, last: nn.Conv2d) -> Callable[[], Tensor]:
    """The grouped 1×1 layer, with its gather and the choice of outputs, as one matrix with zeros."""
    layer, filters = conv.plan[1], conv.plan[0].out_channels
    inputs = layer.gather or range(layer.in_channels)
    if layer.groups == 1 and not layer.gather and not conv.selection:
        return _weight(last)
    index = torch.zeros(conv.out_channels, filters, 1, 1, dtype=torch.long)
    mask = torch.zeros(index.shape, dtype=last.weight.dtype)
    for output, row in enumerate(conv.selection or range(conv.out_channels)):
        start = row // (layer.out_channels // layer.groups) * layer.fan_in
        columns = list(inputs[start : start + layer.fan_in])
        index[output, columns, 0, 0] = torch.arange(layer.fan_in) + row * layer.fan_in
        mask[output, columns] = 1
    index, mask = index.flatten().to(last.weight.device), mask.to(last.weight.device)
    return lambda: last.weight.flatten().index_select(0, index).view_as(mask) * mask


def _factorized_reduce(conv: FactorizedReduce) -> Stage:
    """Fixed 2×2 filters pick out the two grids of pixels, and a block-diagonal matrix does the rest."""
    channels, outputs = conv.aligned.in_channels, conv.aligned.out_channels + conv.shifted.out_channels
    picks = conv.aligned.weight.new_zeros(2 * channels, 1, 2, 2)
    picks[:channels, 0, 0, 0] = picks[channels:, 0, 1, 1] = 1

    def pointwise() -> Tensor:
        return torch.block_diag(conv.aligned.weight.flatten(1), conv.shifted.weight.flatten(1))[:, :, None, None]

    return Stage(Kind.CONVOLUTION, channels, outputs, 2, 2, 1, 2 * tuple(range(channels)), 1, lambda: picks, pointwise)
