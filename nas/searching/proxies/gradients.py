"""Proxies that read an untrained network's gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nas.searching.proxies.activations import is_relu
from nas.searching.proxies.specimen import Specimen, tracked_weights

_LEAST_EIGENVALUE = 1e-5


def synflow(specimen: Specimen) -> float:
    """Synflow: the logarithm of the summed products of weights along every path."""
    network = specimen.network.double()
    for parameter in network.parameters():
        parameter.detach().abs_()
    weights = tracked_weights(network)
    with _Unbounded():
        logits = network(specimen.images.new_ones(1, *specimen.images.shape[1:], dtype=torch.float64))
    pairs = zip(weights, _gradients(logits.sum(), weights), strict=True)
    flow = float(sum((weight.detach() * gradient).abs().sum() for weight, gradient in pairs))
    return math.log(flow) if flow > 0 else -math.inf


def jacov(specimen: Specimen) -> float:
    """Jacobian covariance: how uncorrelated the gradients by different images are."""
    images = specimen.images.requires_grad_()
    logits = specimen.network.requires_grad_(False)(images.clone())  # a network may change its input in place
    (jacobians,) = _gradients(logits.sum(), [images])
    correlations = torch.atleast_2d(jacobians.flatten(1).double().corrcoef()).cpu()
    if not correlations.isfinite().all():
        return -math.inf
    eigenvalues = torch.linalg.eigvalsh(correlations) + _LEAST_EIGENVALUE
    return -float((eigenvalues.log() + 1 / eigenvalues).sum())


def zico(specimen: Specimen) -> float:
    """ZiCo: how well the weights' gradients agree between two batches."""
    weights = tracked_weights(specimen.network)
    # The halves of one tensor would share its version, and a network may change its input in place.
    batches = zip(specimen.images.chunk(2), specimen.labels.chunk(2), strict=True)
    passes = [_gradients(F.cross_entropy(specimen.network(x.clone()), y), weights) for x, y in batches]
    sums = []
    for first, second in zip(passes[0], passes[-1], strict=True):
        # Of two values, the mean size over the deviation is (|a| + |b|) / |a − b|.
        ratios = (first.abs() + second.abs()) / (first - second).abs()
        sums.append(ratios.masked_fill_(first == second, 0).sum(dtype=torch.float64))
    logarithms = [float(total.log()) for total in sums if total != 0]
    return sum(logarithms) if logarithms else -math.inf


def _gradients(output: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Zero for an input that does not reach the output."""
    if not inputs or not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(output, inputs, materialize_grads=True)


class _Unbounded(TorchFunctionMode):
    """Bypasses BN. ReLU6 loses its ceiling too, which every value would reach, and then no gradient would pass."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is F.batch_norm:
            return arguments[0].clone()  # a ReLU in place may follow
        if function in (F.relu6, F.hardtanh) and is_relu(function, arguments, keywords or {}):
            return arguments[0].relu()
        return function(*arguments, **(keywords or {}))
