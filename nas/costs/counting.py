"""A network's size and arithmetic. On the `meta` device, it is counted without doing any."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from nas.layers import fold_convolutions


@dataclass(frozen=True)
class Cost:
    parameters: int  # without the auxiliary head
    macs: int  # of convolutions and matrix products, for one image

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.parameters + other.parameters, self.macs + other.macs)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.parameters - other.parameters, self.macs - other.macs)

    def __str__(self) -> str:
        return f"{self.parameters:,} parameters and {self.macs:,} MACs"


class Footprint(NamedTuple):
    parameters: int
    activations: int  # of one image, that every back end keeps for the backward pass


def _bilinear_flops(
    first: tuple[int, ...], weight: tuple[int, ...], second: tuple[int, ...], *_: Any, **__: Any
) -> int:
    return 2 * first[0] * (math.prod(weight) + weight[0] * second[-1])


# Operations, which are two for each MAC, from the arguments' shapes.
_OTHER_PRODUCTS: dict[Any, Any] = {
    torch.ops.aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
    torch.ops.aten.dot: lambda vector, *_, **__: 2 * math.prod(vector),
    torch.ops.aten.addmv: lambda bias, matrix, *_, **__: 2 * math.prod(matrix),
    torch.ops.aten.addbmm: lambda bias, left, right, *_, **__: 2 * math.prod(left) * right[-1],
    torch.ops.aten._trilinear: _bilinear_flops,
}


def count_cost(
    model: nn.Module,
    input_shape: tuple[int, ...],
    device: str = "meta",
    left_out: tuple[str, ...] = ("auxiliary.",),
) -> Cost:
    """The cost of `model` in evaluation, on an image of (channels, height, width).

    `left_out` is how the names of parameters start that only training uses.
    """
    named = model.named_parameters(remove_duplicate=False)
    parameters = {parameter for name, parameter in named if not name.startswith(left_out)}

    # Folded, or W·B would count as part of each image's work.
    folded = fold_convolutions(model).to(device, torch.float32).eval()
    counter = FlopCounterMode(display=False, custom_mapping=_OTHER_PRODUCTS)
    # The counter cannot see into the fused forms of attention and of recurrent layers.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), _without_mkldnn(), _SkipUncounted(), counter:
        folded(torch.zeros(1, *input_shape, dtype=torch.float32, device=device))
    return Cost(sum(parameter.numel() for parameter in parameters), counter.get_total_flops() // 2)


def count_footprint(model: nn.Module, input_shape: tuple[int, ...], device: str = "meta") -> Footprint:
    with torch.no_grad(), _SkipUncounted() as passed:
        model.eval()(torch.zeros(1, *input_shape, device=device))
    return Footprint(sum(parameter.numel() for parameter in model.parameters()), passed.normalised)


@contextmanager
def _without_mkldnn() -> Iterator[None]:
    """`torch.backends.mkldnn.flags` would also set others, and warns of one."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


class _SkipUncounted(TorchFunctionMode):
    """BN and ReLU keep the shape and count for nothing, yet on the meta device they take most of the time."""

    normalised = 0  # values that have gone into BN

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.normalised += arguments[0].numel() if function is F.batch_norm else 0
        return arguments[0] if function in (F.batch_norm, F.relu) else function(*arguments, **(keywords or {}))
