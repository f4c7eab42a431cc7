"""A network's size and arithmetic, counted without doing any of it."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nas.errors import InputError
from nas.layers import fold_convolutions
from nas.layers.arguments import whole


@dataclass(frozen=True)
class Cost:
    parameters: int  # without the auxiliary head
    macs: int  # of convolutions and linear layers, for one image


def count_cost(model: nn.Module, input_shape: tuple[int, int, int]) -> Cost:
    """The cost of `model` in evaluation, on an image of (channels, height, width)."""
    if not isinstance(input_shape, tuple | list) or len(input_shape) != 3:
        raise InputError(f"input_shape must be (channels, height, width), not {input_shape!r}.")
    shape = [whole("input_shape", side) for side in input_shape]
    named = model.named_parameters(remove_duplicate=False)
    parameters = {parameter for name, parameter in named if not name.startswith("auxiliary.")}

    # Folded, or W·B would count as part of each image's work.
    folded = fold_convolutions(_copy_to_meta(model)).float().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        folded(torch.empty(1, *shape, dtype=torch.float32, device="meta"))
    return Cost(sum(parameter.numel() for parameter in parameters), counter.get_total_flops() // 2)


def _copy_to_meta(model: nn.Module) -> nn.Module:
    """A copy with shapes but no values. Seeding `deepcopy`'s memo keeps it from copying the weights first."""
    copies: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    for parameter in model.parameters():
        copies[id(parameter)] = nn.Parameter(parameter.detach().to("meta"), requires_grad=False)
    return deepcopy(model, copies)
