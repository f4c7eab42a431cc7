"""α and β, with their optimiser."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from nas.config import SearchConfig
from nas.runtime.precision import LossScale
from nas.spaces.darts.supernet import cell_edges


def edge_softmax(beta: Tensor, nodes: int) -> Tensor:
    """A softmax over each node's edges."""
    return torch.cat([part.softmax(-1) for part in beta.split([node + 2 for node in range(nodes)], dim=-1)], dim=-1)


class Architecture:
    """`alpha` is (2, edges, ops) and `beta` (2, edges): the normal cell, then the reduction cell."""

    def __init__(self, settings: SearchConfig, ops: int, like: Tensor, loss_scale: LossScale | None = None) -> None:
        self.settings, self.loss_scale = settings, loss_scale
        edges = len(cell_edges(settings.nodes))
        sizes = [2 * edges * ops, 2 * edges * settings.edge_normalization]
        self.values = (1e-3 * torch.randn(sum(sizes))).to(like)
        alpha, beta = self.values.split(sizes)
        self.alpha = alpha.view(2, edges, ops).detach().requires_grad_()
        self.beta = beta.view(2, edges).detach().requires_grad_() if settings.edge_normalization else None
        self.parameters = [self.alpha] if self.beta is None else [self.alpha, self.beta]
        self.mean, self.square = torch.zeros_like(self.values), torch.zeros_like(self.values)
        # Adam reads its count on the host, unless the device decides whether a step is taken.
        self.steps = torch.zeros((), device=like.device) if loss_scale else torch.zeros((), dtype=torch.float64)

    def edge_weights(self) -> Tensor | None:
        return None if self.beta is None else edge_softmax(self.beta, self.settings.nodes)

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
