"""The built-in methods that need only the hooks that a user's has."""

from statistics import fmean
from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor
from torch.distributions import Dirichlet

from nas.config import SearchConfig
from nas.config.fields import Count, NonNegative, Positive
from nas.ops import NONE
from nas.searching.methods.base import Method, SearchEpoch, register_method


@register_method("beta_darts")
class BetaDecay(Method):
    """β-DARTS (Ye et al., 2022): a rising penalty on logsumexp(α), which keeps any one op from running away."""

    weight: NonNegative = 50.0

    def penalty(self, alpha: Tensor, progress: Tensor) -> Tensor:
        return self.weight * progress * alpha.logsumexp(dim=-1).mean()


@register_method("darts_minus")
class AuxiliarySkip(Method):
    """DARTS- (Chu et al., 2021): a fading extra skip carries the gradient, so the candidate skip need not."""

    weight: NonNegative = 1.0

    def skip_weight(self, progress: Tensor) -> Tensor:
        return self.weight * (1 - progress)


@register_method("dirichlet")
class DirichletSampling(Method):
    """DrNAS's sampling (Chen et al., 2021): each pass draws the ops' weights, with concentration ELU(α) + 1."""

    def check(self, settings: SearchConfig) -> None:
        if settings.edge_normalization:
            raise ValueError("it has no edge weights. Set search.edge_normalization=false.")
        if "beta_darts" in settings.methods:
            raise ValueError("beta_darts regularises a softmax, which this replaces. Use one of the two.")
        if "hessian" in settings.methods:
            raise ValueError("its draws have no second derivative, which hessian needs. Use one of the two.")

    def candidates(self, ops: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(op for op in ops if op != NONE)

    def mix(self, weights: Tensor, alpha: Tensor, progress: Tensor) -> Tensor:
        concentrations = (F.elu(alpha) + 1).clamp(min=1e-6)  # an absent option's would be 0
        return Dirichlet(concentrations, validate_args=False).rsample()  # validating would wait for the GPU


@register_method("hessian")
class HessianWatch(Method):
    """Zela et al., 2020: logs the largest eigenvalue of the Hessian in α, and can stop when it climbs."""

    stop: bool = False
    every: Count = 2
    window: Count = 5
    lookback: Count = 4
    factor: Positive = 1.3
    images: Annotated[Count, Field(ge=2)] | None = None  # by default, one batch

    def check(self, settings: SearchConfig) -> None:
        needed = self.every * (self.lookback + 1 if self.stop else 1)
        if settings.epochs - settings.warmup_epochs < needed:
            raise ValueError(f"it needs {needed} epochs after warm-up. Raise search.epochs, or lower its `every`.")

    def review(self, search: SearchEpoch) -> dict[str, float]:
        if search.searched_epochs < 1 or search.searched_epochs % self.every:
            return {}
        earlier = [metrics for metrics in search.history if "eigenvalue" in metrics]
        readings = [*(metrics["eigenvalue"] for metrics in earlier), search.largest_eigenvalue(self.images)]
        result = {"eigenvalue": readings[-1], "eigenvalue_average": fmean(readings[-self.window :])}
        if self.stop and len(earlier) >= self.lookback:
            then = earlier[-self.lookback]
            if result["eigenvalue_average"] > self.factor * then["eigenvalue_average"] > 0:
                result["chosen_epoch"] = then["epoch"]
        return result
