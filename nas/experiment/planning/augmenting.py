"""The augmentation that suits a training's length."""

from typing import Any

from nas.config import Config
from nas.config.schema import DEFAULTS
from nas.data.augmentation import small_padding
from nas.spaces.families import space_of

_FEW_EPOCHS, _MANY_EPOCHS = 50, 100
_MEMORISING = 20  # parameters for each image
_MIXUP = 0.4


def augmentation_for(config: Config, images: int, epochs: float) -> dict[str, Any]:
    if epochs < _FEW_EPOCHS:
        return _smaller_shifts(config)
    return _mixup(config, images) if epochs >= _MANY_EPOCHS else {}


def _smaller_shifts(config: Config) -> dict[str, Any]:
    data = config.data
    assert data.image_size is not None and data.padding is not None
    small = small_padding(data.image_size)
    return {"data.padding": small} if data.crop == "pad" and small < data.padding else {}


def _mixup(config: Config, images: int) -> dict[str, Any]:
    """For a network that would learn its images by heart. Unlike a turn or a tint, it falsifies no label."""
    space, settings = space_of(config), config.train
    if settings.mixup or settings.cutmix or settings.loss != DEFAULTS["train.loss"]:  # another may take no blend
        return {}
    guess = next(space.guesses(), None)
    return {"train.mixup": _MIXUP} if guess and space.cost(guess).parameters >= _MEMORISING * images else {}
