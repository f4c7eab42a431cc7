"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019). Each image takes in part of the one before it."""

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.config import StageConfig
from nas.data.batches import Batch, Piece
from nas.data.transfer import to_device


def mixed_batch(batch: Batch, settings: StageConfig, classes: int) -> Batch:
    if not (settings.mixup or settings.cutmix):
        return batch
    return batch._replace(pieces=[mixed(piece, classes, settings.mixup, settings.cutmix) for piece in batch.pieces])


def mixed(piece: Piece, classes: int, mixup: float, cutmix: float) -> Piece:
    """Its labels become each class's share of each image. With both kinds, an image meets either, evenly."""
    images = piece.images
    kind, quantile, *centre = uniform_draws(derive_seed(piece.seed, "mixing"), np.arange(len(images)), 4).T
    is_cut = kind < (0.5 if mixup and cutmix else bool(cutmix))
    alpha = np.where(is_cut, cutmix, mixup)
    plan = np.stack([is_cut, betaincinv(alpha, alpha, quantile), *centre])
    cut, share, y, x = to_device(torch.from_numpy(plan).to(images.dtype), images.device)[:, :, None, None]
    height, width = images.shape[2:]
    box = _covered(height, y, share.sqrt()).mT & _covered(width, x, share.sqrt())
    taken = torch.where(cut > 0, box.to(images.dtype), share)
    one_hot = (piece.labels[:, None] == torch.arange(classes, device=images.device)).to(images.dtype)
    return piece._replace(
        images=images.lerp(images.roll(1, 0), taken[:, None]),
        labels=one_hot.lerp(one_hot.roll(1, 0), taken.mean(dim=(1, 2))[:, None]),  # the border may have clipped the box
    )


def _covered(pixels: int, centre: Tensor, length: Tensor) -> Tensor:
    return ((torch.arange(pixels, device=centre.device) + 0.5) / pixels - centre).abs() < length / 2
