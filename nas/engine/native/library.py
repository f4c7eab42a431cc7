"""Compiles the CPU kernels on first use, and keeps the result in the user's cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

log = logging.getLogger("nas")

_SOURCES = Path(__file__).parent
_REAL_TYPES = {torch.float32: "float", torch.float64: "double"}


def kernels(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for this type, or None where they cannot be had."""
    if dtype not in _REAL_TYPES or os.environ.get("NAS_CPU_KERNELS") == "0":
        return None
    return _load(_REAL_TYPES[dtype], os.environ.get("CXX") or "c++")


@cache
def _load(real: str, compiler: str) -> ctypes.CDLL | None:
    flags = ["-std=c++17", "-O3", "-fopenmp", "-shared", "-fPIC", "-ffp-contract=fast", f"-DREAL={real}"]
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        flags += ["-mavx2", "-mfma"]
    _keep_freed_memory()
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    recipe = repr((compiler, flags, sources, platform.machine(), platform.libc_ver()))
    name = f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    command = [*shlex.split(compiler), *flags, str(_SOURCES / "program.cpp")]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "circular-nas"
    try:
        try:
            return _compile_and_open(command, folder / name)
        except OSError:  # a read-only home, as in many containers
            with tempfile.TemporaryDirectory() as scratch:
                return _compile_and_open(command, Path(scratch) / name)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.stderr.strip().partition("\n")[0] if isinstance(error, subprocess.CalledProcessError) else error
        log.warning(
            f"The CPU kernels could not be built ({reason}), so slower PyTorch operators stand in. "
            "They need a C++17 compiler with OpenMP: install g++, or name one in CXX."
        )
        return None


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and each step would pay to fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


def _compile_and_open(command: list[str], path: Path) -> ctypes.CDLL:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # several ranks may compile at once
            built = Path(scratch) / path.name
            subprocess.run([*command, "-o", str(built)], check=True, capture_output=True, text=True)
            built.replace(path)
    return ctypes.CDLL(str(path))
