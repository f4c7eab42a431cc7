"""A network as a graph, for other runtimes."""

import io
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from nas.errors import InputError


def check_onnx(purpose: str, *more: str) -> None:
    if missing := [name for name in ("onnx", "onnxscript", *more) if not find_spec(name)]:
        raise InputError(f"{purpose} needs more packages: pip install {' '.join(missing)}")


def traced(network: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    """For any number of images. An example of one image would be taken as fixed."""
    try:
        program = torch.export.export(network, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    except Exception as error:  # in a user's own network or op
        raise InputError(
            f"torch.export cannot trace this network for any number of images: {str(error).partition(chr(10))[0]} "
            "In `forward`, write x.shape[0] for len(x), and do not branch on values. Or export as safetensors."
        ) from error
    for module in program.graph_module.modules():  # the branches of a `torch.cond` are graphs too
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it has this machine's paths, and lines of the user's code
    return program


def as_onnx(network: nn.Module, example: Tensor, description: str = "") -> bytes:
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["logits"], "dynamic_shapes": ({0: "batch"},)}
    try:
        with redirect_stdout(io.StringIO()):  # onnxscript 0.6 prints its progress among our results
            program = torch.onnx.export(traced(network, example), verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"ONNX cannot express this network: {str(cause).partition(chr(10))[0][:300].rstrip('.')}. "
            "Replace that operation, or stay with PyTorch: export as pt2, and time with search.latency_runtime=torch."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # the exporter's notes on where each came from
    program.model.metadata_props["nas"] = description
    return program.model_proto.SerializeToString()


def quickly_as_onnx(network: nn.Module, example: Tensor) -> bytes:
    """By PyTorch's older exporter, which is 15 times as fast. It is for estimates: the graph may differ a little."""
    graph: Any = io.BytesIO()
    names: dict[str, Any] = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": [0], "y": [0]}}
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, (example,), graph, dynamo=False, **names)
    except RuntimeError:  # it knows fewer operators
        return as_onnx(network, example)
    return graph.getvalue()
