"""A first layer that is not trained: it makes the values of each patch uncorrelated, and of unit variance."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FLOOR = 5e-4  # added to each variance, or the faintest components would be amplified noise
_NEIGHBOURS, _COLOURS = 0.93, 0.85  # about how pixels, and channels, correlate in photographs
_MOST_VALUES = 2**23  # of the patches that a fit reads


class Whitening(nn.Module):
    """Projects patches on their leading principal components, each with both signs, for a rectifier to follow.

    Until it is `fit`, those are the components of a typical photograph.
    """

    weight: Tensor

    def __init__(self, in_channels: int, most_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.in_channels, self.kernel_size, self.stride = in_channels, kernel_size, stride
        self.out_channels = whitened_channels(in_channels, most_channels, kernel_size)
        typical = _typical_filters(in_channels, kernel_size, self.out_channels // 2)
        self.register_buffer("weight", self._as_weight(torch.tensor(typical, dtype=torch.get_default_dtype())))

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        each = images[0].numel() * self.kernel_size**2 // self.stride**2
        images = images[: max(_MOST_VALUES // each, 1)].cpu().double()
        patches = F.unfold(images, self.kernel_size, stride=self.stride).transpose(1, 2).flatten(0, 1)
        variances, components = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = _leading(variances.numpy(), components.numpy(), self.out_channels // 2)
        self.weight.copy_(self._as_weight(torch.from_numpy(filters)))

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.weight, stride=self.stride)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"

    def _as_weight(self, filters: Tensor) -> Tensor:
        return torch.cat([filters, -filters]).view(-1, self.in_channels, self.kernel_size, self.kernel_size)


def whitened_channels(in_channels: int, most_channels: int, kernel_size: int) -> int:
    return 2 * min(in_channels * kernel_size**2, most_channels // 2)


@cache
def _typical_filters(channels: int, size: int, count: int) -> np.ndarray:
    places = np.indices((size, size)).reshape(2, -1)
    spatial = _NEIGHBOURS ** np.linalg.norm(places[:, :, None] - places[:, None], axis=0)
    colour = np.full((channels, channels), _COLOURS) + (1 - _COLOURS) * np.eye(channels)
    (colour_variances, colours), (spatial_variances, patterns) = np.linalg.eigh(colour), np.linalg.eigh(spatial)
    kept = slice(-count, None)
    variances = np.kron(colour_variances[kept], spatial_variances)
    return _leading(variances, np.kron(colours[:, kept], patterns), count)


def _leading(variances: np.ndarray, components: np.ndarray, count: int) -> np.ndarray:
    """A row for each, scaled to give unit variance."""
    order = np.argsort(-variances, kind="stable")[:count]
    return np.ascontiguousarray((components[:, order] / np.sqrt(variances[order] + _FLOOR)).T)
