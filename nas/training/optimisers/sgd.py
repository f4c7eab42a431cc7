"""SGD with momentum and L2 decay."""

from typing import Any

from torch import Tensor
from torch.optim.sgd import sgd

from nas.training.optimisers.base import Optimiser


class Sgd(Optimiser):
    def update(self, gradient: Tensor, rate: float, skipping: dict[str, Any]) -> None:
        weights, settings = self.weights, self.settings
        if self.decayed is not None:
            gradient = gradient.addcmul(weights.values, self.decayed, value=settings.weight_decay)
        sgd(
            [weights.values],
            [gradient],
            [weights.momentum],
            foreach=False,
            lr=rate,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay if self.decayed is None else 0,
            dampening=0,
            nesterov=settings.nesterov and settings.momentum > 0,
            maximize=False,
            **skipping,
        )

    def virtual_step(self, gradient: Tensor, rate: float) -> Tensor:
        weights, settings = self.weights, self.settings
        decay = settings.weight_decay * (weights.values if self.decayed is None else weights.values * self.decayed)
        velocity = settings.momentum * weights.momentum + gradient + decay
        return -rate * (settings.momentum * velocity + gradient + decay if settings.nesterov else velocity)

    def pulled_back(self, gradient: Tensor, rate: float, vector: Tensor) -> tuple[Tensor, float]:
        return vector, rate * (1 + self.settings.momentum) if self.settings.nesterov else rate
