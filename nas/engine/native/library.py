"""Loads the CPU kernels, which are compiled on first use and kept in the user's cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from nas.engine.native.compiling import SOURCES, BuildFailed, build_library, compiler_flags, system_compiler

log = logging.getLogger("nas")

_REAL_TYPES = {torch.float32: "float", torch.float64: "double"}
_TEAM = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # the fields of `Team` in team.h


def kernels(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for this type, or None where they cannot be had."""
    if dtype not in _REAL_TYPES or os.environ.get("NAS_CPU_KERNELS") == "0":
        return None
    return _load(_REAL_TYPES[dtype], system_compiler())


@cache
def _load(real: str, compiler: str) -> ctypes.CDLL | None:
    _keep_freed_memory()
    flags = compiler_flags(real)
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    recipe = repr((compiler, shutil.which(compiler), flags, sources, platform.machine(), platform.libc_ver()))
    name = f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "circular-nas"
    try:
        try:
            return _compile_and_open(flags, folder / name)
        except OSError:  # a read-only home, as in many containers
            with tempfile.TemporaryDirectory() as scratch:
                return _compile_and_open(flags, Path(scratch) / name)
    except (OSError, BuildFailed) as error:
        log.warning(
            f"The CPU kernels could not be built ({error}), so slower PyTorch operators stand in. "
            "Install a C++17 compiler, or name one in CXX."
        )
        return None


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and each step would pay to fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


def _compile_and_open(flags: list[str], path: Path) -> ctypes.CDLL:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # several ranks may compile at once
            built = Path(scratch) / path.name
            build_library(flags, built)
            built.replace(path)
    library = ctypes.CDLL(str(path))
    _share_threads(library)
    return library


def _share_threads(library: ctypes.CDLL) -> None:
    pytorch = ctypes.CDLL(torch._C.__file__)  # a symbol is looked up in its dependencies too
    with suppress(AttributeError):  # a PyTorch built without OpenMP
        team = (ctypes.c_void_p * len(_TEAM)).in_dll(library, "nas_team")
        team[:] = [ctypes.cast(getattr(pytorch, name), ctypes.c_void_p) for name in _TEAM]
