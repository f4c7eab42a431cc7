"""The layers of a stack, which a back end may run whole."""

from collections.abc import Callable, Iterable

import torch.nn.functional as F
from torch import Tensor, nn


class Layer(nn.Module):
    """A convolution, a maximum of each 2×2 pixels or not, BN, and GELU.

    If `conv` is an `nn.Conv2d`, or a sequence that ends in one, that is dense, has no bias and keeps the sides.
    """

    def __init__(self, conv: nn.Module, pools: bool, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, self.pools, self.norm = conv, pools, norm

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return F.gelu(self.norm(F.max_pool2d(x, 2) if self.pools else x))


def through_layers(
    layers: Iterable[Layer], x: Tensor, run: Callable[[Layer, Tensor], Tensor] = nn.Module.__call__
) -> Tensor:
    """Each pair after the first layer has a shortcut."""
    first, *later = layers
    x = shortcut = run(first, x)
    for number, layer in enumerate(later):
        x = run(layer, x)
        if number % 2:
            x = shortcut = x + shortcut
    return x
