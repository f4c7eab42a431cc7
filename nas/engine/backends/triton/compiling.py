"""Compiling the kernels for a named card, without one, to see what they would need of it."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from nas.engine.backends.triton.launching import OPTIONS, Launch


class Variant(NamedTuple):
    """What tells one compilation from another."""

    kernel: Any
    warps: int
    signature: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, launch: Launch, arguments: dict[str, Any]) -> "Variant":
        constants = {param.name: arguments[param.name] for param in launch.kernel.params if param.is_constexpr}
        types = {
            name: "constexpr" if name in constants else mangle_type(value) if isinstance(value, Tensor) else "i32"
            for name, value in arguments.items()
        }
        return cls(launch.kernel, launch.warps, tuple(types.items()), tuple(constants.items()))

    @property
    def name(self) -> str:
        shown = {key: " ".join(map(str, value)) if isinstance(value, tuple) else value for key, value in self.constants}
        settings = [self.signature[0][1].removeprefix("*"), *(f"{key}={value}" for key, value in shown.items())]
        return f"{self.kernel.__name__}({', '.join(settings)})"

    def compile(self, capability: int) -> Any:
        # As at a real launch, where every buffer is aligned.
        aligned = {(i,): [["tt.divisibility", 16]] for i, (_, kind) in enumerate(self.signature) if kind[0] == "*"}
        source = ASTSource(self.kernel, dict(self.signature), dict(self.constants), aligned)
        return triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS | {"num_warps": self.warps})

    def needs(self, capability: int) -> dict[str, Any]:
        compiled = self.compile(capability)
        report = _examined(compiled, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
        usage = {key: int(number) for key, number in re.findall(r"(\w+):(\d+)", report)}
        return {
            "name": self.name,
            "registers": usage["REG"],
            "spill_bytes": usage["STACK"] + usage["LOCAL"],
            "shared_bytes": compiled.metadata.shared + usage["SHARED"],
        }


def listing(compiled: Any) -> str:
    """A kernel's machine code, as text."""
    return _examined(compiled, triton.knobs.nvidia.nvdisasm.path, "--print-code")


def _examined(compiled: Any, *tool: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        return subprocess.run([*tool, path], capture_output=True, text=True, check=True).stdout
