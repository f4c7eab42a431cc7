"""BN statistics for one path of a supernet, which itself stores none, or those of all paths together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nas.runtime.weights import gap_after


class Recalibration:
    """Gives every BN of `network` statistics, which are views of one tensor. No engine may have run it yet."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self.network = network
        norms = [module for module in network.modules() if isinstance(module, _BatchNorm)]
        padded = [norm.num_features + gap_after(norm.num_features) for norm in norms]
        self.statistics = torch.zeros(2, sum(padded), device=device)
        for norm, block in zip(norms, self.statistics.split(padded, dim=1) if norms else (), strict=True):
            norm.running_mean, norm.running_var = (block[row, : norm.num_features] for row in range(2))
            norm.num_batches_tracked = torch.zeros((), dtype=torch.int64, device=device)
            # The kernels know no cumulative average. So each batch replaces the statistics, and they are averaged here.
            norm.track_running_stats, norm.momentum = True, 1.0

    @torch.no_grad()
    def __call__(self, forward: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> None:
        """Leaves the network in eval mode, with the mean of the batches' statistics."""
        self.network.train()
        self.statistics.zero_()  # an earlier path may have left NaN
        total = torch.zeros_like(self.statistics)
        for images in batches:
            forward(images.clone())  # a user's network may change its input
            total += self.statistics
        self.statistics.copy_(total / len(batches))
        self.network.eval()
