"""`nas export`."""

import json
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

import nas
from nas.data.decoding import CENTRE_SHARE
from nas.errors import InputError, suggest
from nas.files import PathLike, write_atomically, writing_output
from nas.models.building import input_shape
from nas.run_folder import RunFolder, output_file
from nas.training.stored import load_model, trained_setup


def export(run: PathLike, format: str | None = None, *, out: PathLike | None = None) -> Path:
    """Write the trained network as `onnx`, `pt2` (a `torch.export` program) or `safetensors`.

    It maps any number of normalised images to logits. JSON under the metadata key `nas` has the class names
    and the preprocessing. The format is by default the suffix of `out`, or `onnx`.
    """
    folder = RunFolder.existing(run)
    path = output_file(out or folder.path / "export", f"model.{format or 'onnx'}")
    suffix = path.suffix[1:]
    format = format or suffix
    if format not in _WRITERS:
        raise InputError(f"Cannot export as '{format}'. {suggest(format, _WRITERS)}")
    if suffix in _WRITERS and suffix != format:
        raise InputError(f"--format is {format}, but --out ends in .{suffix}. Make them agree.")
    if format == "onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX export needs two more packages: pip install onnx onnxscript")
    network = load_model(run)
    example = torch.zeros(2, *input_shape(folder.config()))  # a batch of 1 would be taken as fixed
    content = _WRITERS[format](network, example, json.dumps(_description(folder)))
    with writing_output():
        write_atomically(path, content)
    return path


def _description(folder: RunFolder) -> dict[str, Any]:
    config, genotype = trained_setup(folder)
    data = config.data
    return {
        "version": 1,
        "nas": nas.__version__,
        "classes": folder.classes(),
        "preprocessing": {
            "centre_crop": CENTRE_SHARE if data.crop == "resized" else None,
            "image_size": data.image_size,
            "interpolation": "bilinear",
            "channels": data.channels,
            "scale": 1 / 255,
            "mean": data.mean,
            "std": data.std,
        },
        "model": config.model.model_dump(exclude={"genotype"}),
        "genotype": genotype and genotype.to_dict(),
    }


def _program(network: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(network, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def _as_pt2(network: nn.Module, example: Tensor, description: str) -> bytes:
    buffer = BytesIO()
    torch.export.save(_program(network, example), buffer, extra_files={"nas": description})
    return buffer.getvalue()


def _as_onnx(network: nn.Module, example: Tensor, description: str) -> bytes:
    program = torch.onnx.export(
        _program(network, example),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["nas"] = description
    return program.model_proto.SerializeToString()


def _as_safetensors(network: nn.Module, example: Tensor, description: str) -> bytes:
    return save({name: tensor.contiguous() for name, tensor in network.state_dict().items()}, {"nas": description})


_WRITERS = {"onnx": _as_onnx, "pt2": _as_pt2, "safetensors": _as_safetensors}
