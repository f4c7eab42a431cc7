"""A network as a graph, for other runtimes."""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

from nas.errors import InputError


def check_onnx(purpose: str, *more: str) -> None:
    if missing := [name for name in ("onnx", "onnxscript", *more) if not find_spec(name)]:
        raise InputError(f"{purpose} needs more packages: pip install {' '.join(missing)}")


def traced(network: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    """For any number of images. An example of one image would be taken as fixed."""
    try:
        return torch.export.export(network, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    except RuntimeError as error:  # in a user's own network or op
        raise InputError(
            f"torch.export cannot trace this network for any number of images: {str(error).partition(chr(10))[0]} "
            "In `forward`, write x.shape[0] for len(x), and do not branch on values. Or export as safetensors."
        ) from error


def as_onnx(network: nn.Module, example: Tensor, description: str = "") -> bytes:
    program = torch.onnx.export(
        traced(network, example),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["nas"] = description
    return program.model_proto.SerializeToString()
