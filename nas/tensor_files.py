"""Tensors with a JSON header, as safetensors: atomic, versioned, and read without running code."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from nas.errors import InputError
from nas.files import write_atomically

VERSION = 1


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    # Copies, since the weights are views of one vector and safetensors refuses shared memory.
    separate = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(separate, metadata={"nas": json.dumps({"version": VERSION, **facts})}))


def read_tensors(path: Path, prefix: str | None = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names start with `prefix`, without it (none for None), and the header."""
    try:
        with safe_open(path, framework="pt") as file:
            facts = json.loads((file.metadata() or {})["nas"])
            if facts["version"] != VERSION:
                raise InputError(f"{path} has format version {facts['version']}. Upgrade nas to read it.")
            names = file.keys()
            wanted = [name for name in names if prefix is not None and name.startswith(prefix)]
            return {name.removeprefix(prefix): file.get_tensor(name) for name in wanted}, facts
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged, or was not written by nas ({error}). Restore it from a copy.") from None
