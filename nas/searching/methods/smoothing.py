"""SmoothDARTS: the weights learn under perturbed mixing weights."""

from collections.abc import Callable, Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from nas.config.fields import Count, NonNegative
from nas.searching.methods.against_collapse import DirichletSampling
from nas.searching.methods.base import Method, StepMethod, refuse_beside, register_method
from nas.searching.methods.gdas import GumbelSampling
from nas.spaces.base import Space

Radius = Annotated[NonNegative, Field(le=1)]
AtOffsets = Callable[[Tensor], Tensor]  # something of the batch's loss, when these are added to the ops' weights


@register_method("smooth_darts")
class Smoothing(StepMethod):
    """SmoothDARTS (Chen and Hsieh, 2020): the weights train under a random or adversarial change of softmax(α)."""

    adversarial: bool = False
    first_radius: Radius = 0.03
    last_radius: Radius = 0.3
    steps: Count = 7  # of the adversary

    def check_among(self, methods: Mapping[str, Method], space: Space) -> None:
        refuse_beside(methods, DirichletSampling | GumbelSampling, "replaces the softmax that this perturbs")

    def offsets(self, weights: Tensor, present: Tensor, progress: Tensor, loss: AtOffsets, slope: AtOffsets) -> Tensor:
        """What to add to the ops' `weights` for one step. Those that are not `present` stay at zero."""
        radius = self.first_radius + (self.last_radius - self.first_radius) * progress
        offsets = _projected(weights + radius * (2 * torch.rand_like(weights) - 1), present) - weights
        if not self.adversarial:
            return offsets
        for _ in range(self.steps):
            ascent = slope(offsets).view_as(weights).nan_to_num().sign()  # float16 may have overflowed
            offsets = (offsets + 2 * radius / self.steps * ascent).clamp(-radius, radius)
            offsets = _projected(weights + offsets, present) - weights
        return torch.where(loss(offsets) < loss(torch.zeros_like(offsets)), 0, offsets)


def _projected(weights: Tensor, present: Tensor) -> Tensor:
    """Each row within [0, 1], with a sum of 1. One that has nothing left keeps its largest."""
    largest = weights.masked_fill(~present, -torch.inf).argmax(-1, keepdim=True)
    clamped = weights.clamp(0, 1) * present
    totals = clamped.sum(-1, keepdim=True)
    return torch.where(totals > 0, clamped / totals, torch.zeros_like(weights).scatter(-1, largest, 1.0))
