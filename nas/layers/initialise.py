"""He's initialisation, for every kind of convolution."""

from typing import Literal

from torch import nn

from nas.layers.optimal import OptimalSeparableConv2d


def initialise_convolutions(module: nn.Module, mode: Literal["fan_in", "fan_out"]) -> None:
    """Draw all convolution weights under `module` afresh, at the scale of He et al. (2015)."""
    if isinstance(module, OptimalSeparableConv2d):
        # The stack gets the gain of the dense layer that it replaces. Layer by layer, the factor of 2 would
        # compound, and PyTorch's fan-out, which ignores groups, would all but silence the stack.
        module.reset_parameters(2 if mode == "fan_in" else 2 * module.in_channels / module.out_channels)
    elif isinstance(module, nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, mode=mode, nonlinearity="relu")
    else:
        for child in module.children():
            initialise_convolutions(child, mode)
