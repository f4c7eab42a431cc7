"""Resizing a network's input without wrapping it, which would change its tensors' names."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class ResizeInput:
    """A forward pre-hook. It only computes with tensors, so a replayed graph can stand for it."""

    size: tuple[int, int]

    def __call__(self, network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (images,) = inputs
        if (window := min(images.shape[2] // self.size[0], images.shape[3] // self.size[1])) > 1:
            images = F.avg_pool2d(images, window)  # interpolation alone would skip pixels
        return F.interpolate(images, self.size, mode="bilinear")
