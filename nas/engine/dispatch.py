"""Hands each cell's plan to a back end."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nas.engine.backends import BACKENDS, Runner
from nas.engine.plan import Factors, plan_cell
from nas.models.derived import DerivedCell
from nas.models.skeleton import Engine, plain_engine
from nas.models.supernet import SearchCell


class FusedEngine:
    """It plans each cell at first sight, so the network must stay on its device and in its type."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.runners: dict[tuple[SearchCell | DerivedCell, str], Runner] = {}

    def __call__(self, cell: SearchCell | DerivedCell, older: Tensor, newer: Tensor, argument: Any) -> Tensor:
        # The kernels have no backward pass through stored BN statistics.
        backend = self.backend if cell.training or not torch.is_grad_enabled() else "torch"
        if (cell, backend) not in self.runners:
            self.runners[cell, backend] = BACKENDS[backend].runner(plan_cell(cell))
        return self.runners[cell, backend](older, newer, Factors.of(argument))


def build_engine(name: str, backend: str, recompute: bool = False) -> Engine:
    """`recompute` keeps only each cell's inputs, and runs the cell again in the backward pass."""
    engine: Engine = FusedEngine(backend) if name == "fused" else plain_engine
    if not recompute:
        return engine

    def alone(*arguments: Any) -> Tensor:
        return engine(*arguments).clone()  # the output may be a view that would keep the whole cell's memory

    return lambda *arguments: checkpoint(alone, *arguments, use_reentrant=False)
