"""Hands each cell's or block's plan to a back end."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nas.engine.backends import Runner, runner
from nas.engine.hooked import HookWatch
from nas.ops.plan import Engine, Factors, Fusible, Mixing, Plan, Running, plain_engine

PLAIN = "plain"  # in place of a back end: the modules' own forward passes


class FusedEngine:
    """It plans each module at first sight, so the network must stay on its device and in its type."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.runners: dict[tuple[Fusible, str], Runner] = {}
        # Where only some candidates run, they may change with each pass, so only the latest runner is kept.
        self.narrowed: dict[tuple[Fusible, str], tuple[Running, Runner]] = {}
        self.plans: dict[Fusible, Plan] = {}
        self.hooks: dict[Fusible, HookWatch] = {}

    def __call__(self, module: Fusible, *given: Any) -> Tensor:
        *inputs, argument = given
        if (backend := self.backend_for(module, inputs[-1])) == PLAIN:
            return module(*given)
        return self._runner(module, backend, argument)(inputs, Factors.of(argument))

    def backend_for(self, module: Fusible, x: Tensor) -> str:
        """The one that a pass with this last input takes."""
        if module not in self.plans:
            self.plans[module] = module.plan()
            self.hooks[module] = HookWatch(self.plans[module].never_called)
        if self.hooks[module].finds_any():
            return PLAIN
        if self.plans[module].is_layered:
            return self.backend
        # The kernels lack that gradient. A supernet stores no statistics.
        through_stored_statistics = not module.training and torch.is_grad_enabled() and self.plans[module].tracks
        lowered_by_caller = self.backend == "cpp" and x.dtype.itemsize < 4  # under an autocast of their own
        return "torch" if through_stored_statistics or lowered_by_caller else self.backend

    def _runner(self, module: Fusible, backend: str, argument: Mixing | Tensor | None) -> Runner:
        key = module, backend
        if not isinstance(argument, Mixing) or argument.running is None:
            if key not in self.runners:
                self.runners[key] = runner(backend, self.plans[module])
            return self.runners[key]
        if key not in self.narrowed or self.narrowed[key][0] != argument.running:
            plan = self.plans[module].narrowed(argument.running, argument.ops.shape[1])
            self.narrowed[key] = argument.running, runner(backend, plan)
        return self.narrowed[key][1]


class Recomputing:
    """Keeps only each cell's inputs, and runs the cell again in the backward pass."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __call__(self, *arguments: Any) -> Tensor:
        return checkpoint(self._alone, *arguments, use_reentrant=False)

    def _alone(self, *arguments: Any) -> Tensor:
        return self.engine(*arguments).clone()  # the output may be a view that would keep the whole cell's memory


def switch_backend(engine: Engine, backend: str) -> None:
    """For an engine that has one, to another that takes images in the same layout."""
    fused = engine.engine if isinstance(engine, Recomputing) else engine
    assert isinstance(fused, FusedEngine)
    fused.backend = backend


def build_engine(backend: str, recompute: bool = False) -> Engine:
    engine: Engine = plain_engine if backend == PLAIN else FusedEngine(backend)
    return Recomputing(engine) if recompute else engine
