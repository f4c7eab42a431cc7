"""AZ-NAS: four views of a network's feature maps, which are ranked apart."""

import math
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.searching.proxies.specimen import Specimen, reinitialise

_NOISE_IMAGES = 64


class Parts(NamedTuple):
    expressivity: float
    progressivity: float
    trainability: float
    complexity: float


def az_nas(specimen: Specimen) -> Parts:
    """AZ-NAS: expressivity, progressivity, trainability and MACs, ranked among the networks scored together."""
    network, space = specimen.network.requires_grad_(False), specimen.space
    # Drawn before the weights, so that every candidate sees the same noise.
    noise = torch.cat([specimen.images[:1]] * _NOISE_IMAGES).normal_()
    reinitialise(network, partial(nn.init.kaiming_normal_, nonlinearity="relu"))
    maps = _feature_maps(network, space.feature_blocks(network), noise)
    entropies = [_entropy(features.detach()) for features in maps]
    rises = [later - earlier for earlier, later in pairwise(entropies)]
    blocks = [score for pair in pairwise(maps) if (score := _trainability(*pair)) is not None]
    return Parts(
        expressivity=sum(entropies),
        progressivity=-math.inf if any(map(math.isnan, rises)) else min(rises, default=-math.inf),
        trainability=fmean(blocks) if blocks else -math.inf,
        complexity=space.cost(specimen.genotype).macs,
    )


def _feature_maps(network: nn.Module, blocks: list[nn.Module], images: Tensor) -> list[Tensor]:
    """The blocks' outputs that have channels, height and width, in the order in which they are computed."""
    maps: list[Tensor] = []

    def keep(block: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or output.dim() != 4:
            return None
        maps.append(output if output.requires_grad else output.detach().requires_grad_())
        return maps[-1].clone()  # the next layer may work in place

    for block in dict.fromkeys(blocks):
        block.register_forward_hook(keep)
    network(images)
    return maps


def _entropy(features: Tensor) -> float:
    """Of the shares of the variance that lie along the channels' principal axes."""
    samples = _samples(features)
    centred = samples - samples.mean(dim=0)
    scatter = (centred.T @ centred).cpu().double()
    if not scatter.isfinite().all():
        return math.nan
    variances = torch.linalg.eigvalsh(scatter).clamp(min=0)
    shares = variances / variances.sum()
    return -float((shares * (shares + 1e-8).log()).sum())


def _trainability(before: Tensor, after: Tensor) -> float | None:
    """Best, at 0, for a block that keeps a gradient's size. None if `after` is not computed from `before`."""
    sent = torch.empty_like(after).random_(2).mul_(2).sub_(1)
    (arrived,) = torch.autograd.grad(after, before, sent, retain_graph=True, allow_unused=True)
    if arrived is None:
        return None
    if torch.equal(arrived, sent):
        return -math.inf
    samples = _samples(sent)
    jacobian = (_samples(_unshuffled(arrived, *sent.shape[2:])).T @ samples / len(samples)).cpu()
    if not jacobian.isfinite().all():
        return -math.inf
    gain = float(torch.linalg.matrix_norm(jacobian, 2))
    return 2 - gain - 1 / (gain + 1e-6)


def _unshuffled(features: Tensor, height: int, width: int) -> Tensor:
    """Brought to that size by moving pixels into channels. A side that does not divide is padded or cropped."""
    if features.shape[2:] == (height, width):
        return features
    stride = max(round(features.shape[2] / height), round(features.shape[3] / width), 1)
    margins = 0, stride * width - features.shape[3], 0, stride * height - features.shape[2]
    return F.pixel_unshuffle(F.pad(features, margins), stride)


def _samples(features: Tensor) -> Tensor:
    """A row of channels for each position of each image."""
    return features.permute(0, 2, 3, 1).flatten(0, 2)
