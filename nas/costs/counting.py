"""A network's size and arithmetic. On the `meta` device, it is counted without doing any."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from nas.layers import fold_convolutions


@dataclass(frozen=True)
class Cost:
    parameters: int  # without the auxiliary head
    macs: int  # of convolutions and linear layers, for one image

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.parameters + other.parameters, self.macs + other.macs)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.parameters - other.parameters, self.macs - other.macs)

    def __str__(self) -> str:
        return f"{self.parameters:,} parameters and {self.macs:,} MACs"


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
    with torch.no_grad(), _SkipUncounted(), FlopCounterMode(display=False) as counter:
        folded(torch.zeros(1, *input_shape, dtype=torch.float32, device=device))
    return Cost(sum(parameter.numel() for parameter in parameters), counter.get_total_flops() // 2)


class _SkipUncounted(TorchFunctionMode):
    """BN and ReLU keep the shape and count for nothing, yet on the meta device they take most of the time."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return arguments[0] if function in (F.batch_norm, F.relu) else function(*arguments, **(keywords or {}))
