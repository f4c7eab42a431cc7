"""Tensors with a JSON header, as safetensors: atomic, versioned, checksummed, and read without running code."""

import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from nas.common.files import write_atomically
from nas.common.formats import CHECKPOINT, Format
from nas.errors import InputError


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any], format: Format = CHECKPOINT) -> None:
    # The weights are views of one vector, and safetensors refuses shared memory.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    separate = {
        name: tensor.detach().to("cpu", copy=users[tensor.untyped_storage().data_ptr()] > 1).contiguous()
        for name, tensor in tensors.items()
    }
    header = format.stamped(facts)
    header["checksums"] = {"header": _checksum_of_header(header), "tensors": _checksum_of_tensors(separate)}
    write_atomically(path, save(separate, metadata={"nas": json.dumps(header)}))


def read_tensors(
    path: Path, prefix: str | None = "", format: Format = CHECKPOINT
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names start with `prefix`, without it (none for None), and the header."""
    try:
        with safe_open(path, framework="pt") as file:
            facts = json.loads((file.metadata() or {})["nas"])
            is_old = facts["version"] in range(1, format.version)  # a migration may need any of the tensors
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names if is_old or prefix is not None}
        checksums = facts.pop("checksums", None)  # the first releases wrote none
        if checksums and facts["version"] in range(1, format.version + 1):
            if checksums["header"] != _checksum_of_header(facts):
                raise ValueError("its header does not match its checksum")
            if tensors and checksums["tensors"] != _checksum_of_tensors(tensors):
                raise ValueError("its tensors do not match their checksum")
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or was not written by nas ({error}). Restore it from a copy.") from None
    facts = format.upgraded(facts | {"tensors": tensors}, path)
    tensors = facts.pop("tensors")
    if prefix is None:
        return {}, facts
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}, facts


def _checksum_of_header(header: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(header).encode())


def _checksum_of_tensors(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
