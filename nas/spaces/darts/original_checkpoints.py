"""Weights saved by the training scripts of DARTS, PC-DARTS and the circular-kernel paper."""

import argparse
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nas.errors import InputError
from nas.layers import LAYOUTS, CircularConv2d, interpolation_matrix
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.skeleton import STEM_MULTIPLIER, Dimensions

Weights = dict[str, Tensor]

_MATRIX = "w_transform_matrix"
_BLOCK = re.compile(r"(stem\d?|classifier|cells\.\d+\.(?:preprocess[01]|_ops\.\d+))\.(?:(.*)\.)?(\w+)")
_OUR_NAMES = {"stem": "stem.first", "stem0": "stem.first", "stem1": "stem.second"}


class _Ignored:
    """Stands in for the NumPy values and argument lists beside the weights, so that none of their code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_IGNORED = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "genotypes.Genotype", "builtins.range"),
]


def read_weights(path: Path) -> Weights:
    """The network's tensors, without the auxiliary head."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint file {path}.")
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *((_Ignored, name) for name in _IGNORED)]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a broken pickle can raise anything
        asked = re.search(r"GLOBAL (\S+)", str(error))
        reason = f"it asks to run {asked[1]}" if asked else "it is damaged, or is not a PyTorch file of tensors"
        raise InputError(
            f"Cannot read {path}: {reason}. Save the weights as torch.save(model.state_dict(), FILE)."
        ) from None
    for key in ("state_dict", "model", "model_state_dict", "net"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    entries = content.items() if isinstance(content, Mapping) else ()
    tensors = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in entries if isinstance(value, Tensor)
    }
    if any(key.count("._ops.") > 1 for key in tensors):
        raise InputError(f"{path} holds a search's supernet, not a trained network. Retrain its cell with `nas train`.")
    # Profilers leave their counters in the state dict.
    unused = re.compile(r"^auxiliary_head\.|(^|\.)(num_batches_tracked|total_ops|total_params)$")
    return {key: value for key, value in tensors.items() if not unused.search(key)}


def read_dimensions(weights: Weights, path: Path) -> Dimensions:
    first, width, classifier = (
        weights.get("stem.0.weight", weights.get("stem0.0.weight")),
        weights.get("cells.0.preprocess1.op.1.weight"),
        weights.get("classifier.weight"),
    )
    if (
        first is None
        or width is None
        or classifier is None
        or (first.dim(), width.dim(), classifier.dim()) != (4, 4, 2)
    ):
        raise InputError(f"{path} does not hold a DARTS-family network: it lacks the stem, cell 0 or the classifier.")
    stem = "large" if "stem0.0.weight" in weights else "small"
    if stem == "small" and len(first) != STEM_MULTIPLIER * len(width):
        raise InputError(
            f"{path} has a stem of {len(first)} channels, not {STEM_MULTIPLIER} times its cells' {len(width)}."
        )
    cells = len({key.split(".")[1] for key in weights if key.startswith("cells.")})
    return Dimensions(len(width), cells, stem, len(classifier), first.shape[1], _circular_layout(weights, path))


def _circular_layout(weights: Weights, path: Path) -> str:
    def fits(matrix: Tensor, layout: str) -> bool:
        sizes = [size for size in (3, 5, 7) if matrix.shape == (size**2, size**2)]
        return any(torch.allclose(matrix.double(), interpolation_matrix(size, layout), atol=2e-3) for size in sizes)

    matrices = [value for key, value in weights.items() if key.endswith(_MATRIX)]
    for layout in LAYOUTS:
        if all(fits(matrix, layout) for matrix in matrices):
            return layout
    raise InputError(f"The circular kernels in {path} have sample points of neither the even nor the radial layout.")


def fill_network(network: DerivedNetwork, weights: Weights, path: Path) -> None:
    """The scripts' names differ from ours, but each block has the same layers in the same order."""
    blocks: dict[str, dict[str, Weights]] = defaultdict(lambda: defaultdict(dict))
    for key, value in weights.items():
        if not (match := _BLOCK.fullmatch(key)):
            raise InputError(f"{path} has the tensor '{key}', which no DARTS-family network has.")
        name = _OUR_NAMES.get(match[1], match[1].replace("preprocess", "pre").replace("_ops", "ops"))
        blocks[name][match[2] or ""][match[3]] = value

    ours: dict[str, list[nn.Module]] = defaultdict(list)
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
            block = re.match(r"stem\.\w+|classifier|cells\.\d+\.(pre[01]|ops\.\d+)", name)
            assert block is not None
            ours[block[0]].append(module)

    for name in dict.fromkeys([*ours, *blocks]):
        layers = [blocks[name][layer] for layer in sorted(blocks[name], key=lambda layer: (layer == "bn", layer))]
        needed = [_shapes(module) for module in ours[name]]
        found = [{key: value.shape for key, value in layer.items()} for layer in layers]
        if needed != found:
            raise InputError(
                f"The genotype does not fit {path}: at {name} it needs {_describe(needed)}, "
                f"and the checkpoint has {_describe(found)}. "
                "Pass the genotype that these weights were trained with."
            )
        for module, layer in zip(ours[name], layers, strict=True):
            module.load_state_dict(module.state_dict() | {key: value for key, value in layer.items() if key != _MATRIX})


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    shapes = {key: value.shape for key, value in module.state_dict().items() if key != "num_batches_tracked"}
    return shapes | ({_MATRIX: module.interpolation.shape} if isinstance(module, CircularConv2d) else {})


def _describe(layers: list[dict[str, torch.Size]]) -> str:
    parts = [
        ("circular " if _MATRIX in layer else "") + "×".join(map(str, layer.get("weight", "?"))) for layer in layers
    ]
    return f"weights of {', '.join(parts)}" if parts else "no weights"
