"""The device, its precision, and the process-wide settings that a run needs."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from nas.config import Config
from nas.errors import InputError
from nas.runtime.ranks import launched_ranks

_MOST_WORKERS = 12


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if launched_ranks() > 1 and ":" in name:
        raise InputError(f"device is {name}, but each rank needs its own card. Set device=cuda.")
    index = int(name.partition(":")[2] or (os.environ.get("LOCAL_RANK", "0") if launched_ranks() > 1 else 0))
    if index >= cards:
        raise InputError(
            f"device is {name}, which needs CUDA card {index}, but PyTorch sees {cards} card(s). "
            "Set device=cpu, or use fewer ranks."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bfloat16" and device.type == "cuda" and not native:
        raise InputError("runtime.precision is bfloat16, which this card lacks. Set it to auto.")
    return precision == "bfloat16" or (precision == "auto" and native)


def loader_workers(requested: int | None) -> int:
    if requested is not None:
        return requested
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MOST_WORKERS)


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} thread(s)"


def seed_generators(seed: int, device: torch.device) -> None:
    """Far cheaper than `torch.manual_seed`, which visits every backend."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def tuned_for(config: Config, device: torch.device) -> Iterator[None]:
    """Sets PyTorch up for a run, and leaves its settings and the caller's random state as they were."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else []))
        if device.type == "cuda":
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not config.runtime.deterministic
        if config.runtime.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Turns off TF32, whose 10 bits would drown a finite difference."""
    with ExitStack() as undo:
        if device.type == "cuda":
            for backend in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):  # type: ignore[attr-defined]
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield
