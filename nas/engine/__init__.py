"""Ways to compute a cell. They give the same function on the same modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nas.engine.banks import BankedSearchCell
from nas.engine.native.cells import NativeDerivedCell, NativeSearchCell
from nas.engine.native.library import kernels
from nas.models.derived import DerivedCell
from nas.models.skeleton import Cell, Engine, plain_engine
from nas.models.supernet import SearchCell

__all__ = ["FusedEngine", "build_engine"]


class FusedEngine:
    """Works by source node: in compiled kernels on the CPU, and in banks of PyTorch operators elsewhere.

    It plans each cell at first sight, so the network must stay on its device and in its type.
    """

    def __init__(self) -> None:
        self.routes: dict[tuple[Cell, bool], Callable[[Tensor, Tensor, Any], Tensor]] = {}

    def __call__(self, cell: Cell, older: Tensor, newer: Tensor, argument: Any) -> Tensor:
        native = (
            newer.is_cpu and cell.training and not torch.is_autocast_enabled("cpu") and kernels(newer.dtype) is not None
        )
        if (cell, native) not in self.routes:
            self.routes[cell, native] = _route(cell, native)
        return self.routes[cell, native](older, newer, argument)


def _route(cell: Cell, native: bool) -> Callable[[Tensor, Tensor, Any], Tensor]:
    if isinstance(cell, SearchCell):
        return NativeSearchCell(cell) if native else BankedSearchCell(cell)
    if native and isinstance(cell, DerivedCell):
        return NativeDerivedCell(cell)

    def channels_last(older: Tensor, newer: Tensor, keep: Tensor | None) -> Tensor:
        return cell(*(x.contiguous(memory_format=torch.channels_last) for x in (older, newer)), keep)

    return channels_last


def build_engine(name: str, recompute: bool = False) -> Engine:
    """`recompute` keeps only each cell's inputs, and runs the cell again in the backward pass."""
    engine: Engine = FusedEngine() if name == "fused" else plain_engine
    if not recompute:
        return engine
    return lambda *arguments: checkpoint(engine, *arguments, use_reentrant=False)
