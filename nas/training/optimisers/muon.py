"""Muon (Jordan et al., 2024) for convolutions: each moves along its momentum, made nearly orthogonal."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from nas.config import StageConfig
from nas.runtime.graphs import Replayer
from nas.runtime.weights import FlatWeights
from nas.training.optimisers.adamw import AdamW

_ADAMW_SHARE = 0.2  # of the rate
_NEWTON_SCHULZ, _STEPS = (3.4445, -4.775, 2.0315), 3
_LEAST_NORM = 0.01  # of a filter. Weights that start at zero may grow to it
_TINY = 1e-20

Shape = tuple[int, int, int]  # a convolution's groups, and the rows and columns of each


class Muon(AdamW):
    """AdamW steps the whole vector and keeps the momentum. The convolutions then take Muon's step instead."""

    vectors = 4

    def __init__(self, weights: FlatWeights, settings: StageConfig) -> None:
        super().__init__(weights, settings)
        self.before, self.direction = torch.zeros_like(weights.values), torch.zeros_like(weights.values)
        self.convolutions = convolutions_by_shape(weights.network, weights.named)
        self.alike = self._alike(weights.values, self.before, self.direction)
        self.turn: Callable[[Tensor], Tensor] = self._turn

    def replay_with(self, replayer: Replayer) -> None:
        self.turn = replayer.wrap_update(self._turn)

    def update(self, gradient: Tensor, rate: float, skipping: dict[str, Any]) -> None:
        values = self.weights.values
        self.before.copy_(values)
        super().update(gradient, _ADAMW_SHARE * rate, skipping)
        torch.lerp(gradient, self.weights.momentum, self._lag, out=self.direction)
        self.turn(values.new_full((), rate))
        if skipping:
            torch.where(skipping["found_inf"] > 0, self.before, values, out=values)

    def pulled_back(self, gradient: Tensor, rate: float, vector: Tensor) -> tuple[Tensor, float]:
        """The convolutions' Jacobian is not symmetric, so autograd takes their part."""
        result, momentum = super().pulled_back(gradient, rate, vector)[0], self.weights.momentum
        for parts, *given in self._alike(result, self.weights.values, gradient, momentum, vector):
            values, slopes, means, upstream = map(torch.stack, given)
            slopes.requires_grad_()
            directions = slopes.lerp(means.lerp(slopes, 1 - self.settings.momentum), self._lag)
            (found,) = torch.autograd.grad(turned(values, directions, values.new_full((), rate)), slopes, -upstream)
            is_used = directions.detach().flatten(1).any(1).view(-1, 1, 1, 1)  # at zero there is no derivative
            torch._foreach_copy_(parts, found.where(is_used, 0).unbind())
        return result, 1

    def state(self) -> dict[str, Tensor]:
        unread = {f"adamw/squares/{name}" for names in self.convolutions.values() for name in names}
        return {name: tensor for name, tensor in super().state().items() if name not in unread}

    @property
    def _lag(self) -> float:
        """The momentum's share in the direction."""
        return self.settings.momentum if self.settings.nesterov else 1

    def _alike(self, *vectors: Tensor) -> list[list[list[Tensor]]]:
        """For each shape, and each of the vectors, the views of the convolutions that have it."""
        named = [self.weights.views(vector) for vector in vectors]
        return [
            [[views[name].view(shape) for name in names] for views in named]
            for shape, names in self.convolutions.items()
        ]

    def _turn(self, rate: Tensor) -> Tensor:
        for live, before, directions in self.alike:
            torch._foreach_copy_(live, turned(torch.stack(before), torch.stack(directions), rate).unbind())
        return rate


def convolutions_by_shape(network: nn.Module, trained: Collection[str]) -> dict[Shape, list[str]]:
    """The names of their weights. A group is a matrix of its own, so a depthwise filter is a single row."""
    shapes = defaultdict(list)
    for prefix, layer in network.named_modules():
        if isinstance(layer, _ConvNd) and (name := f"{prefix}.weight".lstrip(".")) in trained:
            shapes[layer.groups, len(layer.weight) // layer.groups, layer.weight[0].numel()].append(name)
    return shapes


def turned(weights: Tensor, directions: Tensor, rate: Tensor) -> Tensor:
    """Each convolution moves by `rate` times its norm, and is then scaled back to that norm.

    So one rate suits all widths and first weights, pretrained ones too. Both tensors are (convolutions, *Shape).
    """
    norms = _norms(weights)
    allowed = norms.clamp(min=_LEAST_NORM * (weights.shape[1] * weights.shape[2]) ** 0.5)
    steps = orthogonalised(directions.flatten(0, 1)).reshape(weights.shape)
    moved = weights.addcmul(steps, rate * allowed / _norms(steps), value=-1)
    reached = _norms(moved)
    return moved * (reached.clamp(norms, allowed) / reached)


def orthogonalised(matrices: Tensor) -> Tensor:
    """With the same singular vectors, and the singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / _norms(matrices)
    if x.shape[1] == 1:
        return x
    # Each step multiplies x by a polynomial of x·xᵀ. That is the smaller matrix, so the steps are all taken on it.
    (linear, cubic, quintic), gram, factors = _NEWTON_SCHULZ, x @ x.mT, list[Tensor]()
    identity = linear * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    for _ in range(_STEPS):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic) + identity)
    return reduce(torch.matmul, [*reversed(factors), x])


def _norms(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)), keepdim=True).clamp(min=_TINY)
