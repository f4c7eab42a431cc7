"""The retraining's update of the weights: SGD or AdamW, with decay on all of them or on some."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nas.config import TrainConfig
from nas.runtime.weights import FlatWeights

_SECOND_BETA, _EPSILON = 0.999, 1e-8


class Optimiser:
    def __init__(self, weights: FlatWeights, settings: TrainConfig) -> None:
        self.weights, self.settings = weights, settings
        self.decayed = None  # 1 for each number that decays, unless all do
        if not settings.decay_norms_and_biases:
            self.decayed = torch.zeros_like(weights.values)
            for view in weights.views(self.decayed).values():
                view.fill_(view.ndim > 1)
        if settings.optimizer == "adamw":
            self.squares = torch.zeros_like(weights.values)
            self.steps = torch.zeros((), dtype=torch.float32, device=weights.values.device)

    def step(self, gradient: Tensor, rate: float) -> None:
        if self.settings.optimizer == "adamw":
            self._adamw(gradient, rate)
        else:
            self.weights.step(gradient, rate, self.settings, self.decayed)

    def state(self) -> dict[str, Tensor]:
        if self.settings.optimizer != "adamw":
            return {}
        squares = {f"adamw/squares/{name}": view for name, view in self.weights.views(self.squares).items()}
        return squares | {"adamw/steps": self.steps}

    def _adamw(self, gradient: Tensor, rate: float) -> None:
        weights, settings = self.weights, self.settings
        gradient, skipping = weights.reviewed(gradient, settings)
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
