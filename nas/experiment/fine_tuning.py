"""The settings that a pretrained network brings with it. They take a recipe's place, and yield to the user's."""

from typing import Any

from pydantic import ValidationError

from nas.common.plugins import load_plugins
from nas.config import Config, Key
from nas.config.schema import DEFAULTS, MARKS
from nas.data.augmentation import small_padding
from nas.errors import InputError
from nas.spaces.families import space_of

_RESOLUTION = "model.resolution"
_USUAL_RATE = 1e-3
_SGD_DECAY = 1e-4  # it passes through the momentum, and so is far stronger than AdamW's


def with_fine_tuning(config: Config, is_new: bool = True) -> Config:
    """A recipe's training is for weights that start at random, and would undo pretrained ones."""
    if config.origin.is_listing or not ("model.family" in config.written or config.train.init_from):
        return config
    load_plugins(config.plugins)
    if not (pretraining := space_of(config).pretraining()):
        return config
    changes = {
        key: DEFAULTS[key] for key, marks in MARKS.items() if key.startswith("train.") and Key.FINAL not in marks
    }
    changes |= {f"train.{key}": value for key, value in pretraining.training.items()}
    changes |= {"data.padding": None, "data.margin": "reflected"}
    if "train.optimizer" in config.written and config.train.optimizer != "muon":  # whose rate is an angle
        changes |= {"train.lr": min(changes["train.lr"], _USUAL_RATE), "train.momentum": DEFAULTS["train.momentum"]}
        changes |= {"train.weight_decay": _SGD_DECAY} if config.train.optimizer == "sgd" else {}
    if "train.epochs" in config.written:  # the ramp keeps its share
        changes["train.ramp_epochs"] *= config.train.epochs / changes["train.epochs"]
    changes |= _input_settings(config, pretraining.image_size) if is_new else {}
    try:
        return config.updated({key: value for key, value in changes.items() if key not in config.written})
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"With the `train` settings of {config.model.family}, {reason}.") from None


def _input_settings(config: Config, own_size: tuple[int, int]) -> dict[str, Any]:
    """Where the network resizes the images itself, they are read at their own size."""
    changes: dict[str, Any] = {} if config.train.init_from else {"data.mean": None, "data.std": None}
    is_open = config.time_limit_minutes and _RESOLUTION in config.open_keys
    if config.train.init_from or "data.image_size" in config.written:
        others = [key for key in config.open_keys if key != _RESOLUTION]
        return changes | ({"time_limit_chooses": others} if is_open else {})
    return changes | {"data.image_size": None if is_open or config.model.resolution else own_size}


def with_pretrained_input(opened: Config, asked: Config) -> Config:
    """What was left to the data. Other depths and bands, and what the user has transformed, keep their own moments."""
    if not (pretraining := space_of(opened).pretraining()):
        return opened
    data = opened.data
    assert data.image_size is not None
    values: dict[str, Any] = {"data.padding": small_padding(data.image_size)}
    values["train.frozen_stages"] = pretraining.frozen_stages if data.channels in (1, 3) else 0
    if data.range == "bytes" and data.channels in (1, 3) and not data.transformed:
        for key, own in ("data.mean", pretraining.mean), ("data.std", pretraining.std):
            values[key] = own if len(own) == data.channels else (sum(own) / len(own),) * (data.channels or 1)
    return opened.updated({key: value for key, value in values.items() if asked.flat()[key] is None})
