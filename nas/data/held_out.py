"""Other images for a trained run: labelled ones to score, and unlabelled ones to name."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from nas.config import DataConfig
from nas.data.readers.python import as_picture, image_key
from nas.data.readers.root import read_root
from nas.data.readers.tree import listing, top_folder
from nas.data.sources import Picture, Relabelled, Sources
from nas.errors import InputError, listed


def labelled_images(root: Path, data: DataConfig, classes: list[str], are_unnamed: bool) -> Sources:
    """The test split of `root`, or else all of it, numbered as the run's `classes` are."""
    found, _ = read_root(root, data, known=classes)
    source = found.splits[split := "test" if "test" in found.splits else "train"]
    groups = {"test": found.groups[split]} if split in found.groups else {}
    if split != "test":
        found.notes.understood.append(f"{root} has no labelled test split, so all its labelled images are scored.")
    if are_unnamed and len(found.classes) == len(classes):  # the original scripts number them in sorted order
        return Sources(found.classes, {"test": source}, found.notes, found.group_column, groups)
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [
        repr(found.classes[label]) for label in np.unique(source.labels) if found.classes[label] not in numbers
    ]:
        raise InputError(
            f"{root} has {listed(unknown)}: a class that the training split lacks. Rename or remove it. "
            f"The run's classes are {listed(classes)}."
        )
    labels = np.array([numbers.get(name, -1) for name in found.classes])[source.labels]
    return Sources(classes, {"test": Relabelled(source, labels)}, found.notes, found.group_column, groups)


def named_pictures(images: Any, data: DataConfig) -> Iterator[tuple[str, Picture, bool]]:
    """Each picture with its name, and whether it was asked for by itself rather than found in a folder."""
    for number, image in enumerate(_each(images, data)):
        if isinstance(image, Mapping) and not image.keys() <= {"bytes", "path"}:  # a row, not an undecoded image
            wanted = data.image_column if data.image_column in image else None
            image = image[image_key(image, wanted, f"image {number}")]
        picture = as_picture(image[0] if isinstance(image, tuple) and image else image)  # a data set's item
        if picture is None:
            raise InputError(f"Image {number} is not a path, a PIL image, a file's bytes, an array or a tensor.")
        if not isinstance(picture, Path):
            yield f"image {number}", picture, True
        elif picture.is_dir() or picture.suffix.lower() == ".tar":
            top = top_folder(picture)
            top = top if top.has_images else top_folder(picture, frozenset({".npy"}))
            files = listing(top.tree, [(top, 0)])
            yield from ((str(picture / name), files.picture(index), False) for index, name in enumerate(files.names()))
        else:
            yield str(picture), picture, True


def _each(images: Any, data: DataConfig) -> Iterable[Any]:
    if isinstance(images, np.ndarray | Tensor):
        holds_numbers = isinstance(images, Tensor) or images.dtype.kind in "biuf"  # and not paths or images
        if images.ndim == 0 or (holds_numbers and images.ndim not in (2, 3, 4)):
            raise InputError(
                f"An array of shape {tuple(images.shape)} is no image. One image has 2 or 3 axes, and a batch 3 or 4."
            )
        # Three axes are one image, unless neither end can be its channels: then they are grey images.
        ends = (images.shape[0], images.shape[-1]) if images.ndim == 3 else ()
        is_one = images.ndim == 2 or any(end == data.channels for end in ends)
        is_one |= data.channels in (1, 3) and any(end in (1, 3) for end in ends) and images.shape[1:] != data.image_size
        return [images] if is_one else images
    if isinstance(images, Image.Image | Mapping) or (not isinstance(images, list) and as_picture(images) is not None):
        return [images]
    if hasattr(images, "__getitem__") and hasattr(images, "__len__"):
        return (images[index] for index in range(len(images)))
    return images if isinstance(images, Iterable) else [images]
