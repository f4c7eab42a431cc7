"""Muon (Jordan et al., 2024) for convolutions: each moves along its momentum, made nearly orthogonal."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

_NEWTON_SCHULZ, _STEPS = (3.4445, -4.775, 2.0315), 3
_LEAST_NORM = 0.01  # of a filter. Weights that start at zero may grow to it
_TINY = 1e-20

Shape = tuple[int, int, int]  # a convolution's groups, and the rows and columns of each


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
    return moved.mul_(reached.clamp(norms, allowed) / reached)


def orthogonalised(matrices: Tensor) -> Tensor:
    """With the same singular vectors, and the singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / _norms(matrices)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_STEPS if x.shape[1] > 1 else 0):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _norms(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)), keepdim=True).clamp(min=_TINY)
