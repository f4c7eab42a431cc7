"""The blocks that cells are made of. At stride 2 each turns a side n into ⌈n/2⌉."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# CUDA's channels-last gradient of an average pool ignores the padding in 2.11. It is right in 2.14.
_CHANNELS_LAST_POOL_IS_WRONG = torch.__version__ < "2.14"


def breaks_channels_last(layer: nn.Module) -> bool:
    """On AVX2, oneDNN writes past its buffer for such a layer's weight gradient, and the process dies."""
    if not isinstance(layer, nn.Conv2d) or not layer.weight.is_cpu:
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels // layer.groups < 8


def averages_wrongly_in_channels_last(forward: Callable[[], object]) -> bool:
    """For a network that we did not write, whose pools lack the way round that `AveragePool` has."""
    if not (_CHANNELS_LAST_POOL_IS_WRONG and torch.cuda.is_available()):
        return False
    with torch.no_grad(), _WatchPools() as watch:
        forward()
    return watch.is_padded


class _WatchPools(TorchFunctionMode):
    is_padded = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is F.avg_pool2d:
            padding = arguments[3] if len(arguments) > 3 else (keywords or {}).get("padding", 0)
            self.is_padded |= any(padding) if isinstance(padding, tuple | list) else padding > 0
        return function(*arguments, **(keywords or {}))


class ConvNorm(nn.Module):
    def __init__(self, conv: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x.contiguous() if breaks_channels_last(self.conv) else x))


class ReluConvNorm(ConvNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.relu(x))


class DepthwiseSeparable(nn.Module):
    def __init__(self, depthwise: nn.Module, channels: int) -> None:
        super().__init__()
        self.depthwise = depthwise
        self.pointwise = nn.Conv2d(channels, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))


class FactorizedReduce(nn.Module):
    """Two 1×1 convolutions of stride 2, side by side; the second starts one pixel down and right."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.aligned = nn.Conv2d(in_channels, out_channels // 2, 1, stride=2, bias=False)
        self.shifted = nn.Conv2d(in_channels, out_channels - out_channels // 2, 1, stride=2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous() if breaks_channels_last(self.aligned) else x
        moved, odd_height, odd_width = x[:, :, 1:, 1:], x.shape[2] % 2, x.shape[3] % 2
        if odd_height or odd_width:
            moved = F.pad(x, (0, odd_width, 0, odd_height))[:, :, 1:, 1:]
        return torch.cat([self.aligned(x), self.shifted(moved)], dim=1)


class AveragePool(nn.AvgPool2d):
    """3×3, with the padding left out of the count."""

    def __init__(self, stride: int) -> None:
        super().__init__(3, stride, padding=1, count_include_pad=False)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda and _CHANNELS_LAST_POOL_IS_WRONG:
            return self.pool_channels_first(input)
        return super().forward(input)

    def pool_channels_first(self, input: Tensor) -> Tensor:
        """One channel counts as both layouts, and CUDA's kernel goes by the strides. Three axes have only one."""
        pooled = super().forward(input.flatten(0, -3)).unflatten(0, input.shape[:-2])
        is_channels_last = input.dim() == 4 and not input.is_contiguous()
        return pooled.contiguous(memory_format=torch.channels_last) if is_channels_last else pooled


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0


def shuffle_channels(x: Tensor, groups: int) -> Tensor:
    """View the channels as (groups, rest), transpose and flatten."""
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
