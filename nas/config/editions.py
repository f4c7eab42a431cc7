"""The shipped recipes as earlier releases had them, so that the same command continues a run that one began.

Before a released recipe is changed, it is copied to `configs/earlier/N`, where N is the edition that it belonged to.
"""

import filecmp
from pathlib import Path

from nas.common.files import shipped
from nas.config.schema import Config

EDITION = 3

_NEW_DEFAULTS = ("search.budget_weight", "train.settle_bn")
_SGD = {"train.optimizer": "sgd", "train.lr": 0.05, "train.weight_decay": 5e-4}


def with_earlier_defaults(config: Config, stored: Config, edition: int) -> Config:
    """What the user left unsaid keeps the value that an earlier release gave it."""
    if edition >= 3:
        return config
    before, keys = stored.flat(), list(_NEW_DEFAULTS)
    if edition == 2 and stored.train.optimizer == "sgd" and config.written & _SGD.keys():  # it then gave up AdamW
        keys += [key for key, value in _SGD.items() if before[key] == value]
    return config.updated({key: before[key] for key in keys if key not in config.written})


def as_in_edition(path: Path, edition: int) -> Path:
    """The file that holds the text of `path`. Any but a shipped recipe, or a copy of one, is its own."""
    earlier = next((own for own in earlier_recipes(edition) if own.name == path.name), None)
    return earlier if earlier and filecmp.cmp(path, shipped("configs") / path.name, shallow=False) else path


def earlier_recipes(edition: int) -> list[Path]:
    """Those that have changed since `edition`, oldest first."""
    folders = (shipped("configs") / "earlier" / str(number) for number in range(edition, EDITION))
    return [path for folder in folders for path in sorted(folder.glob("*.yaml"))]
