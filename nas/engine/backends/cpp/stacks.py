"""A program's weights in a few tensors. A supernet's cell has hundreds, and each would cost Python and autograd."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.layers import CircularConv2d
from nas.ops.structure import KernelStage

_LARGEST_STACKED = 4096  # weights of one stage: beyond this, the copy costs more than it saves


class Stack(NamedTuple):
    field: str  # of `Weights` in stage.h
    rows: list[int]  # the stages, in the order in which their weights lie in the tensor
    tensor: Callable[[], Tensor]  # through which gradients reach the modules' weights


def stacks_of(stages: Sequence[KernelStage]) -> list[Stack]:
    groups: dict[tuple[str, Hashable], list[int]] = {}
    for row, stage in enumerate(stages):
        for field, size, form in _forms(stage):
            groups.setdefault((field, (size, form) if size <= _LARGEST_STACKED else row), []).append(row)
    return [Stack(field, rows, _maker(field, [stages[row] for row in rows])) for (field, _), rows in groups.items()]


def _forms(stage: KernelStage) -> Iterator[tuple[str, int, Hashable]]:
    """For each of its fields: the size, and all else that must be equal within a stack."""
    if (layer := stage.spatial) is not None:
        yield "spatial", layer.weight.numel(), (layer.weight.shape, isinstance(layer, CircularConv2d) and layer.layout)
    elif stage.fixed_filters is not None:
        yield "spatial", stage.fixed_filters.size, None
    if stage.pointwise:
        shapes = tuple(conv.weight.shape for conv in stage.pointwise)
        places = None if stage.places is None else stage.places.tobytes()
        yield "pointwise", stage.out_channels * stage.filters, (shapes, places)
    if stage.norm is not None and stage.norm.affine:
        yield "scale", stage.out_channels, None
        yield "shift", stage.out_channels, None


def _maker(field: str, stages: list[KernelStage]) -> Callable[[], Tensor]:
    first = stages[0]
    if field in ("scale", "shift"):
        return partial(_stacked, [stage.norm for stage in stages], "weight" if field == "scale" else "bias")
    if field == "pointwise":
        parts = list(zip(*(stage.pointwise for stage in stages), strict=True))
        if first.places is None:
            return partial(_stacked, parts[0])
        return partial(_with_zeros, parts, torch.from_numpy(first.places + 1).flatten())
    if first.spatial is None:
        fixed = torch.cat([torch.tensor(stage.fixed_filters).flatten() for stage in stages])
        return fixed.to(first.pointwise[0].weight.dtype).detach
    return partial(_circular if isinstance(first.spatial, CircularConv2d) else _stacked, [s.spatial for s in stages])


def _stacked(modules: Sequence[Any], name: str = "weight") -> Tensor:
    tensors = [getattr(module, name) for module in modules]
    return (tensors[0] if len(tensors) == 1 else torch.cat(tensors)).contiguous()


def _circular(layers: Sequence[Any]) -> Tensor:
    matrix = layers[0].interpolation
    with torch.autocast("cpu", enabled=False):
        return _stacked(layers).view(-1, len(matrix)) @ matrix


def _with_zeros(parts: Sequence[Sequence[nn.Module]], places: Tensor) -> Tensor:
    """`places` count through a zero, and then through a stage's weights in each of the parts."""
    weights = torch.cat([_stacked(convs).view(len(convs), -1) for convs in parts], dim=1)
    return F.pad(weights, (1, 0)).index_select(1, places)
