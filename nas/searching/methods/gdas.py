"""GDAS. `Searcher` runs only the ops that these gates open."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nas.config.fields import Positive
from nas.searching.methods.against_collapse import DirichletSampling, HessianWatch
from nas.searching.methods.base import ABSENT, Method, StepMethod, refuse_beside, register_method
from nas.spaces.base import Space


@register_method("gdas")
class GumbelSampling(StepMethod):
    """GDAS (Dong and Yang, 2019): each pass draws one op for each edge, and runs only that."""

    first_temperature: Positive = 10.0
    last_temperature: Positive = 0.1
    all_ops: bool | None = None  # whether α's step runs them all. By default, where one op would tell it nothing.

    def check_among(self, methods: Mapping[str, Method], space: Space) -> None:
        refuse_beside(methods, DirichletSampling, "draws the ops' weights too")
        refuse_beside(methods, HessianWatch, "needs a second derivative, which one drawn op does not give")

    def compares_all_ops(self, space: Space) -> bool:
        return not space.sums_decisions if self.all_ops is None else self.all_ops

    def mix(self, weights: Tensor, alpha: Tensor, progress: Tensor) -> Tensor:
        """One-hot in value, with the gradient of a Gumbel softmax."""
        noise = -torch.empty_like(alpha).exponential_().clamp(min=torch.finfo(alpha.dtype).tiny).log()
        noisy = (alpha + noise).masked_fill(alpha <= ABSENT, -math.inf)
        temperature = self.first_temperature + (self.last_temperature - self.first_temperature) * progress
        soft = (noisy / temperature).softmax(-1)
        return torch.zeros_like(soft).scatter(-1, noisy.argmax(-1, keepdim=True), 1.0) + (soft - soft.detach())
