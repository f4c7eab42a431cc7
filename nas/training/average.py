"""A moving average of the weights, which is what a run then scores and exports."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nas.runtime.weights import FlatWeights
from nas.store.checkpoints import AVERAGE


class MovingAverage:
    """Of the trained parameters and of BN's running statistics."""

    def __init__(self, weights: FlatWeights, decay: float) -> None:
        self.weights, self.decay = weights, decay
        buffers = weights.network.named_buffers()
        self.live = [
            weights.values,
            *(kept for name, kept in buffers if name.endswith(("running_mean", "running_var"))),
        ]
        self.means = [tensor.clone() for tensor in self.live]

    def adopt_statistics(self) -> None:
        for mean, live in zip(self.means[1:], self.live[1:], strict=True):
            mean.copy_(live)

    def update(self, step: int) -> None:
        # An average that began at the full decay would hold on to the random start.
        decay = min(self.decay, (step + 1) / (step + 10))
        torch._foreach_lerp_(self.means, self.live, 1 - decay)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The network holds the average meanwhile."""
        trained = [tensor.clone() for tensor in self.live]
        torch._foreach_copy_(self.live, self.means)
        try:
            yield
        finally:
            torch._foreach_copy_(self.live, trained)

    def state(self) -> dict[str, Tensor]:
        """A tensor that two modules share stands under both its names, as in a state dict."""
        parameters = zip(self.weights.parameters, self.weights.views(self.means[0]).values(), strict=True)
        means = {id(live): mean for live, mean in (*parameters, *zip(self.live[1:], self.means[1:], strict=True))}
        named = self.weights.network.state_dict(keep_vars=True)
        return {AVERAGE + name: means[id(tensor)] for name, tensor in named.items() if id(tensor) in means}
