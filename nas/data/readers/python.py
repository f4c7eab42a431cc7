"""Data sets from Python: torch's, Hugging Face's, lists of pairs, and arrays."""

import copy
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import StackDataset, Subset

from nas.common.generators import seeded
from nas.common.progress import progress_bar
from nas.config import DataConfig
from nas.data.pictures import image_suffixes
from nas.data.readers.columns import chosen, image_rank, label_names, names_labels, refuse_settings
from nas.data.readers.groups import cell_key, group_columns, surely_names_groups, with_groups
from nas.data.readers.labels import ONE_LABEL_EACH, check_class_count, flat_labels, plain_label, spelt
from nas.data.readers.names import composed, role
from nas.data.sources import SPLITS, Notes, Picture, Source, Sources, Unreadable
from nas.errors import InputError, listed

Datasets = Any  # see `given_splits`

_CHECKED = 16  # items, before a data set's own list of labels is believed
_LISTS_OF_LABELS = ("targets", "labels", "_labels", "y", "samples", "_samples")
_TITLES = {"train": "training", "validation": "validation", "test": "test"}


def given_splits(datasets: Datasets) -> dict[str, Any]:
    """From one data set, (train, test, validation) or the first of these, or a mapping of splits."""
    if isinstance(datasets, Mapping):
        roles = [role(str(name)) for name in datasets]
        if not roles or not set(roles) <= set(SPLITS) or len(set(roles)) < len(roles):
            raise InputError(f"datasets has the keys {listed(datasets)}. Give one each of train, validation and test.")
        given = dict(zip(map(str, roles), datasets.values(), strict=True))
    elif not isinstance(datasets, tuple | list) or _is_two_arrays(datasets) or _are_items(datasets):
        given = {"train": datasets}
    elif 1 <= len(datasets) <= 3:
        given = dict(zip(("train", "test", "validation"), datasets, strict=False))
    else:
        raise InputError("datasets must be a tuple: (train,), (train, test) or (train, test, validation).")
    return {
        split: _paired(*each) if _is_two_arrays(each) else each for split, each in given.items() if each is not None
    }


def dataset_sources(datasets: Datasets, data: DataConfig) -> Sources:
    refuse_settings(data, ["split_column", "no_label", "merge_case", "labels"], "data from Python")
    given = given_splits(datasets)
    opened = {split: DatasetSource(given[split], _TITLES[split], data) for split in SPLITS if split in given}
    sources = {split: source for split, source in opened.items() if source.has_labels}
    notes = Notes(warnings=[f"The {split} data is left out: it has no labels." for split in opened.keys() - sources])
    if "train" not in sources:
        raise InputError("datasets has no labelled training data.")
    classes = _classes(sources)
    for source in sources.values():
        source.number_labels(classes)
    groups = {
        name: np.concatenate([each.groups.get(name, np.zeros_like(each.labels)) for each in sources.values()])
        for name in sources["train"].groups
    }
    return with_groups(Sources(classes, dict[str, Source](sources), notes), groups, data, "the data")


def scored_dataset(datasets: Datasets, data: DataConfig, classes: list[str]) -> Sources:
    """Only the most held-out split that has labels, numbered as a run's `classes` are."""
    given = given_splits(datasets)
    for split in (split for split in reversed(SPLITS) if split in given):
        source = DatasetSource(given[split], _TITLES[split] if len(given) > 1 else "given", data)
        if source.has_labels:
            source.match_numbered_classes(classes, prefers_places=data.name == "custom")
            source.number_labels(classes)
            return with_groups(Sources(classes, {split: source}), source.groups, data, source.origin)
    raise InputError("datasets has no labelled data.")


def as_picture(image: Any) -> Picture | None:
    """None for what is not one."""
    if isinstance(image, Mapping) and {"bytes", "path"} & image.keys():  # as Hugging Face keeps it undecoded
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    image = np.asarray(image) if isinstance(image, list) else image
    is_array = isinstance(image, np.ndarray | Tensor) and image.ndim in (2, 3)
    return image if is_array or isinstance(image, Image.Image) else None


