"""α and β, with their optimiser."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from nas.config import SearchConfig
from nas.runtime.precision import LossScale
from nas.searching.methods.base import ABSENT, Method
from nas.spaces.decisions import Decisions


def grouped_softmax(values: Tensor, sizes: Sequence[int]) -> Tensor:
    """A softmax over each run of the last axis, such as each node's edges."""
    return torch.cat([part.softmax(-1) for part in values.split(list(sizes), dim=-1)], dim=-1)


def op_scores(alpha: Tensor, beta: Tensor | None, decisions: Decisions, methods: Sequence[Method] = ()) -> np.ndarray:
    """What derivation ranks the options by."""
    alpha = alpha.detach().cpu().double()
    scores = alpha.softmax(-1)
    if beta is not None:
        scores = scores * grouped_softmax(beta.detach().cpu().double(), decisions.edge_groups)[..., None]
    for method in methods:
        scores = method.scores(scores, alpha)
    return scores.masked_fill(alpha == ABSENT, 0).numpy()


class Architecture:
    """`alpha` has the shape of the decisions, and `beta` one number for each of its rows."""

    def __init__(
        self,
        settings: SearchConfig,
        decisions: Decisions,
        like: Tensor,
        loss_scale: LossScale | None = None,
        pruned: np.ndarray | None = None,
    ) -> None:
        self.settings, self.decisions, self.loss_scale = settings, decisions, loss_scale
        kinds, rows, columns = decisions.shape
        sizes = [kinds * rows * columns, kinds * rows * bool(decisions.edge_groups)]
        self.values = (1e-3 * torch.randn(sum(sizes))).to(like)
        alpha, beta = self.values.split(sizes)
        self.alpha = alpha.view(decisions.shape).detach().requires_grad_()
        self.beta = beta.view(kinds, rows).detach().requires_grad_() if decisions.edge_groups else None
        absent = ~decisions.where(lambda option: True) | (False if pruned is None else pruned)
        self.absent = torch.from_numpy(absent).to(like.device) if absent.any() else None
        self.parameters = [self.alpha] if self.beta is None else [self.alpha, self.beta]
        self.mean, self.square = torch.zeros_like(self.values), torch.zeros_like(self.values)
        # Adam reads its count on the host, unless the device decides whether a step is taken.
        self.steps = torch.zeros((), device=like.device) if loss_scale else torch.zeros((), dtype=torch.float64)

    def start_from(self, stored: Mapping[str, Tensor]) -> None:
        """Another search's checkpoint. That of a single-path search has no α."""
        for name, tensor in zip(("alpha", "beta"), self.parameters, strict=False):
            tensor.detach().copy_(stored.get(name, tensor.detach()))

    def logits(self) -> Tensor:
        """α as everything but its optimiser sees it."""
        return self.alpha if self.absent is None else self.alpha.masked_fill(self.absent, ABSENT)

    def edge_weights(self) -> Tensor | None:
        return None if self.beta is None else grouped_softmax(self.beta, self.decisions.edge_groups)

    def step(self, gradient: Tensor) -> None:
        adam(
            [self.values],
            [gradient],
            [self.mean],
            [self.square],
            [],
            [self.steps],
            foreach=False,
            amsgrad=False,
            beta1=0.5,
            beta2=0.999,
            lr=self.settings.arch_lr,
            weight_decay=self.settings.arch_weight_decay,
            eps=1e-8,
            maximize=False,
            **(self.loss_scale.review(gradient) if self.loss_scale else {}),
        )

    def state(self) -> dict[str, Tensor]:
        tensors = dict(zip(("alpha", "beta"), self.parameters, strict=False))
        return tensors | {"adam/mean": self.mean, "adam/square": self.square, "adam/steps": self.steps}
