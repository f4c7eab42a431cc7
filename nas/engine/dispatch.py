"""Hands each cell's or block's plan to a back end."""

from typing import Any

import torch
from torch import Tensor, nn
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
        if module not in self.plans:
            self.plans[module] = module.plan()
            self.hooks[module] = HookWatch(_never_called(self.plans[module]))
        if self.hooks[module].finds_any():
            return module(*given)
        *inputs, argument = given
        through_stored_statistics = not module.training and torch.is_grad_enabled()  # the kernels lack that gradient
        lowered_by_caller = self.backend == "cpp" and inputs[-1].dtype.itemsize < 4  # under an autocast of their own
        backend = "torch" if through_stored_statistics or lowered_by_caller else self.backend
        return self._runner(module, backend, argument)(inputs, Factors.of(argument))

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


def _never_called(plan: Plan) -> set[nn.Module]:
    """Every back end calls an op that declares no structure. Of the other modules, it may only read the weights."""
    called = (module for branch in plan.branches if branch.chain is None for module in branch.module.modules())
    return set(plan.module.modules()).difference(called)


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
