"""What an op is made of. A back end runs these stages on the plain modules' own weights.

A convolution stage is ReLU, K×K filters, a pointwise product and BN. It may lack the ReLU, and either the filters
or the product. A pool stage may end in BN too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from torch import nn

from nas.layers.blocks import ReluConvNorm


class Kind(IntEnum):
    IDENTITY = 0
    CONVOLUTION = 1
    MAX_POOL = 2
    AVERAGE_POOL = 3


@dataclass(frozen=True, eq=False)
class KernelStage:
    kind: Kind
    in_channels: int
    out_channels: int
    kernel: int = 1  # a window of 2 starts at its pixel; odd ones are centred on it
    stride: int = 1
    dilation: int = 1
    gather: tuple[int, ...] = ()  # the `fan_in` input channels of each filter
    fan_in: int = 1
    spatial: nn.Conv2d | None = None  # holds the filters, as (filters, fan_in, K, K)
    fixed_filters: np.ndarray | None = None  # filters that are not learnt; with neither, each is a single 1
    pointwise: tuple[nn.Conv2d, ...] = ()  # hold the weights of the (out_channels, filters) matrix
    places: np.ndarray | None = None  # each entry's place among those weights, or -1 for 0; None if they are it
    norm: nn.BatchNorm2d | None = None
    rectified: bool = True  # whether a convolution stage begins with ReLU

    @property
    def filters(self) -> int:
        return len(self.gather) // self.fan_in

    @property
    def padding(self) -> int:
        return (self.kernel - 1) // 2 * self.dilation


Chain = tuple[KernelStage, ...]  # each stage reads the one before; an empty chain gives zeros
Structure = Callable[[Any, int], Chain | None]  # from an op's module and its width


def identity(channels: int) -> KernelStage:
    return KernelStage(Kind.IDENTITY, channels, channels)


def pool(kind: Kind, channels: int, size: int, stride: int, norm: nn.BatchNorm2d | None = None) -> KernelStage:
    return KernelStage(kind, channels, channels, size, stride, norm=norm)


def pointwise(block: Any) -> KernelStage:
    """A `ReluConvNorm`, or a `ConvNorm`, around a 1×1 convolution."""
    conv = block.conv
    inputs, stride = tuple(range(conv.in_channels)), conv.stride[0]
    return KernelStage(
        Kind.CONVOLUTION,
        len(inputs),
        conv.out_channels,
        stride=stride,
        gather=inputs,
        fixed_filters=None if stride == 1 else np.ones((len(inputs), 1, 1, 1)),  # only filters can stride
        pointwise=(conv,),
        norm=block.norm,
        rectified=isinstance(block, ReluConvNorm),
    )


def depthwise(block: Any) -> KernelStage:
    """A `ReluConvNorm`, or a `ConvNorm`, around a depthwise convolution."""
    return _filtered(block.conv, None, (), block)


def depthwise_separable(block: Any) -> KernelStage:
    """A `ReluConvNorm` around a `DepthwiseSeparable`."""
    return _filtered(block.conv.depthwise, None, (block.conv.pointwise,), block)


def optimal_separable(block: Any) -> KernelStage:
    """A `ReluConvNorm` around an `OptimalSeparableConv2d` of a K×K and a 1×1 layer."""
    conv = block.conv
    first, last = conv.plan
    stage = _filtered(conv.convs[0], first.gather, (conv.convs[1],), block)
    stage = replace(stage, in_channels=conv.in_channels)
    if last.groups == 1 and not last.gather and not conv.selection:
        return stage
    # The last layer's groups, its gather and the choice of outputs make one matrix with zeros.
    inputs = last.gather or range(last.in_channels)
    places = np.full((conv.out_channels, first.out_channels), -1)
    for output, row in enumerate(conv.selection or range(conv.out_channels)):
        start = row // (last.out_channels // last.groups) * last.fan_in
        places[output, list(inputs[start : start + last.fan_in])] = np.arange(last.fan_in) + row * last.fan_in
    return replace(stage, places=places)


def factorized_reduce(block: Any) -> KernelStage:
    """A `ReluConvNorm` around a `FactorizedReduce`.

    Fixed 2×2 filters pick out the two grids of pixels, and a block-diagonal matrix does the rest.
    """
    aligned, shifted = block.conv.aligned, block.conv.shifted
    channels, outputs = aligned.in_channels, aligned.out_channels + shifted.out_channels
    picks = np.zeros((2 * channels, 1, 2, 2))
    picks[:channels, 0, 0, 0] = picks[channels:, 0, 1, 1] = 1
    places = np.full((outputs, 2 * channels), -1)
    upper, lower = np.split(np.arange(outputs * channels).reshape(outputs, channels), [aligned.out_channels])
    places[: len(upper), :channels], places[len(upper) :, channels:] = upper, lower
    return KernelStage(
        Kind.CONVOLUTION,
        channels,
        outputs,
        kernel=2,
        stride=2,
        gather=2 * tuple(range(channels)),
        fixed_filters=picks,
        pointwise=(aligned, shifted),
        places=places,
        norm=block.norm,
    )


def _filtered(
    conv: nn.Conv2d, inputs: tuple[int, ...] | None, product: tuple[nn.Conv2d, ...], block: Any
) -> KernelStage:
    fan_in, per_group = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    source = inputs or range(conv.in_channels)
    gather = tuple(source[m // per_group * fan_in + i] for m in range(conv.out_channels) for i in range(fan_in))
    geometry = conv.kernel_size[0], conv.stride[0], conv.dilation[0]
    widths = conv.in_channels, block.norm.num_features
    stage = KernelStage(Kind.CONVOLUTION, *widths, *geometry, gather, fan_in, conv, pointwise=product)
    return replace(stage, norm=block.norm, rectified=isinstance(block, ReluConvNorm))
