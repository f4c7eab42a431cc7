"""Which grey to put behind transparent pictures, so that none of them vanishes."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from PIL import Image

from nas.data.augmentation import to_unit_range
from nas.data.decoding import Decoder
from nas.data.deep_files import Planes
from nas.data.pictures import opened
from nas.data.sources import Picture, Source, Unreadable

WHITE = 255

_LEVELS = (WHITE, 0, 128, 64, 192)
_VISIBLE = 0.1  # the mean difference between what is drawn and what lies behind it, of black to white


def choose_background(decoder: Decoder, source: Source, indices: Iterable[int]) -> int:
    """White, unless it hides one of these pictures. Then the level at which the faintest of them shows best."""
    faintest = torch.ones(len(_LEVELS))
    for index in indices:
        with suppress(Unreadable):
            if _may_be_transparent(picture := source.picture(index), decoder):
                faintest = faintest.minimum(_contrasts(picture, decoder))
    return WHITE if faintest[0] >= _VISIBLE else _LEVELS[int(faintest.argmax())]


def _may_be_transparent(picture: Picture, decoder: Decoder) -> bool:
    with opened(picture, decoder.range != "bytes", decoder.pages == "all") as found:
        if isinstance(found, Image.Image):
            return found.has_transparency_data
        return isinstance(found, Planes) and found.alpha is not None


def _contrasts(picture: Picture, decoder: Decoder) -> torch.Tensor:
    """Against each of the levels. A picture that is all opaque, or all clear, has nothing to lose."""
    on_black, on_white = (to_unit_range(replace(decoder, background=level)(picture)) for level in (0, WHITE))
    alpha = 1 - (on_white - on_black).mean(0)
    if alpha.min() > 0.5 or alpha.max() < 1 / WHITE:
        return torch.ones(len(_LEVELS))
    return torch.stack([(on_black - alpha * level / WHITE).abs().amax(0).sum() / alpha.sum() for level in _LEVELS])
