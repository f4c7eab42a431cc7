"""torchvision's classification sets, by name."""

import inspect
import logging
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from nas.config import DataConfig
from nas.config.schema import TORCHVISION
from nas.data.readers.python import dataset_sources
from nas.data.sources import Sources
from nas.errors import InputError, suggest

log = logging.getLogger("nas")

Arguments = dict[str, dict[str, Any]]  # of the constructor, for each split


def _by_name(train: str = "train", **others: str) -> Arguments:
    return {split: {"split": name} for split, name in ({"train": train} | others).items()}


_BY_FLAG: Arguments = {"train": {"train": True}, "test": {"train": False}}
_UNDIVIDED: Arguments = {"train": {}}
_SETS: dict[str, Arguments] = {
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "QMNIST", "USPS", "CIFAR10", "CIFAR100"), _BY_FLAG),
    **{
        f"EMNIST{'-' + split if split else ''}": {
            role: flag | {"split": split or "balanced"} for role, flag in _BY_FLAG.items()
        }
        for split in ("", "byclass", "bymerge", "balanced", "letters", "digits", "mnist")
    },
    **dict.fromkeys(("SVHN", "STL10", "Food101", "GTSRB", "StanfordCars", "FER2013"), _by_name(test="test")),
    **dict.fromkeys(("DTD", "Flowers102", "PCAM", "RenderedSST2"), _by_name(validation="val", test="test")),
    **dict.fromkeys(("Imagenette", "ImageNet", "CLEVRClassification"), _by_name(test="val")),
    **dict.fromkeys(("OxfordIIITPet", "FGVCAircraft"), _by_name("trainval", test="test")),
    **dict.fromkeys(("EuroSAT", "Caltech101", "Caltech256", "SUN397", "SEMEION", "Omniglot", "FakeData"), _UNDIVIDED),
    "Country211": _by_name(validation="valid", test="test"),
    "Places365": _by_name("train-standard", test="val"),
    "INaturalist": {"train": {"version": "2021_train"}, "test": {"version": "2021_valid"}},
    "LSUN": {"train": {"classes": "train"}, "test": {"classes": "val"}},
    "LFWPeople": {"train": {"split": "10fold"}},
}


def torchvision_sources(data: DataConfig) -> Sources:
    given = data.name.removeprefix(TORCHVISION)
    name = next((known for known in _SETS if known.lower() == given.lower()), None)
    if name is None:
        raise InputError(f"torchvision has no classification set '{given}' that nas knows. {suggest(given, _SETS)}")
    root = Path(data.root or "data").expanduser()
    return dataset_sources({split: _open(name, root, arguments) for split, arguments in _SETS[name].items()}, data)


def _open(name: str, root: Path, arguments: dict[str, Any]) -> Any:
    from torchvision import datasets

    build = getattr(datasets, name.partition("-")[0])
    accepted = inspect.signature(build).parameters
    arguments = arguments | ({"root": str(root)} if "root" in accepted else {})
    can_download = "download" in accepted or name.startswith(("EMNIST", "QMNIST"))
    try:
        if can_download:
            with suppress(RuntimeError, OSError):  # some sets refuse to download what is there
                return build(**arguments)
            log.info(f"Downloading {name} into {root}")
        with redirect_stdout(sys.stderr):
            return build(**arguments, **({"download": True} if can_download else {}))
    except Exception as error:  # each set fails in its own way
        raise InputError(
            f"torchvision cannot open {name} in {root}: {str(error).strip().rstrip('.')}. Try again, or put the "
            "set's files there yourself, or set data.root to the folder that holds them."
        ) from None
