"""Optimal separable convolution: a few grouped convolutions that connect every input to every output."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor, nn

from nas.errors import InputError
from nas.layers.arguments import PaddingMode, Pair, Size, one_of, pair, whole
from nas.layers.constants import ModuleWithConstants
from nas.layers.optimal_plan import Shuffle, middle_layer, plan_convolution


class OptimalSeparableConv2d(ModuleWithConstants):
    """A stand-in for a dense `nn.Conv2d`, made of `depth` grouped ones with the groups that cost least.

    `padding=None` keeps the size. `kernel_sizes`, `groups` and `fan_ins` have one entry per layer; None in
    the last two means "solve". `internal_norm` puts BN and ReLU between the layers.

    `convs` holds the layers, `plan` their shapes and the channels that each reads, and `selection` the last
    layer's channels that form the output (None when that is all of them, in order).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | None = None,
        dilation: Size = 1,
        bias: bool = False,
        *,
        depth: int = 2,
        internal_width: str = "min",
        kernel_sizes: Sequence[Size] | None = None,
        groups: Sequence[int | None] | None = None,
        fan_ins: Sequence[int | None] | None = None,
        spatially_separable: bool = False,
        internal_norm: bool = False,
        padding_mode: PaddingMode = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        plan = plan_convolution(
            in_channels,
            out_channels,
            kernel_size,
            depth=depth,
            internal_width=internal_width,
            kernel_sizes=kernel_sizes,
            groups=groups,
            fan_ins=fan_ins,
            spatially_separable=spatially_separable,
        )
        one_of("padding_mode", padding_mode, get_args(PaddingMode))
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride, self.dilation = pair("stride", stride), pair("dilation", dilation)
        self.padding = self._size_keeping_padding() if padding is None else pair("padding", padding, least=0)
        self.plan, self.selection, self._selection_shuffle = plan.layers, plan.selection, plan.shuffle

        self.convs = nn.ModuleList()
        for index, layer in enumerate(self.plan):
            strides, paddings, dilations = zip(self._geometry(index, 0), self._geometry(index, 1), strict=True)
            conv = nn.Conv2d(
                layer.in_channels,
                layer.out_channels,
                layer.kernel_size,
                strides,
                paddings,
                dilations,
                layer.groups,
                bias=bias and index == depth - 1,
                padding_mode=padding_mode,
                device=device,
                dtype=dtype,
            )
            self.convs.append(conv)
        normalised = self.plan[:-1] if internal_norm else ()
        self.norms = nn.ModuleList(
            nn.BatchNorm2d(layer.out_channels, device=device, dtype=dtype) for layer in normalised
        )
        self.reset_parameters()
        self._register_constants()

    def _size_keeping_padding(self) -> Pair:
        height, width = (d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True))
        if height % 2 or width % 2:
            raise InputError(f"kernel_size {self.kernel_size} cannot keep the size. Make it odd, or give padding.")
        return height // 2, width // 2

    def _geometry(self, index: int, axis: int) -> tuple[int, int, int]:
        """One layer's stride, padding and dilation along an axis.

        Of the layers that reach along it, the first pads and the last strides, so that the stack reads the
        same pixels as one convolution.
        """
        spatial = [i for i, layer in enumerate(self.plan) if layer.kernel_size[axis] > 1]
        spatial = spatial or [middle_layer(len(self.plan))]
        return (
            self.stride[axis] if index == spatial[-1] else 1,
            self.padding[axis] if index == spatial[0] else 0,
            self.dilation[axis] if index in spatial else 1,
        )

    def _constants(self) -> dict[str, Tensor]:
        gathers = [*(layer.gather for layer in self.plan), self.selection]
        return {
            f"index{position}": torch.tensor(gather, device="cpu")
            for position, gather in enumerate(gathers)
            if gather is not None
        }

    def reset_parameters(self, variance_gain: float = 1 / 3) -> None:
        """Draw weights with which the stack as a whole multiplies its input's variance by `variance_gain`.

        The default is the gain of a new `nn.Conv2d`, which every further layer would otherwise apply again.
        """
        layer_gain = variance_gain ** (1 / len(self.plan))
        for conv in cast(Iterable[nn.Conv2d], self.convs):
            bound = math.sqrt(3 * layer_gain / conv.weight[0].numel())
            nn.init.uniform_(conv.weight, -bound, bound)
            if conv.bias is not None:
                bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
                nn.init.uniform_(conv.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        # A gather would silently drop surplus channels.
        if input.dim() < 3 or input.shape[-3] != self.in_channels:
            raise InputError(f"Expected {self.in_channels} input channels, but got shape {tuple(input.shape)}.")
        x = input
        for position, (layer, conv) in enumerate(zip(self.plan, self.convs, strict=True)):
            if layer.gather is not None:
                x = _take_channels(x, getattr(self, f"index{position}"), layer.shuffle)
            x = conv(x)
            if position < len(self.norms):
                x = self.norms[position](x).relu()
        if self.selection is not None:
            x = _take_channels(x, getattr(self, f"index{len(self.plan)}"), self._selection_shuffle)
        return x

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"


def _take_channels(x: Tensor, index: Tensor, shuffle: Shuffle | None) -> Tensor:
    """The channels in `index`, in the memory format of `x`."""
    if x.stride(-3) != 1:
        if shuffle is None:
            return x.index_select(-3, index)
        return x.unflatten(-3, shuffle).transpose(-4, -3).flatten(-5, -3)
    pixels = x.movedim(-3, -1)
    if shuffle is None:
        # On the CPU, index_select along the last axis takes several times as long.
        pixels = pixels.gather(-1, index.expand(*pixels.shape[:-1], -1))
    else:
        pixels = pixels.unflatten(-1, shuffle).transpose(-2, -1).flatten(-3)
    return pixels.movedim(-1, -3)


class OptimalSeparableLinear(nn.Module):
    """A stand-in for `nn.Linear`: an optimal separable 1×1 convolution over the last dimension."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        depth: int = 2,
        internal_width: str = "min",
        groups: Sequence[int | None] | None = None,
        fan_ins: Sequence[int | None] | None = None,
        internal_norm: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        self.conv = OptimalSeparableConv2d(
            in_features,
            out_features,
            kernel_size=1,
            bias=bias,
            depth=depth,
            internal_width=internal_width,
            groups=groups,
            fan_ins=fan_ins,
            internal_norm=internal_norm,
            device=device,
            dtype=dtype,
        )

    def forward(self, input: Tensor) -> Tensor:
        output = self.conv(input.reshape(-1, input.shape[-1], 1, 1))
        return output.reshape(*input.shape[:-1], self.out_features)
