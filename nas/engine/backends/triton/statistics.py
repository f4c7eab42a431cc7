"""A cell's BN statistics, each as one vector over all its channels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Placement

_OF_BATCH = ("means", "variances", "inverse_deviations", "gains", "offsets")


class Statistics:
    """A cell's norms come from one `OpContext`, so they are all of one kind."""

    def __init__(self, placement: Placement, training: bool) -> None:
        units = sorted(placement.units, key=lambda unit: unit.first_channel)
        self.norms: list[Any] = [unit.stage.norm for unit in units if unit.stage.norm is not None]
        self.widths = [norm.num_features for norm in self.norms]
        self.is_tracked = self.norms[0].track_running_stats
        self.of_batch = training or not self.is_tracked
        epsilons = [norm.eps for norm in self.norms for _ in range(norm.num_features)]
        self.epsilons = np.array(epsilons, str(placement.vector.constants.dtype).removeprefix("torch."))

    def buffers(self, epsilons: Tensor) -> Buffers:
        """`epsilons` are ours, on the device."""
        if self.of_batch:
            return {name: torch.empty_like(epsilons) for name in _OF_BATCH} | {"epsilons": epsilons}
        means, variances, scales, shifts = (
            torch.cat([getattr(norm, name) for norm in self.norms])
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        gains = scales * (variances + epsilons).rsqrt()
        return {"means": means, "gains": gains, "offsets": shifts.addcmul(gains, means, value=-1)}

    def update_running(self, buffers: Buffers) -> None:
        if self.of_batch and self.is_tracked:
            running = [getattr(norm, name) for name in ("running_mean", "running_var") for norm in self.norms]
            latest = [*buffers["means"].split(self.widths), *buffers["variances"].split(self.widths)]
            torch._foreach_lerp_(running, latest, self.norms[0].momentum)
            torch._foreach_add_([norm.num_batches_tracked for norm in self.norms], 1)