def image_key(item: Mapping[Any, Any], wanted: str | None, origin: str) -> str:
    names = list(map(str, item))
    pictures = [name for name in names if as_picture(item[name]) is not None]
    images = [name for name in pictures if not isinstance(item[name], str) and not names_labels(name)]
    images = images or [name for name in pictures if image_rank(name) > 1]
    return names[chosen(names, [names.index(name) for name in images], wanted, "image_column", origin)]


class DatasetSource:
    """A map-style data set of (image, label) pairs, or of dicts."""

    def __init__(self, dataset: Any, title: str, data: DataConfig) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or len(dataset) == 0:
            mend = " Give a DataLoader's `dataset`." if hasattr(dataset, "dataset") else ""
            raise InputError(f"The {title} data must be a Dataset with a length, and not be empty.{mend}")
        self.dataset, self.title, self.origin, self.data = dataset, title, f"the {title} data", data
        self.image_key, self.label_key, group_keys = self._keys(data)
        with seeded(0):
            self.written, *groups = self._read_columns(group_keys)  # None where an item cannot be read
        self.groups = {key: np.array([*map(cell_key, own)]) for key, own in zip(group_keys, groups, strict=True)}
        self.labels = np.zeros(0, np.int64)

    @property
    def has_labels(self) -> bool:
        return not set(self.written) <= {-1, None}

    @property
    def class_names(self) -> list[str]:
        """For labels that are numbers."""
        dataset = self.dataset
        while isinstance(dataset, Subset) and not hasattr(dataset, "classes"):
            dataset = dataset.dataset
        features = getattr(dataset, "features", None)
        feature = features.get(self.label_key) if isinstance(features, Mapping) else None
        names = getattr(dataset, "classes", getattr(feature, "names", None))
        is_relabelled = getattr(dataset, "target_transform", None) is not None and dataset is not self.dataset
        if is_relabelled or not isinstance(names, Sequence | np.ndarray):
            return []
        if _is_renumbered(dataset, self.written):
            return list(map(str, range(len(names))))
        if self.data.edition != 1 and all(isinstance(name, tuple) for name in names):  # ImageNet's synonyms
            firsts = Counter(name[0] for name in names)
            names = [name[0] if firsts[name[0]] == 1 else f"{name[0]} ({n})" for n, name in enumerate(names)]
        return [composed(str(name)) if self.data.edition == 1 else spelt(str(name), self.data) for name in names]

    def match_numbered_classes(self, classes: list[str], prefers_places: bool) -> None:
        """Where the classes are called 1, 2 and 3, the label 1 may be the first one's name or the second's place."""
        labels = set(self.written) - {None}
        if self.class_names or not all(isinstance(label, int) and str(label) in classes for label in labels):
            return
        if not all(0 <= label < len(classes) for label in labels):
            self.written = [None if label is None else str(label) for label in self.written]
        elif not prefers_places and any(classes[label] != str(label) for label in labels):
            raise InputError(
                f"The labels of {self.origin} could be the names of the run's classes ({listed(classes)}) or their "
                "places in that list. Give the names, as text."
            )

    def number_labels(self, classes: list[str]) -> None:
        numbers, own = {name: number for number, name in enumerate(classes)}, self.class_names
        # Two ImageFolders number their classes alike only if both have all of them.
        is_by_name = own != classes[: len(own)] and not set(own).isdisjoint(classes)
        lookup: dict[Any, int] = {None: 0}  # an unreadable item's label is never used
        for label in set(self.written) - {None}:
            name = label if isinstance(label, str) else own[label] if is_by_name and label < len(own) else None
            lookup[label] = label if name is None else numbers.get(name, -1)
            if not 0 <= lookup[label] < len(classes):
                raise InputError(
                    f"The {self.title} data has the label {name or label!r}, which is none of the training data's "
                    f"classes: {listed(classes)}."
                )
        self.labels = np.array([lookup[label] for label in self.written], np.int64)

    def is_transparent(self) -> bool:
        """Whether all that happens to a file on its way to an item is open to `original`."""
        with suppress(Unreadable):
            if isinstance(self.picture(0), Path | bytes):
                return True
        return _is_torchvisions(_innermost(self.dataset, 0)[0])

    def original(self, index: int) -> Picture | None:
        """The item's file, or else its picture before the data set's `transform`. None if neither can be had."""
        dataset, index = _innermost(self.dataset, index)
        has_files = _is_torchvisions(dataset) and hasattr(dataset, "samples")
        if has_files and (file := Path(dataset.samples[index][0])).suffix.lower() in image_suffixes():
            return file
        if not hasattr(dataset, "transform"):
            return None
        try:
            plain = copy.copy(dataset)
            plain.transform = plain.transforms = None
            return self.picture(index, dataset=plain)
        except Exception:  # a user's class may not work without its transform
            return None

    def name(self, index: int) -> str:
        return f"{self.title} item {index}"

    def picture(self, index: int, seed: int = 0, dataset: Any = None) -> Picture:
        try:
            with seeded(int(seed)):  # the data set may augment its images itself
                picture = as_picture((self.dataset if dataset is None else dataset)[int(index)][self.image_key])
        except OSError as error:  # as Pillow raises
            raise Unreadable(str(error)) from None
        if picture is None:
            raise InputError(
                f"Images of {self.origin} must be PIL images, paths, the bytes of image files, or arrays or tensors "
                "shaped (height, width), (channels, height, width) or (height, width, channels)."
            )
        return picture

    def _keys(self, data: DataConfig) -> tuple[Any, Any, list[str]]:
        """Of an item's image, its label, and what may be its group."""
        with seeded(0):
            item = next((item for index in range(len(self.dataset)) if (item := self._item(index)) is not None), (0, 0))
        if not isinstance(item, Mapping):
            if not isinstance(item, tuple | list) or len(item) < 2:
                raise InputError(f"Each item of {self.origin} must be (image, label), or a dict with both.")
            return 0, 1, []
        names = list(map(str, item))
        image = image_key(item, data.image_column, self.origin)
        others = [name for name in names if name != image]
        likely = label_names(others, data, image) or [name for name in others if not surely_names_groups(name)]
        label = others[chosen(others, [*map(others.index, likely)], data.label_column, "label_column", self.origin)]
        others = [name for name in others if name != label]
        return image, label, [others[column] for column in group_columns(others, data)]

    def _item(self, index: int) -> Any:
        with suppress(OSError):  # then it is None
            return self.dataset[index]

    def _label(self, item: Any) -> Any:
        return None if item is None else self._checked(plain_label(item[self.label_key], self.origin))

    def _checked(self, label: Any) -> str | int:
        if isinstance(label, str) and label.strip():
            return spelt(label, self.data)
        if isinstance(label, str) or not (label >= -1 and label % 1 == 0):
            raise InputError(
                f"The labels of {self.origin} must be names, or whole numbers from 0, not {label!r}. {ONE_LABEL_EACH}"
            )
        return int(label)

    def _read_columns(self, others: list[str]) -> list[list[Any]]:
        """The labels, and the values of the `others` keys."""
        size, labels = len(self.dataset), _own_column(self.dataset, self.label_key, _LISTS_OF_LABELS)
        columns = [column for key in others if (column := _own_column(self.dataset, key))]
        if labels is not None and len(labels) == size and len(columns) == len(others):
            checked = np.linspace(0, size - 1, _CHECKED).astype(int).tolist()
            if all(self._label(self._item(index)) in (None, labels[index]) for index in checked):
                return [[self._checked(label) for label in labels], *columns]
        rows = []
        with progress_bar(f"reading the {self.title} labels", size) as advance:
            for item in map(self._item, range(size)):
                rows.append([self._label(item), *(item and item.get(key) for key in others)])
                advance(1)
        return list(map(list, zip(*rows, strict=True)))


