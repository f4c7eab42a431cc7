"""torchvision's classification sets, by name."""

import inspect
import logging
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np

from nas.config import DataConfig
from nas.config.schema import TORCHVISION
from nas.data.readers.python import dataset_sources
from nas.data.sources import Sources
from nas.errors import InputError, suggest

log = logging.getLogger("nas")

Arguments = dict[str, dict[str, Any]]  # of the constructor, for each split


def _by_name(train: str = "train", **others: str) -> Arguments:
    return {split: {"split": name} for split, name in ({"train": train} | others).items()}


def _emnist(part: str) -> Arguments:
    return {split: flag | {"split": part} for split, flag in _BY_FLAG.items()}


_BY_FLAG: Arguments = {"train": {"train": True}, "test": {"train": False}}
_UNDIVIDED: Arguments = {"train": {}}
_SETS: dict[str, Arguments] = {
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "QMNIST", "USPS", "CIFAR10", "CIFAR100"), _BY_FLAG),
    **{f"EMNIST-{part}": _emnist(part) for part in ("byclass", "bymerge", "balanced", "letters", "digits", "mnist")},
    "EMNIST": _emnist("balanced"),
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
    splits = {split: _open(name, root, arguments) for split, arguments in _SETS[name].items()}
    for dataset in splits.values() if data.edition != 1 else ():
        _mend(dataset, name)
    return dataset_sources(splits, data)


def _mend(dataset: Any, name: str) -> None:
    """Upright images, named classes of which none is empty, and an order that is not the disk's.

    A set that keeps no plain list of `labels` gains one, or else every image would be opened.
    """
    if name.startswith("EMNIST"):
        dataset.data = dataset.data.transpose(1, 2).contiguous()
    if name == "EMNIST-letters":
        dataset.targets, dataset.classes = dataset.targets - 1, dataset.classes[1:]
    elif name == "CLEVRClassification":  # the number of objects
        dataset._labels, dataset.classes = [count - 3 for count in dataset._labels], list(range(3, 11))
    elif name == "Omniglot":
        files = sorted((dataset._characters[label], file) for file, label in dataset._flat_character_images)
        dataset.classes = dataset._characters = sorted(dataset._characters)
        labels = {character: label for label, character in enumerate(dataset.classes)}
        dataset._flat_character_images = [(file, labels[character]) for character, file in files]
        dataset.labels = [labels[character] for character, _ in files]
    elif name == "SUN397":
        images = sorted(zip(dataset._image_files, dataset._labels, strict=True))
        dataset._image_files, dataset._labels = zip(*images, strict=True)
    elif name == "INaturalist":
        dataset.index, dataset.classes = sorted(dataset.index), dataset.all_categories
        dataset.labels = [label for label, _ in dataset.index]
    elif name.startswith("Caltech"):
        dataset.classes = dataset.categories
    elif name == "LFWPeople":
        dataset.classes = list(dataset.class_to_idx)
    elif name == "LSUN":
        dataset.classes = [own.rpartition("_")[0] for own in dataset.classes]  # without the split
        dataset.labels = np.arange(len(dataset.dbs)).repeat([len(each) for each in dataset.dbs])
    elif name == "PCAM":
        with dataset.h5py.File(dataset._base_folder / dataset._FILES[dataset._split]["targets"][0]) as file:
            dataset.labels = file["y"][:].ravel()
    elif name == "QMNIST":
        dataset.labels = dataset.targets[:, 0]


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
