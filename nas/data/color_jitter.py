"""Colour jitter, in a number of launches that does not grow with the batch. All that steers it stays on the host."""

import numpy as np
import torch
from torch import Tensor

from nas.data.transfer import to_device

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_JITTER, _HUE_JITTER = 0.4, 0.2
_TO_GREY = np.tile([0.299, 0.587, 0.114], (3, 1))


def jitter_colors(images: Tensor, strengths: np.ndarray, order: np.ndarray) -> Tensor:
    """Each image's brightness, contrast, saturation and hue, changed in its own order by strengths in ±1."""
    if images.shape[1] != 3:
        return _jitter_levels(images, strengths, order)
    # Sorted by when their hue turns, the images that take each step lie together, and all hues turn at once.
    hue_turns = (order == _HUE).argmax(axis=1)
    rows = hue_turns.argsort(kind="stable")
    ends = np.bincount(hue_turns, minlength=4).cumsum()[:3].tolist()
    kinds, strengths = order[rows][order[rows] != _HUE].reshape(-1, 3), strengths[rows]
    sort, unsort = to_device(torch.from_numpy(np.stack([rows, rows.argsort()])), images.device)
    sixths = 6 * _HUE_JITTER * strengths[:, _HUE, None] + (0, 2, 4)
    numbers = np.hstack([_matrices(kinds, strengths).reshape(len(rows), -1), sixths])
    table = to_device(torch.from_numpy(numbers).to(images.dtype), images.device)
    matrices = table[:, :-3].unflatten(1, (3, 2, 3, 3))
    pixels = images.index_select(0, sort).flatten(2)
    for step, end in enumerate(ends):
        _mix(pixels[end:], matrices[end:, step])
    pixels = _turn_hue(pixels, table[:, -3:, None])
    for step, end in enumerate(ends):
        _mix(pixels[:end], matrices[:end, step])
    return pixels.index_select(0, unsort).view(images.shape)


def _matrices(kinds: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Each of the other changes is linear in a pixel and in the image's mean: (images, steps, those two, 3, 3)."""
    amounts, kinds = (own[..., None, None] for own in (_JITTER * np.take_along_axis(strengths, kinds, 1), kinds))
    of_pixel = (1 + amounts) * np.eye(3) - amounts * (kinds == _SATURATION) * _TO_GREY
    return np.stack([of_pixel, -amounts * (kinds == _CONTRAST) * _TO_GREY], axis=2)


def _mix(pixels: Tensor, matrices: Tensor) -> None:
    of_pixel, of_mean = matrices.unbind(1)
    torch.clamp(torch.baddbmm(of_mean.bmm(pixels.mean(2, keepdim=True)), of_pixel, pixels), 0, 1, out=pixels)


def _turn_hue(pixels: Tensor, sixths: Tensor) -> Tensor:
    """`sixths` holds where red, green and blue lie on the colour circle after the turn."""
    low, high = pixels.aminmax(dim=1, keepdim=True)
    red, green, _ = pixels.split(1, dim=1)
    leanings = pixels.roll(-1, 1).sub_(pixels.roll(1, 1))
    if_red, if_green, if_blue = sixths.addcdiv(leanings, (high - low).clamp_(min=1e-12)).split(1, dim=1)
    hue = torch.where(red == high, if_red, torch.where(green == high, if_green, if_blue))
    away = (hue + (3 + sixths[:, :1] - sixths)).remainder_(6).sub_(3).abs_()  # from each channel's own hue
    return high.lerp(low, away.sub_(1).clamp_(0, 1))


def _jitter_levels(images: Tensor, strengths: np.ndarray, order: np.ndarray) -> Tensor:
    """Other channels than red, green and blue have only a brightness and a contrast."""
    kinds = order[order <= _CONTRAST].reshape(-1, 2)
    amounts = _JITTER * np.take_along_axis(strengths, kinds, 1)
    table = torch.from_numpy(np.stack([1 + amounts.T, -amounts.T * (kinds.T == _CONTRAST)], axis=1))
    for of_pixel, of_mean in to_device(table.to(images.dtype), images.device)[..., None, None, None]:
        images = torch.addcmul(of_mean * images.mean(dim=(1, 2, 3), keepdim=True), of_pixel, images).clamp_(0, 1)
    return images