def _paired(images: Any, labels: Any) -> Any:
    if len(images) != len(labels):
        raise InputError(f"There are {len(images):,} images, but {len(labels):,} labels. Give one for each.")
    labels = labels.cpu().double().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
    pairs: Any = StackDataset(images, targets := flat_labels(labels, "the arrays").tolist())
    pairs.targets = targets
    return pairs


def _is_two_arrays(data: Any) -> bool:
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    images, labels = data
    if isinstance(images, np.ndarray | Tensor) and images.ndim != 1:
        are_masks = np.ndim(labels) > 2 and len(labels) == len(images) > 4  # and not one image's channels
        return images.ndim in (3, 4) and (np.ndim(labels) in (1, 2) or are_masks)
    is_listed = isinstance(images, tuple | list | np.ndarray) and len(images) > 2  # two may be an image and its label
    return is_listed and all(isinstance(image, Picture | str) for image in images[:2]) and hasattr(labels, "__len__")


def _are_items(data: Sequence[Any]) -> bool:
    """Whether a list is itself a data set."""
    first: Any = data[0] if data else None
    is_pair = isinstance(first, tuple | list) and len(first) == 2 and not _is_two_arrays(first)
    return isinstance(first, Mapping) or (is_pair and not isinstance(first[0], tuple | list | Mapping))


