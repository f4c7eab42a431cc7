"""Cells on a CUDA card, or in Triton's interpreter: kernels, and the tables that drive them."""

import os
import shutil
from collections.abc import Callable, Sequence

import torch

from nas.engine.backends.triton.tiles import WIDEST_BLOCK
from nas.engine.splitting import with_segments_apart
from nas.ops.plan import Factors, Plan

OLDEST_CARD = 7, 5


def runner(plan: Plan, cublas: bool = False) -> Callable[[Sequence[torch.Tensor], Factors], torch.Tensor]:
    """`cublas` gives it the wide products, with separate passes for ReLU and BN around them."""
    from nas.engine.backends.triton.cells import TritonCell  # Triton may be missing

    return TritonCell(with_segments_apart(plan), cublas)


def has_wide_products(plan: Plan) -> bool:
    """Whether `cublas` can make a difference, on any card and in any type."""
    return any(max(stage.filters, stage.out_channels) > WIDEST_BLOCK for stage in plan.stages if stage.pointwise)


def obstacle(device: torch.device, precision: torch.dtype) -> str | None:
    if triton_version() is None:
        return "Triton cannot be imported; it comes with PyTorch's CUDA builds for Linux"
    if device.type != "cuda":
        if not is_interpreted():
            return "it needs a CUDA card, or TRITON_INTERPRET=1"
        return "Triton's interpreter computes bfloat16 wrongly" if precision == torch.bfloat16 else None
    if is_interpreted():
        return "TRITON_INTERPRET is set; unset it, or set device=cpu"
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_CARD:
        return "it needs an NVIDIA card of compute capability {}.{} or later".format(*OLDEST_CARD)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc, or name one in CC"
    return None


def triton_version() -> str | None:
    try:
        import triton
    except ImportError:
        return None
    return triton.__version__


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
