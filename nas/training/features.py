"""Each cell's or block's output, for a user's loss."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from nas.ops.plan import Engine, Fusible
from nas.spaces.base import Space


def blocks_to_hook(space: Space, network: nn.Module) -> list[nn.Module]:
    """None where an engine runs the cells, which a hook would take off the kernels."""
    if any(isinstance(module, Fusible) for module in network.modules()):
        return []
    return list(dict.fromkeys(space.blocks(network)))


@contextmanager
def recording(features: list[Tensor], engine: Engine, hooked: Sequence[nn.Module]) -> Iterator[Engine]:
    """A pass on the engine that this gives fills `features`."""

    def recording_engine(*given: Any) -> Tensor:
        features.append(engine(*given))
        return features[-1]

    def keep(block: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.dim() > 2:  # a classifier's has no positions
            features.append(output.clone())  # the next layer may work in place

    with ExitStack() as undo:
        for block in hooked:
            undo.enter_context(block.register_forward_hook(keep))
        yield recording_engine