def _own_column(dataset: Any, key: Any, attributes: Sequence[str] = ()) -> list[Any] | None:
    """The list that many data sets keep, which spares decoding every image."""
    if isinstance(dataset, Subset):
        labels = _own_column(dataset.dataset, key, attributes)
        return labels and [labels[index] for index in dataset.indices]
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if key in getattr(dataset, "column_names", ()):
        return list(dataset[key])
    for name in attributes:
        labels = getattr(dataset, name, None)
        if isinstance(labels, list | tuple | np.ndarray | Tensor) and len(labels) == len(dataset):
            with suppress(TypeError, ValueError, LookupError):  # it is something else
                own = [sample[1] for sample in labels] if name.endswith("samples") else labels
                return flat_labels(np.asarray(own), "").tolist()
    return None


def _is_renumbered(dataset: Any, written: list[Any]) -> bool:
    """Whether a `target_transform` has changed the labels, and left the classes' names as they were."""
    if getattr(dataset, "target_transform", None) is None or not hasattr(dataset, "targets"):
        return False
    is_changed = any(new is not None and new != old for new, old in zip(written, dataset.targets, strict=False))
    return is_changed and list(getattr(dataset, "class_to_idx", ())) == list(getattr(dataset, "classes", ()))


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    return _innermost(dataset.dataset, dataset.indices[index]) if isinstance(dataset, Subset) else (dataset, index)


def _is_torchvisions(dataset: Any) -> bool:
    return getattr(type(dataset).__getitem__, "__module__", "").startswith("torchvision.datasets.")


def _classes(sources: dict[str, DatasetSource]) -> list[str]:
    labels = {label for source in sources.values() for label in source.written} - {None}
    if all(isinstance(label, str) for label in labels):
        check_class_count(len(labels), "the data")
        return sorted(labels)
    if any(isinstance(label, str) for label in labels) or -1 in labels:
        raise InputError("The labels of the data must be all names, or all whole numbers from 0.")
    train = sources["train"]
    names, count = train.class_names, max(labels) + 1
    check_class_count(count, "the data")
    if len(names) < count:
        return list(map(str, range(count)))
    return names[:count] if isinstance(train.dataset, Subset) and not hasattr(train.dataset, "classes") else names
