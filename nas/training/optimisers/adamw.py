"""Adam with decoupled weight decay."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nas.config import StageConfig
from nas.runtime.weights import FlatWeights
from nas.training.optimisers.base import Optimiser

_SECOND_BETA, _EPSILON = 0.999, 1e-8


class AdamW(Optimiser):
    vectors = 2

    def __init__(self, weights: FlatWeights, settings: StageConfig) -> None:
        super().__init__(weights, settings)
        self.squares = torch.zeros_like(weights.values)
        self.steps = torch.zeros((), dtype=torch.float32, device=weights.values.device)
        self.kept += [self.squares, self.steps]

    def update(self, gradient: Tensor, rate: float, skipping: dict[str, Any]) -> None:
        weights, settings = self.weights, self.settings
        if self.decayed is not None:
            decayed = self.decayed * (1 - skipping["found_inf"]) if skipping else self.decayed
            weights.values.addcmul_(weights.values, decayed, value=-rate * settings.weight_decay)
        adamw(
            [weights.values],
            [gradient],
            [weights.momentum],
            [self.squares],
            [],
            [self.steps],
            fused=True,
            found_inf=skipping.get("found_inf"),
            amsgrad=False,
            beta1=settings.momentum,
            beta2=_SECOND_BETA,
            lr=rate,
            weight_decay=settings.weight_decay if self.decayed is None else 0.0,
            eps=_EPSILON,
            maximize=False,
        )

    def state(self) -> dict[str, Tensor]:
        squares = {f"adamw/squares/{name}": view for name, view in self.weights.views(self.squares).items()}
        return squares | {"adamw/steps": self.steps}
