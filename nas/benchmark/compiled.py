"""The best that PyTorch alone offers: the plain modules, channels-last, under `torch.compile`."""

import torch
from torch import Tensor, nn

from nas.benchmark.baseline import Pair, TextbookSearch
from nas.ops.plan import Fusible
from nas.runtime.gradients import frozen
from nas.spaces.base import Space
from nas.spaces.darts.supernet import SearchCell
from nas.spaces.mixed_edges import MixedOp


def compile_network(network: nn.Module) -> None:
    """Block by block, so that equal blocks share their code. A supernet's thousand convolutions are not one graph."""
    torch._dynamo.config.recompile_limit = 64  # one for each shape, or the rest would silently run eagerly
    network.to(memory_format=torch.channels_last)
    for edge in network.modules():
        if isinstance(edge, MixedOp) and edge.divisor > 1:  # its shuffle would hand on channels-first tensors
            edge.register_forward_hook(_keep_channels_last)
    blocks = [network.get_submodule("stem")]
    for cell in (module for module in network.modules() if isinstance(module, Fusible)):
        blocks += [cell.pre0, cell.pre1, *cell.edges] if isinstance(cell, SearchCell) else [cell]
    for block in blocks:
        block.compile(dynamic=False)


def _keep_channels_last(module: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
    return output.contiguous(memory_format=torch.channels_last)


class CompiledSearch(TextbookSearch):
    """It also spares a first-order update of the architecture the weights' gradients."""

    def __init__(self, space: Space, device: torch.device) -> None:
        super().__init__(space, device)
        compile_network(self.network)

    def update_architecture(self, training: Pair, held_out: Pair) -> None:
        with frozen(self.weights.tensors if self.settings.order == 1 else ()):
            super().update_architecture(training, held_out)
