"""A stage's filters and pointwise matrix as tensors, through which gradients reach the modules' weights."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.layers import CircularConv2d
from nas.ops.structure import KernelStage


class StageWeights:
    """Keeps the stages' constants on their device, so that a pass copies nothing from the host."""

    def __init__(self, stages: Sequence[KernelStage]) -> None:
        self.fixed = {
            stage: torch.from_numpy(stage.fixed_filters).to(stage.pointwise[0].weight)
            for stage in stages
            if stage.fixed_filters is not None
        }
        self.places = {
            stage: torch.from_numpy(stage.places + 1).flatten().to(stage.pointwise[0].weight.device)
            for stage in stages
            if stage.places is not None
        }

    def filters(self, stages: Sequence[KernelStage]) -> list[Tensor]:
        """Of stages that have some. Circular ones of one shape take B in a single product."""
        filters = [self.fixed[stage] if stage.spatial is None else stage.spatial.weight for stage in stages]
        groups: dict[tuple, tuple[Tensor, list[int]]] = {}
        for index, stage in enumerate(stages):
            if isinstance(layer := stage.spatial, CircularConv2d):
                key = layer.layout, stage.kernel, stage.fan_in
                groups.setdefault(key, (layer.interpolation, []))[1].append(index)
        for matrix, indices in groups.values():
            joined = torch.cat([filters[index] for index in indices])
            with nullcontext() if joined.is_meta else torch.autocast(joined.device.type, enabled=False):
                product = (joined.view(-1, len(matrix)) @ matrix).view_as(joined)
            for index, piece in zip(indices, product.split([stages[i].filters for i in indices]), strict=True):
                filters[index] = piece
        return filters

    def matrix(self, stage: KernelStage) -> Tensor:
        """As (out_channels, filters, 1, 1)."""
        if stage.places is None:
            return stage.pointwise[0].weight
        weights = [conv.weight.flatten() for conv in stage.pointwise]
        after_a_zero = F.pad(weights[0] if len(weights) == 1 else torch.cat(weights), (1, 0))
        return after_a_zero.index_select(0, self.places[stage]).view(*stage.places.shape, 1, 1)


def has_filters(stage: KernelStage) -> bool:
    return stage.spatial is not None or stage.fixed_filters is not None
