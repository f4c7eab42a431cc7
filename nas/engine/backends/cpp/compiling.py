"""Building the CPU kernels: with the system's compiler, or else with Zig's, if pip has installed that."""

import logging
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

log = logging.getLogger("nas")

SOURCES = Path(__file__).parent
_ZIG_REQUIREMENT = "ziglang>=0.17,<0.18"  # the `zig` extra
_INSTRUCTION_SETS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512vl", "-mavx512dq"],
}

_TYPES = {
    torch.float64: ["-DREAL=double"],
    torch.float32: ["-DREAL=float"],
    torch.bfloat16: ["-DREAL=float", "-DBFLOAT16", "-mavx512bw", "-mavx512bf16"],
}


class BuildFailed(Exception):
    """The message is the first line of each compiler's complaint."""


def system_compiler() -> str:
    return os.environ.get("CXX") or "c++"


def compiler_flags(dtype: torch.dtype) -> list[str]:
    """For the instruction set that PyTorch uses, which ATEN_CPU_CAPABILITY can lower."""
    instructions = _INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), [])
    return ["-std=c++17", "-O2", "-fPIC", "-ffp-contract=fast", "-fno-math-errno", *_TYPES[dtype], *instructions]


def build_library(source: Path, flags: list[str], library: Path) -> None:
    """`library` lies in a scratch folder, where the compilers may leave other files."""
    complaints = []
    for build in (_with_system_compiler, _with_zig) if find_spec("ziglang") else (_with_system_compiler,):
        try:
            return build(source, flags, library)
        except subprocess.CalledProcessError as error:
            complaints.append(error.stderr.strip().partition("\n")[0])
        except (OSError, ValueError) as error:
            complaints.append(str(error))
    raise BuildFailed("; ".join(complaints))


def how_to_get_a_compiler() -> str:
    if sys.platform == "darwin":
        return "Run `xcode-select --install`, or name a C++17 compiler in CXX"
    if sys.platform == "linux" and not find_spec("ziglang"):
        # This very Python, since the `pip` on PATH may be another environment's.
        command = shlex.join([sys.executable, "-m", "pip", "install", _ZIG_REQUIREMENT])
        return f"Run `{command}` (400 MB), install a C++17 compiler, or name one in CXX"
    return "Install a C++17 compiler, or name one in CXX"


def _with_system_compiler(source: Path, flags: list[str], library: Path) -> None:
    _run([*shlex.split(system_compiler()), *flags, "-shared", source], library)


def _with_zig(source: Path, flags: list[str], library: Path) -> None:
    """Linked without libraries, which Zig would first spend minutes building. The process has libc already."""
    log.info(f"'{system_compiler()}' is missing or failed, so Zig builds the CPU kernels.")
    zig, compiled = [sys.executable, "-P", "-m", "ziglang"], library.with_suffix(".o")
    # Zig would otherwise build for this very processor, and a cluster's machines share their cache.
    options = ["-mcpu=baseline", "-g0", "-fno-exceptions", "-include", SOURCES / "standalone.h"]
    _run([*zig, "c++", *options, *flags, "-c", source], compiled)
    _run([*zig, "cc", "-shared", "-nostdlib", compiled], library)


def _run(command: list, output: Path) -> None:
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(output.parent))
    subprocess.run(
        [*command, "-o", output], env=os.environ | caches, check=True, capture_output=True, text=True, errors="replace"
    )
