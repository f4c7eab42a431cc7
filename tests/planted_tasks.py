"""Data that only one op can classify."""

import torch
import user_ops  # noqa: F401
from torch.utils.data import TensorDataset


def planted_splits(direction, count):
    return planted(direction, count), planted(direction, 8, seed=1)


def planted(direction, count, seed=0):
    """One half of each image repeats the other, with or without a change of sign, six pixels away.

    The stem and the reductions together reach five pixels, so only a 7-tap op along that direction sees it.
    """
    generator = torch.Generator().manual_seed(seed)
    half, labels = torch.randn(count, 1, 12, 6, generator=generator), torch.arange(count) % 2
    images = torch.cat([half, half * (2 * labels - 1).view(-1, 1, 1, 1)], dim=3)
    return TensorDataset(images if direction == "across" else images.mT.contiguous(), labels)
