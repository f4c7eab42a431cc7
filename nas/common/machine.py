"""The cores and the memory that this process may use, which in a container or a job are not the machine's."""

import ctypes
import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GROUPS, _MEMBERSHIP, _SHARED_MEMORY = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/dev/shm")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(time / period) for time, period in quotas)])


def usable_bytes() -> int:
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def shared_bytes() -> int:
    """What is free for the tensors that processes hand each other."""
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else usable_bytes()


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in those files, of each control group above this process that sets them."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 names none
            continue
        for folder in (inner := Path(group.lstrip("/")), *inner.parents):
            with suppress(OSError, ValueError):  # no limit is no file, "max" or -1
                texts = [(_GROUPS / controllers / folder / name).read_text() for name in files]
                if min(numbers := [int(word) for text in texts for word in text.split()]) > 0:
                    yield numbers


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and each step would pay to fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, most_mappings = -1, -3, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        if not mallopt(mmap_threshold, 2**31 - 1):  # up to 2.34, it refuses more than 32 MB
            mallopt(most_mappings, 0)


def release_freed_memory() -> None:
    """glibc keeps what lies between the blocks that are still in use: 200 MB, after listing a million files."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
