"""Augmentation and normalisation, a batch at a time on the device. Each image brings its own random draws."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.config import DataConfig
from nas.data.color_jitter import jitter_colors
from nas.data.transfer import to_device
from nas.data.trivial_augment import TRIVIAL_DRAWS, trivial_augment

# Columns of an image's draws.
_SHIFT, _FLIP, _CUTOUT, _STRENGTHS, _ORDER = 0, 2, 3, 5, 9
DRAWS = 13


def to_unit_range(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255


def alike(images: list[Tensor]) -> list[Tensor]:
    """Bytes stay bytes, unless there are floats among them."""
    return list(map(to_unit_range, images)) if any(image.is_floating_point() for image in images) else images


class Normalisation:
    def __init__(self, data: DataConfig, device: torch.device) -> None:
        self.mean = torch.tensor(data.mean, device=device).view(-1, 1, 1)
        self.std = torch.tensor(data.std, device=device).view(-1, 1, 1)
        # What fills the margin of a shifted or turned image. Zero may lie far from all values of a deep channel.
        self.black = None
        if data.range != "bytes":
            self.black = torch.zeros_like(self.mean).clamp(self.mean - 4 * self.std, self.mean + 4 * self.std)

    def on_black(self, move: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """`move` fills with zeros."""
        return move(images) if self.black is None else move(images - self.black) + self.black

    def __call__(self, images: Tensor) -> Tensor:
        return (to_unit_range(images) - self.mean) / self.std


@dataclass(frozen=True)
class Augmentation:
    normalise: Normalisation
    padding: int = 0
    flip: bool = False
    color_jitter: bool = False
    cutout: int = 0
    trivial: bool = False
    reflects: bool = False

    def draws(self, seed: int, positions: np.ndarray) -> np.ndarray:
        """TrivialAugment's are drawn apart, since raising `DRAWS` would change those of every stored run."""
        more = uniform_draws(derive_seed(seed, "trivial"), positions, TRIVIAL_DRAWS * self.trivial)
        return np.hstack([uniform_draws(seed, positions, DRAWS), more])

    def __call__(self, images: Tensor, draws: np.ndarray) -> Tensor:
        chance = to_device(torch.from_numpy(draws[:, :DRAWS].copy()), images.device)
        if self.padding:
            images = self._shifted(images, chance[:, _SHIFT : _SHIFT + 2])
        if self.flip:
            images = torch.where(chance[:, _FLIP].view(-1, 1, 1, 1) < 0.5, images.flip(3), images)
        if self.color_jitter:
            strengths = 2 * draws[:, _STRENGTHS:_ORDER] - 1
            images = jitter_colors(to_unit_range(images), strengths, draws[:, _ORDER:DRAWS].argsort(axis=1))
        if self.trivial:
            images = trivial_augment(to_unit_range(images), draws[:, DRAWS:], self.normalise.on_black)
        images = self.normalise(images)
        return _cut_out(images, self.cutout, chance[:, _CUTOUT : _CUTOUT + 2]) if self.cutout else images

    def _shifted(self, images: Tensor, chance: Tensor) -> Tensor:
        if self.reflects:
            return _shift(images, min(self.padding, min(images.shape[2:]) - 1), chance, "reflect")
        return self.normalise.on_black(lambda x: _shift(x, self.padding, chance, "constant"), images)


def small_padding(image_size: tuple[int, int]) -> int:
    """A short training has no time to learn from large shifts."""
    return max(round(min(image_size) / 16), 1)


def _shift(images: Tensor, padding: int, chance: Tensor, mode: str) -> Tensor:
    """Pad, and crop back to size at a random place."""
    height, width = images.shape[2:]
    top, left = (chance * (2 * padding + 1)).long().unbind(1)
    windows = F.pad(images, (padding,) * 4, mode).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]


def _cut_out(images: Tensor, side: int, chance: Tensor) -> Tensor:
    def covered(axis: int) -> Tensor:
        length = images.shape[2 + axis]
        offsets = torch.arange(length, device=images.device) - (chance[:, axis, None] * length).long() + side // 2
        return (offsets >= 0) & (offsets < side)

    return images.masked_fill(covered(0)[:, None, :, None] & covered(1)[:, None, None, :], 0)
