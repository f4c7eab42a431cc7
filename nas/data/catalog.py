"""What is known of the named data sets without opening them, and the settings that follow from a size."""

from typing import Any

from nas.config import Config, Key, keys_marked
from nas.config.schema import DATA_EDITION, Stem
from nas.errors import InputError


def _facts(side: int, classes: int, mean: tuple[float, ...], std: tuple[float, ...], crop: str = "pad") -> dict:
    return {
        "image_size": (side, side),
        "classes": classes,
        "channels": len(mean),
        "mean": mean,
        "std": std,
        "crop": crop,
        "range": "bytes",
        "pages": "first",
        "channel_axis": "first",
        "transformed": False,
        "flip": True,
        "background": 255,
    }


NAMED_SETS = {
    "fashion_mnist": _facts(28, 10, (0.2857,), (0.3537,)),
    "cifar10": _facts(32, 10, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar100": _facts(32, 100, (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "imagenet": _facts(224, 1000, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop="resized"),
}


def with_stored_choices(config: Config, stored: Config) -> Config:
    """A continued run keeps what was chosen for it at the start."""
    return _fill(config, {key: stored.flat()[key] for key in keys_marked(Key.FROM_DATA)})


def with_facts(config: Config, facts: dict[str, Any]) -> Config:
    """`config` with every setting that it leaves to the data filled in."""
    config = _fill(config, {f"data.{key}": value for key, value in facts.items()})
    data = config.data
    changes: dict[str, Any] = {}
    for key, values in (("mean", data.mean), ("std", data.std)):
        if values and data.channels and len(values) != data.channels:
            if len(values) > 1 and values != facts.get(key):
                raise InputError(f"data.{key} has {len(values)} values, for {data.channels} channels. Give one each.")
            changes[f"data.{key}"] = (sum(values) / len(values),) * data.channels
    assert data.image_size is not None
    stem = stem_for(data.image_size)
    sized = {"data.padding": min(data.image_size) // 8, "search.stem": stem, "model.stem": stem}
    return _fill(config.updated(changes), sized | {"data.edition": DATA_EDITION})


def stem_for(image_size: tuple[int, int]) -> Stem:
    return "small" if max(image_size) <= 48 else "medium" if max(image_size) < 96 else "large"


def _fill(config: Config, values: dict[str, Any]) -> Config:
    current = config.flat()
    return config.updated({key: value for key, value in values.items() if current[key] in (None, "auto")})
