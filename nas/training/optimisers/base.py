"""What every optimiser does: clipping, skipping an overflow, and the virtual step of a second-order search."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nas.config import StageConfig
from nas.runtime.graphs import Replayer
from nas.runtime.weights import FlatWeights

_NUDGE = 0.01  # of the gradient's norm, in a finite difference


class Optimiser:
    """A subclass has `update`. If it keeps more than the weights' momentum, it has `state` and extends `kept`."""

    vectors = 1  # of the weights' size, which it needs

    def __init__(self, weights: FlatWeights, settings: StageConfig) -> None:
        self.weights, self.settings = weights, settings
        self.kept = [weights.values, weights.momentum]  # the tensors that an update changes
        self.decayed = None  # 1 for each number that decays, unless all do
        if not settings.decay_norms_and_biases:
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
        is_used, vectors = self.weights.used_by(gradient), [tensor for tensor in self.kept if tensor.ndim]
        before = [vector.clone() for vector in vectors]
        self.step(gradient, rate)
        for vector, old in zip(vectors, before, strict=True):
            torch.where(is_used, vector, old, out=vector)

    def update(self, gradient: Tensor, rate: float, skipping: dict[str, Any]) -> None:
        """`gradient` is clipped. `skipping` has the arguments with which PyTorch skips one that overflowed."""
        raise NotImplementedError

    def virtual_step(self, gradient: Tensor, rate: float) -> Tensor:
        """What a step would add to the weights. As in DARTS, it is not clipped."""
        before = self.weights.values.clone()
        with self._undone():
            self.update(gradient.nan_to_num(0, 0, 0), rate, {})
            return self.weights.values - before

    def pulled_back(self, gradient: Tensor, rate: float, vector: Tensor) -> tuple[Tensor, float]:
        """The derivative of -`vector`·`virtual_step` by the gradient, as a direction and a factor.

        The finite difference takes the step's Jacobian to be symmetric, as it is if each number moves by itself.
        """
        epsilon = _NUDGE * gradient.norm().clamp(min=1e-15) / vector.norm().clamp(min=1e-15)
        behind, ahead = (self.virtual_step(gradient + sign * epsilon * vector, rate) for sign in (-1, 1))
        return (behind - ahead) / (2 * epsilon), 1

    def state(self) -> dict[str, Tensor]:
        return {}

    def load(self, stored: Mapping[str, Tensor]) -> None:
        """For state that is not in live tensors, from a checkpoint."""

    @contextmanager
    def _undone(self) -> Iterator[None]:
        before = [tensor.clone() for tensor in self.kept]
        try:
            yield
        finally:
            torch._foreach_copy_(self.kept, before)
