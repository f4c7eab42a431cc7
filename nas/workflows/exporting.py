"""`nas export`."""

import json
import logging
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

import nas
from nas.common.files import PathLike, write_atomically, writing_output
from nas.common.formats import EXPORT
from nas.config import DataConfig
from nas.data.decoding import CENTRE_SHARE, Decoder
from nas.errors import InputError, suggest
from nas.layers.tracing import as_onnx, check_onnx, traced
from nas.spaces.families import space_of
from nas.store.outputs import output_file
from nas.store.run_folder import RunFolder
from nas.training.stored import load_model, trained_setup

log = logging.getLogger("nas")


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
    if format == "onnx":
        check_onnx("ONNX export")
    network = load_model(run)
    if folder.config().data.transformed:
        log.warning("This run's images went through a transform of your own. Apply it before the stored preprocessing.")
    example = torch.zeros(2, *space_of(folder.config()).task.input_shape)
    content = _WRITERS[format](network, example, json.dumps(_description(folder)))
    with writing_output():
        write_atomically(path, content)
    return path


def _description(folder: RunFolder) -> dict[str, Any]:
    config, genotype = trained_setup(folder)
    about = {"nas": nas.__version__, "classes": folder.classes(), "preprocessing": _preprocessing(config.data)}
    model = config.model.model_dump(mode="json", exclude={"genotype"})
    return EXPORT.stamped(about | {"model": model, "genotype": genotype and genotype.to_dict()})


def _preprocessing(data: DataConfig) -> dict[str, Any]:
    """The network's input is (values × scale − mean) / std, so the start of a range is part of the mean."""
    low, high = (0, 255) if isinstance(data.range, str) else data.range
    assert data.mean is not None
    return {
        "background": Decoder.of(data).background,
        "centre_crop": CENTRE_SHARE if data.crop == "resized" else None,
        "image_size": data.image_size,
        "interpolation": "bilinear",
        "antialias": True,
        "jpeg_draft": True,  # a large JPEG is decoded at a half, a quarter or an eighth of its size
        "channels": data.channels,
        "scale": 1 / (high - low),
        "mean": [mean + low / (high - low) for mean in data.mean],
        "std": data.std,
        "range": data.range,
        "pages": data.pages,
        "transformed": bool(data.transformed),
    }


def _as_pt2(network: nn.Module, example: Tensor, description: str) -> bytes:
    buffer = BytesIO()
    torch.export.save(traced(network, example), buffer, extra_files={"nas": description})
    return buffer.getvalue()


def _as_safetensors(network: nn.Module, example: Tensor, description: str) -> bytes:
    # Copies, since safetensors refuses tied weights.
    tensors = {name: tensor.contiguous().clone() for name, tensor in network.state_dict().items()}
    return save(tensors, {"nas": description})


_WRITERS = {"onnx": as_onnx, "pt2": _as_pt2, "safetensors": _as_safetensors}
