"""A cell's weights as one vector, so that tables can hold offsets, which a replayed graph may keep."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nas.engine.weights import StageWeights, has_filters
from nas.ops.structure import KernelStage

ZERO, ONE = 0, 1  # the places of these two numbers


class WeightVector:
    def __init__(self, stages: Sequence[KernelStage]) -> None:
        self.stage_weights = StageWeights(stages)
        self.filtered = [stage for stage in stages if has_filters(stage)]
        self.constants = torch.arange(2).to(next(stage for stage in stages if stage.pointwise).pointwise[0].weight)
        self.others: list[tuple[nn.Module, str]] = []
        self.size = len(self.constants)
        self.taps = {stage: self._take(len(stage.gather) * stage.kernel**2) for stage in self.filtered}
        self.pointwise = {stage: self._add(stage.pointwise, "weight") for stage in stages if stage.pointwise}
        norms = {stage: [stage.norm] for stage in stages if stage.norm is not None and stage.norm.affine}
        self.scales = {stage: self._add(norm, "weight") for stage, norm in norms.items()}
        self.shifts = {stage: self._add(norm, "bias") for stage, norm in norms.items()}

    def __call__(self) -> Tensor:
        others = (getattr(module, name) for module, name in self.others)
        tensors = [self.constants, *self.stage_weights.filters(self.filtered), *others]
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def taps_of(self, stage: KernelStage) -> np.ndarray:
        """Where the K×K weights begin with which each entry of `stage.gather` is read."""
        entries = np.arange(len(stage.gather))
        return self.taps[stage] + entries * stage.kernel**2 if stage in self.taps else np.full_like(entries, ONE)

    def matrix(self, stage: KernelStage) -> np.ndarray:
        """The place of each entry of the pointwise matrix."""
        if stage.places is None:
            return self.pointwise[stage] + np.arange(stage.out_channels * stage.filters).reshape(-1, stage.filters)
        return np.where(stage.places < 0, ZERO, self.pointwise[stage] + stage.places)

    def _add(self, modules: Sequence[nn.Module], name: str) -> int:
        self.others += [(module, name) for module in modules]
        return self._take(sum(getattr(module, name).numel() for module in modules))

    def _take(self, size: int) -> int:
        self.size += size
        return self.size - size
