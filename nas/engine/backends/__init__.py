"""The back ends by name. Each is a folder whose `runner` and `obstacle` are all that the rest sees."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor, device, dtype

from nas.engine.backends import cpp, torch, triton
from nas.ops.plan import Factors, Plan

Runner = Callable[[Sequence[Tensor], Factors], Tensor]  # a plan's output, from its inputs


class Backend(Protocol):
    def runner(self, plan: Plan) -> Runner: ...

    def obstacle(self, device: device, precision: dtype) -> str | None:
        """Why it cannot run there, if it cannot."""


BACKENDS: dict[str, Backend] = {"triton": triton, "cpp": cpp, "torch": torch}  # the likeliest to be fastest first

CUBLAS = "triton_cublas"  # `triton`, but for its wide products, which cuBLAS takes


def base_of(name: str) -> str:
    """The back end that a name stands for, or is a variant of."""
    return "triton" if name == CUBLAS else name


def runner(name: str, plan: Plan) -> Runner:
    if not (plan.suits_kernels or (plan.is_layered and name == "cpp")):
        return BACKENDS["torch"].runner(plan)
    return triton.runner(plan, cublas=True) if name == CUBLAS else BACKENDS[name].runner(plan)
