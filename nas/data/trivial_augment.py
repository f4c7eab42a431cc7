"""TrivialAugment (Müller and Hutter, 2021), with its wide ranges: one change to each image, at a random strength."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nas.data.decoding import luminance
from nas.data.distortion import rotate, shear, translate
from nas.data.transfer import to_device

TRIVIAL_DRAWS = 2  # the change, and its strength

Change = Callable[[Tensor, Tensor], Tensor]  # images from 0 to 1, and a strength in ±1 for each
OnBlack = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]

_WIDEST, _WIDEST_DEGREES = 0.99, 135
_WIDEST_SHIFT = 32  # pixels, unless the image has fewer


def trivial_augment(images: Tensor, draws: np.ndarray, on_black: OnBlack) -> Tensor:
    changes = (None, *MOVES.values(), *TONES.values())
    kinds = (draws[:, 0] * len(changes)).astype(int)
    strengths = to_device(torch.from_numpy(2 * draws[:, 1] - 1).to(images.dtype), images.device)
    images = images.clone()
    for kind, change in enumerate(changes):
        if change and len(chosen := np.flatnonzero(kinds == kind)):
            index = to_device(torch.from_numpy(chosen), images.device)
            images[index] = _changed(change, images[index], strengths[index], on_black)
    return images


def _changed(change: Change, images: Tensor, strengths: Tensor, on_black: OnBlack) -> Tensor:
    if change in MOVES.values():
        return on_black(lambda own: change(own, strengths), images)
    return change(images.clamp(0, 1), strengths.view(-1, 1, 1, 1)).clamp(0, 1)


def _along_y(change: Change) -> Change:
    return lambda images, strength: change(images.mT, strength).mT


def _shear(images: Tensor, strength: Tensor) -> Tensor:
    return shear(images, (_WIDEST * strength).atan().rad2deg())


def _translate(images: Tensor, strength: Tensor) -> Tensor:
    return translate(images, (min(_WIDEST_SHIFT, images.shape[3]) * strength).trunc())


def _away_from(plain: Callable[[Tensor], Tensor]) -> Change:
    return lambda images, strength: images + _WIDEST * strength * (images - plain(images))


def _grey(images: Tensor) -> Tensor:
    return luminance(images) if images.shape[1] == 3 else images


def _by_channel(name: str, *arguments: float) -> Callable[[Tensor], Tensor]:
    """torchvision's function of that name, for any number of channels."""

    def apply(images: Tensor) -> Tensor:
        from torchvision.transforms.v2 import functional

        return getattr(functional, name)(images.flatten(0, 1)[:, None], *arguments).reshape(images.shape)

    return apply


def _posterize(images: Tensor, strength: Tensor) -> Tensor:
    levels = 2 ** (8 - (6 * strength.abs()).round())
    return (images * levels).floor().minimum(levels - 1) / levels


MOVES: dict[str, Change] = {
    "shear_x": _shear,
    "shear_y": _along_y(_shear),
    "translate_x": _translate,
    "translate_y": _along_y(_translate),
    "rotate": lambda images, strength: rotate(images, _WIDEST_DEGREES * strength),
}
TONES: dict[str, Change] = {
    "brightness": _away_from(torch.zeros_like),
    "saturation": _away_from(_grey),
    "contrast": _away_from(lambda images: _grey(images).mean(dim=(1, 2, 3), keepdim=True)),
    "sharpness": _away_from(_by_channel("adjust_sharpness", 0.0)),
    "posterize": _posterize,
    "solarize": lambda images, strength: torch.where(images >= 1 - strength.abs(), 1 - images, images),
    "autocontrast": lambda images, _: _by_channel("autocontrast")(images),
    "equalize": lambda images, _: _by_channel("equalize")(images),
}
