"""Loads the CPU kernels, which are compiled on first use and kept in the user's cache."""

import ctypes
import hashlib
import os
import platform
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from nas.common.files import cache_folder
from nas.common.machine import keep_freed_memory
from nas.engine.backends.cpp.compiling import (
    SOURCES,
    BuildFailed,
    build_library,
    compiler_flags,
    how_to_get_a_compiler,
    system_compiler,
)

SWITCHED_OFF = "NAS_CPU_KERNELS is 0"

CELLS, LAYERS = SOURCES / "program.cpp", SOURCES / "layers" / "layers.cpp"  # each is built when it is first needed

_TEAM = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # the fields of `Team` in team.h


def obstacle(device: torch.device, precision: torch.dtype) -> str | None:
    return _obstacle(device, precision, CELLS, has_half=False)


def layers_obstacle(device: torch.device, precision: torch.dtype) -> str | None:
    return _obstacle(device, precision, LAYERS, has_half=precision == torch.bfloat16 and layers_have_bfloat16())


def layers_have_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def kernels(dtype: torch.dtype, source: Path = CELLS) -> ctypes.CDLL:
    library = _load(source, dtype, system_compiler())
    assert not isinstance(library, str), library
    return library


def _obstacle(device: torch.device, precision: torch.dtype, source: Path, has_half: bool) -> str | None:
    if device.type != "cpu":
        return "it runs on the CPU only"
    if precision.itemsize < 4 and not has_half:
        return "it has no half precision"
    if os.environ.get("NAS_CPU_KERNELS") == "0":
        return SWITCHED_OFF
    library = _load(source, precision, system_compiler())
    return library if isinstance(library, str) else None


@cache
def _load(source: Path, dtype: torch.dtype, compiler: str) -> ctypes.CDLL | str:
    """The library, or why there is none."""
    keep_freed_memory()
    flags = compiler_flags(dtype)
    sources = [path.read_bytes() for path in (source, *sorted({*SOURCES.glob("*.h"), *source.parent.glob("*.h")}))]
    recipe = repr((compiler, shutil.which(compiler), flags, sources, platform.machine(), platform.libc_ver()))
    name = f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        try:
            return _compile_and_open(source, flags, cache_folder() / name)
        except OSError:  # a read-only home, as in many containers
            with tempfile.TemporaryDirectory() as scratch:
                return _compile_and_open(source, flags, Path(scratch) / name)
    except (OSError, BuildFailed) as error:
        return f"its kernels could not be built ({error}). {how_to_get_a_compiler()}"


def _compile_and_open(source: Path, flags: list[str], path: Path) -> ctypes.CDLL:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # several ranks may compile at once
            built = Path(scratch) / path.name
            build_library(source, flags, built)
            built.replace(path)
    library = ctypes.CDLL(str(path))
    _share_threads(library)
    return library


def _share_threads(library: ctypes.CDLL) -> None:
    pytorch = ctypes.CDLL(torch._C.__file__)  # a symbol is looked up in its dependencies too
    with suppress(AttributeError):  # a PyTorch built without OpenMP
        team = (ctypes.c_void_p * len(_TEAM)).in_dll(library, "nas_team")
        team[:] = [ctypes.cast(getattr(pytorch, name), ctypes.c_void_p) for name in _TEAM]
