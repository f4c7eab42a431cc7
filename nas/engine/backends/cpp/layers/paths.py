"""A plan whose branches are runs of layers."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from nas.engine.backends.cpp.layers.activating import Activate
from nas.engine.backends.cpp.layers.convolving import Convolve, elements_in_a_word
from nas.engine.backends.cpp.library import layers_obstacle
from nas.layers import CircularConv2d
from nas.ops.layers import Layer, through_layers
from nas.ops.plan import Factors, Plan, weighted

_TILE_IMAGES = 8  # fewer take as long


class LayeredCell:
    def __init__(self, plan: Plan) -> None:
        self.branches = plan.branches

    def __call__(self, inputs: Sequence[Tensor], factors: Factors) -> Tensor:
        (x,) = inputs
        if torch.is_autocast_enabled("cpu") and x.dtype == torch.float32:
            x = x.to(torch.get_autocast_dtype("cpu"))
        run = nn.Module.__call__ if layers_obstacle(x.device, x.dtype) else _on_kernels
        results = (
            weighted(through_layers(branch.layers, x, run), branch.sinks[0], factors) for branch in self.branches
        )
        return reduce(torch.add, results)


def _on_kernels(layer: Layer, x: Tensor) -> Tensor:
    height, width = (side - side % 2 * layer.pools for side in x.shape[2:])  # a pool drops an odd row or column
    if len(x) * (height >> layer.pools) * (width >> layer.pools) < 2:  # BN has no statistics, and may say so
        return layer(x)
    *earlier, conv = layer.conv if isinstance(layer.conv, nn.Sequential) else [layer.conv]
    for module in earlier:
        x = module(x)
    if _suits_kernels(conv, x):
        x = Convolve.apply(
            x, conv.effective_weight() if isinstance(conv, CircularConv2d) else conv.weight, (height, width)
        )
    else:
        x = conv(x)
    return Activate.apply(x, layer.norm.weight, layer.norm.bias, layer.norm, layer.pools)


def _suits_kernels(conv: nn.Module, x: Tensor) -> bool:
    if x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported():  # PyTorch uses the matrix units, and we do not
        return False
    if not isinstance(conv, nn.Conv2d) or x.shape[1] != conv.in_channels:  # PyTorch then says what is wrong
        return False
    if len(x) < _TILE_IMAGES and not torch.is_grad_enabled():
        return False
    return conv.in_channels % elements_in_a_word(x) == conv.out_channels % elements_in_a_word(x) == 0
