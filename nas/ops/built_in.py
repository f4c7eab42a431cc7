"""The built-in ops, each with the structure that the back ends run."""

from functools import partial
from typing import Any

from torch import nn

from nas.layers import ConvFactory, OptimalSeparableConv2d
from nas.layers.blocks import AveragePool, DepthwiseSeparable, FactorizedReduce, ReluConvNorm, Zero
from nas.layers.optimal_plan import plan_convolution
from nas.ops.registry import OpContext, register_built_in
from nas.ops.structure import Chain, Kind, depthwise_separable, factorized_reduce, identity, optimal_separable, pool

NONE = "none"
SKIP = "skip_connect"


def _pool_structure(kind: Kind, op: Any, channels: int) -> Chain:
    parts: Any = op if isinstance(op, nn.Sequential) else (op, None)
    window, norm = parts
    return (pool(kind, channels, window.kernel_size, window.stride, norm),)


def _skip_structure(op: nn.Module, channels: int) -> Chain | None:
    if isinstance(op, ReluConvNorm):
        return (factorized_reduce(op),)
    return (identity(channels),) if isinstance(op, nn.Identity) else None  # a search may have put dropout there


@register_built_in(NONE, lambda op, channels: ())
def none(channels: int, stride: int, context: OpContext) -> nn.Module:
    return Zero(stride)


@register_built_in("max_pool_3x3", partial(_pool_structure, Kind.MAX_POOL))
def max_pool(channels: int, stride: int, context: OpContext) -> nn.Module:
    window = nn.MaxPool2d(3, stride, padding=1)
    return nn.Sequential(window, context.norm(channels)) if context.searching and context.normalised_pools else window


@register_built_in("avg_pool_3x3", partial(_pool_structure, Kind.AVERAGE_POOL))
def average_pool(channels: int, stride: int, context: OpContext) -> nn.Module:
    window = AveragePool(stride)
    return nn.Sequential(window, context.norm(channels)) if context.searching and context.normalised_pools else window


@register_built_in(SKIP, _skip_structure)
def skip(channels: int, stride: int, context: OpContext) -> nn.Module:
    if stride == 1:
        return nn.Identity()
    return ReluConvNorm(FactorizedReduce(channels, channels), context.norm(channels))


@register_built_in("conv_7x1_1x7", structure=None)
def factorized_7x7(channels: int, stride: int, context: OpContext) -> nn.Module:
    across = nn.Conv2d(channels, channels, (1, 7), stride=(1, stride), padding=(0, 3), bias=False)
    down = nn.Conv2d(channels, channels, (7, 1), stride=(stride, 1), padding=(3, 0), bias=False)
    return ReluConvNorm(nn.Sequential(across, down), context.norm(channels))


def supernet_fan_in(channels: int, size: int, target_channels: int) -> int:
    """At a supernet's widths the optimum is depthwise, like `sep_conv`; so take the retrained op's fan-in."""
    return min(plan_convolution(target_channels, target_channels, size).layers[0].fan_in, channels)


def _register_separable(kind: str, size: int, repeated_name: str, dilated_name: str) -> None:
    def unit(channels: int, stride: int, dilation: int, context: OpContext) -> nn.Module:
        conv: nn.Module
        if kind == "optimal":
            target = context.target_channels
            fan_ins = (supernet_fan_in(channels, size, target), None) if target else None
            conv = OptimalSeparableConv2d(channels, channels, size, stride, dilation=dilation, fan_ins=fan_ins)
        else:
            factory = ConvFactory(kind, context.circular_layout)
            conv = DepthwiseSeparable(factory(channels, channels, size, stride, dilation, channels), channels)
        return ReluConvNorm(conv, context.norm(channels))

    stage = optimal_separable if kind == "optimal" else depthwise_separable

    @register_built_in(f"{repeated_name}_{size}x{size}", lambda op, channels: (stage(op[0]), stage(op[1])))
    def repeated(channels: int, stride: int, context: OpContext) -> nn.Module:
        return nn.Sequential(unit(channels, stride, 1, context), unit(channels, 1, 1, context))

    @register_built_in(f"{dilated_name}_{size}x{size}", lambda op, channels: (stage(op),))
    def dilated(channels: int, stride: int, context: OpContext) -> nn.Module:
        return unit(channels, stride, 2, context)


for _size in (3, 5, 7):
    _register_separable("square", _size, "sep_conv", "dil_conv")
    _register_separable("circular", _size, "sep_circle_conv", "dil_circle_conv")
    _register_separable("optimal", _size, "opt_sep_conv", "opt_dil_conv")


def _register_dense(name: str, kind: str, size: int) -> None:
    @register_built_in(name, structure=None)  # PyTorch's own kernels are the best for these
    def dense(channels: int, stride: int, context: OpContext) -> nn.Module:
        conv = ConvFactory(kind, context.circular_layout)(channels, channels, size, stride)
        return ReluConvNorm(conv, context.norm(channels))


for _size in (1, 3, 5):
    _register_dense(f"nor_conv_{_size}x{_size}", "square", _size)
for _size in (3, 5):
    _register_dense(f"nor_circle_conv_{_size}x{_size}", "circular", _size)
