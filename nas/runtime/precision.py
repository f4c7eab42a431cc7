"""The type that passes compute in, and the loss scaling that float16 needs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nas.errors import InputError
from nas.store.checkpoints import LOSS_SCALE

_FIRST_SCALE, _LEAST_SCALE = 2.0**16, 2.0**-8
_STEPS_BEFORE_DOUBLING = 2000
_FIRST_FAST_FLOAT16 = 7, 0


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return getattr(torch, "float32" if name == "auto" else name)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bfloat16" and not has_bfloat16:
        raise InputError("runtime.precision is bfloat16, which this card lacks. Set it to auto.")
    if name != "auto":
        return getattr(torch, name)
    if has_bfloat16:
        return torch.bfloat16
    return torch.float16 if torch.cuda.get_device_capability(device) >= _FIRST_FAST_FLOAT16 else torch.float32


def has_fast_bfloat16() -> bool:
    """Of this CPU."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def precision_name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")


class LossScale:
    """Multiplies the loss, so that small gradients survive float16. It follows the rule of `torch.amp.GradScaler`.

    That class needs an `Optimizer` and `.grad`, and holds its state outside a checkpoint's tensors.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), _FIRST_SCALE, device=device)
        self.calm_steps = torch.zeros((), dtype=torch.int64, device=device)

    def review(self, gradient: Tensor) -> dict[str, Any]:
        """Adjusts the scale. Returns the arguments with which an optimiser skips a gradient that overflowed."""
        # At the least scale the fault is not the scale's. It reaches the weights, where the run reports it.
        overflowed = ~gradient.isfinite().all() & (self.value > _LEAST_SCALE)
        self.calm_steps.add_(1).mul_(~overflowed)
        doubling = self.calm_steps == _STEPS_BEFORE_DOUBLING
        self.value.mul_(torch.where(overflowed, 0.5, doubling + 1.0))
        self.calm_steps.mul_(~doubling)
        return {"fused": True, "found_inf": overflowed.float()}

    def state(self) -> dict[str, Tensor]:
        return {f"{LOSS_SCALE}value": self.value, f"{LOSS_SCALE}calm_steps": self.calm_steps}


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Turns off TF32, whose 10 bits would drown a finite difference."""
    with ExitStack() as undo:
        if device.type == "cuda":
            for backend in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):  # type: ignore[attr-defined]
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield
