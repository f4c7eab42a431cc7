"""Hands each cell's plan to a back end."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nas.engine.backends import BACKENDS, Runner
from nas.ops.plan import Factors, plan_cell
from nas.spaces.darts.derived import DerivedCell
from nas.spaces.darts.skeleton import Engine, plain_engine
from nas.spaces.darts.supernet import SearchCell

PLAIN = "plain"  # in place of a back end: the modules' own forward passes


class FusedEngine:
    """It plans each cell at first sight, so the network must stay on its device and in its type."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.runners: dict[tuple[SearchCell | DerivedCell, str], Runner] = {}

    def __call__(self, cell: SearchCell | DerivedCell, older: Tensor, newer: Tensor, argument: Any) -> Tensor:
        through_stored_statistics = not cell.training and torch.is_grad_enabled()  # the kernels lack that gradient
        lowered_by_caller = self.backend == "cpp" and newer.dtype.itemsize < 4  # under an autocast of their own
        backend = "torch" if through_stored_statistics or lowered_by_caller else self.backend
        if (cell, backend) not in self.runners:
            self.runners[cell, backend] = BACKENDS[backend].runner(plan_cell(cell))
        return self.runners[cell, backend](older, newer, Factors.of(argument))


class Recomputing:
    """Keeps only each cell's inputs, and runs the cell again in the backward pass."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __call__(self, *arguments: Any) -> Tensor:
        return checkpoint(self._alone, *arguments, use_reentrant=False)

    def _alone(self, *arguments: Any) -> Tensor:
        return self.engine(*arguments).clone()  # the output may be a view that would keep the whole cell's memory


def build_engine(backend: str, recompute: bool = False) -> Engine:
    engine: Engine = plain_engine if backend == PLAIN else FusedEngine(backend)
    return Recomputing(engine) if recompute else engine
