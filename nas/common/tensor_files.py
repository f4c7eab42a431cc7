"""Tensors with a JSON header, as safetensors: atomic, versioned, and read without running code."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from nas.common.files import write_atomically
from nas.common.formats import CHECKPOINT, Format
from nas.errors import InputError


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any], format: Format = CHECKPOINT) -> None:
    # Copies, since the weights are views of one vector and safetensors refuses shared memory.
    separate = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(separate, metadata={"nas": json.dumps(format.stamped(facts))}))


def read_tensors(
    path: Path, prefix: str | None = "", format: Format = CHECKPOINT
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names start with `prefix`, without it (none for None), and the header."""

    def is_wanted(name: str) -> bool:
        return prefix is not None and name.startswith(prefix)

    try:
        with safe_open(path, framework="pt") as file:
            facts = json.loads((file.metadata() or {})["nas"])
            is_old = facts["version"] in range(1, format.version)  # a migration may need any of the tensors
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names if is_old or is_wanted(name)}
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged, or was not written by nas ({error}). Restore it from a copy.") from None
    facts = format.upgraded(facts | {"tensors": tensors}, path)
    tensors = facts.pop("tensors")
    return {name.removeprefix(prefix or ""): tensor for name, tensor in tensors.items() if is_wanted(name)}, facts
