"""The engine for a loop that we do not control. Each pass takes the kernels only if they can stand for the modules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from nas.engine.as_built import AsBuilt, Place, weight_places
from nas.engine.dispatch import PLAIN, FusedEngine
from nas.engine.double_backward import twice_differentiable
from nas.engine.hooked import HookWatch
from nas.ops.plan import Fusible, Mixing, Plan


class Setting(NamedTuple):
    """What a back end is chosen for."""

    device: torch.device
    dtype: torch.dtype  # of the weights
    precision: torch.dtype  # of the activations, which autocast lowers


ChooseBackend = Callable[[Setting, int], str]  # it also gets the size of the first batch


class GuardedEngine:
    """It follows the network through moves, copies and pickles."""

    def __init__(self, as_built: dict[Fusible, AsBuilt], choose: ChooseBackend) -> None:
        self.as_built, self.choose = as_built, choose
        self.backends: dict[Setting, str] = {}
        # Constants that were made in inference mode cannot serve a pass that learns.
        self.engines: dict[tuple[Setting, bool], FusedEngine] = {}

    @classmethod
    def of(cls, network: nn.Module, choose: ChooseBackend) -> "GuardedEngine":
        """`network` is as its space has built it."""
        plans = {cell: cell.plan() for cell in network.modules() if isinstance(cell, Fusible)}
        return cls(
            {cell: AsBuilt(plan) for cell, plan in plans.items() if plan.suits_kernels or plan.is_layered}, choose
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"backends": {}, "engines": {}}

    def __call__(self, cell: Fusible, *given: Any) -> Tensor:
        if _is_transformed() or (engine := self._engine(cell, given[-2])) is None:
            return cell(*given)
        if engine.backend_for(cell, given[-2]) in (PLAIN, "torch") or not torch.is_grad_enabled():
            return engine(cell, *given)
        plan, device = engine.plans[cell], given[-2].device
        if HookWatch(inner for module in plan.called for inner in module.modules()).finds_any():
            return cell(*given)  # what such a hook keeps must be part of the caller's graph
        before = _random_state(device) if plan.called else None
        output = engine(cell, *given)
        is_random = before is not None and not torch.equal(before, _random_state(device))
        return twice_differentiable(output, cell, given, self._weights(plan, given[-1]), is_random)

    def _engine(self, cell: Fusible, x: Tensor) -> FusedEngine | None:
        if type(x) is not Tensor or (kind := x.device.type) not in ("cpu", "cuda"):
            return None
        if (as_built := self.as_built.get(cell)) is None or not as_built.holds(x.device):
            return None
        if (dtype := as_built.dtype) not in (torch.float32, torch.float64):
            return None
        is_lowered = dtype == torch.float32 and torch.is_autocast_enabled(kind)
        setting = Setting(x.device, dtype, torch.get_autocast_dtype(kind) if is_lowered else dtype)
        if x.dtype != setting.precision or _is_too_small(x):
            return None
        if setting not in self.backends:
            self.backends[setting] = self.choose(setting, len(x))
        if self.backends[setting] == PLAIN:
            return None
        if (key := (setting, torch.is_inference_mode_enabled())) not in self.engines:
            self.engines[key] = FusedEngine(self.backends[setting])
        return self.engines[key]

    def _weights(self, plan: Plan, argument: Mixing | Tensor | None) -> list[Place]:
        """Only those that the pass reads: DistributedDataParallel tells the unused ones from the graph."""
        if isinstance(argument, Mixing) and argument.running is not None:
            running = plan.narrowed(argument.running, argument.ops.shape[1]).branches
            return weight_places(dict.fromkeys(inner for branch in running for inner in branch.module.modules()))
        called = dict.fromkeys(inner for module in plan.called for inner in module.modules())
        return [*self.as_built[plan.module].weights, *weight_places(called)]


def _is_transformed() -> bool:
    """Compilers, tracers and `torch.func` must see every operator."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def _is_too_small(x: Tensor) -> bool:
    """BN may meet one value, or none, in each channel."""
    return len(x) * -(-x.shape[2] // 2) * -(-x.shape[3] // 2) < 2


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
