"""The weights' update in every stage. Each works on the whole network as one vector."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from nas.config import StageConfig, TrainConfig
from nas.runtime.graphs import Replayer
from nas.runtime.weights import FlatWeights
from nas.training.muon import convolutions_by_shape, turned

_SECOND_BETA, _EPSILON = 0.999, 1e-8
_ADAMW_SHARE = 0.2


class Optimiser:
    """A subclass has `update`, and `state` if it keeps more than the weights' momentum."""

    vectors = 1  # of the weights' size, which it keeps

    def __init__(self, weights: FlatWeights, settings: StageConfig, decays_all: bool = True) -> None:
        self.weights, self.settings = weights, settings
        self.decayed = None  # 1 for each number that decays, unless all do
        if not decays_all:
            self.decayed = torch.zeros_like(weights.values)
            for view in weights.views(self.decayed).values():
                view.fill_(view.ndim > 1)

    def replay_with(self, replayer: Replayer) -> None:
        """For an update of more than a few operators."""

    def step(self, gradient: Tensor, rate: float) -> None:
        skipping = self.weights.loss_scale.review(gradient) if self.weights.loss_scale else {}
        if self.settings.grad_clip:
            gradient = gradient * (self.settings.grad_clip / (gradient.norm() + 1e-6)).clamp(max=1)
        self.update(gradient, rate, skipping)

    def step_where_used(self, gradient: Tensor, rate: float) -> None:
        """A parameter whose whole gradient is zero took no part, and neither decay nor momentum moves it."""
        is_used, vectors = self.weights.used_by(gradient), (self.weights.values, self.weights.momentum)
        before = [vector.clone() for vector in vectors]
        self.step(gradient, rate)
        for vector, old in zip(vectors, before, strict=True):
            torch.where(is_used, vector, old, out=vector)

    def update(self, gradient: Tensor, rate: float, skipping: dict[str, Any]) -> None:
        """`gradient` is clipped. `skipping` has the arguments with which PyTorch skips one that overflowed."""
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        return {}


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


class AdamW(Optimiser):
    vectors = 2

    def __init__(self, weights: FlatWeights, settings: StageConfig, decays_all: bool = True) -> None:
        super().__init__(weights, settings, decays_all)
        self.squares = torch.zeros_like(weights.values)
        self.steps = torch.zeros((), dtype=torch.float32, device=weights.values.device)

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


class Muon(AdamW):
    """AdamW steps the whole vector and keeps the momentum. The convolutions then take Muon's step instead."""

    vectors = 4

    def __init__(self, weights: FlatWeights, settings: StageConfig, decays_all: bool = True) -> None:
        super().__init__(weights, settings, decays_all)
        self.before, self.direction = torch.zeros_like(weights.values), torch.zeros_like(weights.values)
        self.convolutions = convolutions_by_shape(weights.network, weights.named)
        vectors = [weights.views(vector) for vector in (weights.values, self.before, self.direction)]
        self.alike = [
            [[views[name].view(shape) for name in names] for views in vectors]
            for shape, names in self.convolutions.items()
        ]
        self.turn: Callable[[Tensor], Tensor] = self._turn

    def replay_with(self, replayer: Replayer) -> None:
        self.turn = replayer.wrap_update(self._turn)

    def update(self, gradient: Tensor, rate: float, skipping: dict[str, Any]) -> None:
        values, settings = self.weights.values, self.settings
        self.before.copy_(values)
        super().update(gradient, _ADAMW_SHARE * rate, skipping)
        torch.lerp(gradient, self.weights.momentum, settings.momentum if settings.nesterov else 1, out=self.direction)
        self.turn(values.new_full((), rate))
        if skipping:
            torch.where(skipping["found_inf"] > 0, self.before, values, out=values)

    def _turn(self, rate: Tensor) -> Tensor:
        for live, before, directions in self.alike:
            torch._foreach_copy_(live, turned(torch.stack(before), torch.stack(directions), rate).unbind())
        return rate

    def state(self) -> dict[str, Tensor]:
        unread = {f"adamw/squares/{name}" for names in self.convolutions.values() for name in names}
        return {name: tensor for name, tensor in super().state().items() if name not in unread}


_OPTIMISERS: dict[str, type[Optimiser]] = {"sgd": Sgd, "adamw": AdamW, "muon": Muon}


def build_optimiser(weights: FlatWeights, settings: StageConfig) -> Optimiser:
    if isinstance(settings, TrainConfig):
        return _OPTIMISERS[settings.optimizer](weights, settings, settings.decay_norms_and_biases)
    return Sgd(weights, settings)


def vectors_kept(settings: TrainConfig) -> int:
    return _OPTIMISERS[settings.optimizer].vectors
