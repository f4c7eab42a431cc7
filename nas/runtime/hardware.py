"""The device, and the process-wide settings that a run needs."""

import logging
import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch

import nas
from nas.common.machine import shared_bytes, usable_bytes, usable_cores
from nas.config import Config, RuntimeConfig
from nas.engine.backends.triton import triton_version
from nas.errors import InputError, RunError
from nas.runtime.cards import card_count, driver_version, missing_code
from nas.runtime.ranks import launched_ranks

log = logging.getLogger("nas")

_STREAMS, _BATCHES_AHEAD = 2, 3  # a worker has two batches ready, and one that is on its way to the device
_WORKER_BYTES = 100 * 2**20  # allowed for what it does not share with its parent
_OPEN_SIZE = 224, 224  # the largest that a run takes from its data


def choose_device(name: str) -> torch.device:
    cards = card_count(name)
    if name == "cpu" or (name == "auto" and not cards):
        return torch.device("cpu")
    if launched_ranks() > 1 and ":" in name:
        raise InputError(f"device is {name}, but each rank needs its own card. Set device=cuda.")
    index = int(name.partition(":")[2] or (os.environ.get("LOCAL_RANK", "0") if launched_ranks() > 1 else 0))
    if index >= cards:
        raise InputError(
            f"device is {name}, which needs CUDA card {index}, but PyTorch sees {cards} card(s). "
            "Set device=cpu, or use fewer ranks."
        )
    if problem := missing_code(index):
        raise InputError(problem)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def workers_for(config: Config) -> int:
    """Each rank's loader processes: its share of the cores, as far as memory holds their batches."""
    if config.runtime.workers is not None:
        return config.runtime.workers
    data, neighbours = config.data, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    image = (
        (data.channels or 3) * math.prod(data.image_size or _OPEN_SIZE) * (4 if isinstance(data.range, tuple) else 1)
    )
    # A search reads two streams at once, and scoring reads one beside the training's.
    batches = _STREAMS * _BATCHES_AHEAD * image * max(config.search.batch_size, config.train.batch_size)
    batches = -(-batches // launched_ranks())
    by_cores = usable_cores() // neighbours
    by_memory = usable_bytes() // (2 * neighbours * (batches + _STREAMS * _WORKER_BYTES))
    by_shared_memory = shared_bytes() // (neighbours * batches)
    if data.image_size and by_shared_memory < min(by_cores, by_memory):
        _advise(by_shared_memory, math.ceil(neighbours * min(by_cores, by_memory) * batches / 2**30))
    return min(by_cores, by_memory, by_shared_memory)


@cache
def _advise(workers: int, gigabytes: int) -> None:
    log.info(
        f"/dev/shm holds the batches of only {workers} loader worker(s). If images stream, more of it "
        f"is faster: in a container, pass --shm-size={gigabytes}g."
    )


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where `getrusage` would start from the parent's size
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} thread(s)"


def software_versions(device: torch.device) -> dict[str, str]:
    versions = {"nas": nas.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    if triton := triton_version():
        versions["triton"] = triton
    if device.type == "cuda":
        versions |= {"driver": driver_version(), "cudnn": str(torch.backends.cudnn.version())}
    return versions


def seed_generators(seed: int, device: torch.device) -> None:
    """Far cheaper than `torch.manual_seed`, which visits every backend."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def tuned_for(settings: RuntimeConfig, device: torch.device) -> Iterator[None]:
    """Sets PyTorch up for a run, and leaves its settings and the caller's random state as they were."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else []))
        if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():  # it ignores a CPU quota
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(usable_cores())
        if device.type == "cuda":
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not settings.deterministic
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        yield


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "Out of memory. To keep the same batch, raise search.accumulation or train.accumulation, or set "
            "search.recompute=true. Or lower search.batch_size, train.batch_size, the channels or cells, "
            "data.image_size or data.memory_mb."
        ) from error
