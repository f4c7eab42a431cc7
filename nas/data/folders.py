"""Finding the splits, classes and images in a folder."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from nas.data.sources import FileSource, Sources
from nas.errors import InputError

log = logging.getLogger("nas")

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
}


def folder_sources(root: Path) -> Sources:
    """Lists `root`: split folders of class folders, or class folders alone."""
    splits = split_folders(root)
    train, classes = list_classes(root, splits.pop("train"))
    if len(classes) < 2:
        raise InputError(
            f"Found {len(classes)} class folder(s) with images in {root}, and need at least 2. "
            "Arrange the images as ROOT/train/CLASS/image.jpg or ROOT/CLASS/image.jpg, and set data.root=ROOT."
        )
    held_out = {split: list_classes(root, folder, classes)[0] for split, folder in splits.items()}
    labelled = [source for source in held_out.values() if len(source.labels)]
    for split, source in held_out.items():
        if not len(source.labels) and labelled:
            log.warning(f"Ignoring {splits[split]}, which has no class folders with images.")
        elif not len(source.labels):
            raise InputError(
                f"{splits[split]} has no class folders with images. Move each image into a folder named as its "
                f"class is in the training split, such as {splits[split] / classes[0]}. For ImageNet's flat "
                "val, the devkit's ILSVRC2012_validation_ground_truth.txt and meta.mat give each file's class."
            )
    return Sources(classes, train, *labelled)  # with one held-out split, that one is the test split


def split_folders(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise InputError(f"data.root is {root}, which is not a folder. Set it to the folder of your images.")
    found = _named_splits(root)
    if "train" in found and (subfolders(found["train"]) or len(found) > 1):  # or else it is a class
        return found
    if nested := [folder for folder in found.values() if subfolders(folder)]:
        raise InputError(f"{root} has the split '{nested[0].name}' but no 'train'. Name the training split so.")
    return {"train": root}


def held_out_folder(root: Path) -> Path:
    """The folder of classes to score: the test or validation split of `root`, or `root` itself."""
    found = _named_splits(root)
    return next((found[name] for name in ("test", "validation") if name in found and subfolders(found[name])), root)


def _named_splits(root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for split, names in _SPLIT_NAMES.items():
        matches = [folder for folder in subfolders(root) if folder.name.lower() in names]
        if len(matches) > 1:
            raise InputError(f"Both {matches[0]} and {matches[1]} could be the {split} split. Rename one.")
        if matches:
            found[split] = matches[0]
    return found


def list_classes(root: Path, folder: Path, known: list[str] | None = None) -> tuple[FileSource, list[str]]:
    """The images in the class folders of `folder`. With `known` classes, labels follow that list."""
    labels = {name: label for label, name in enumerate(known or ())}
    paths: list[bytes] = []
    lengths: list[int] = []
    counts: list[tuple[int, int]] = []
    for class_folder in subfolders(folder):
        prefix = os.fsencode(class_folder.relative_to(root)) + b"/"
        files = [prefix + os.fsencode(name) for name in image_files(class_folder)]
        if not files:
            continue
        # macOS and Linux spell accents differently.
        name = unicodedata.normalize("NFC", os.fsencode(class_folder.name).decode(errors="replace"))
        if known is not None and name not in labels:
            raise InputError(f"{class_folder} is a class that the training split lacks. Rename or remove it.")
        counts.append((labels.setdefault(name, len(labels)), len(files)))
        paths.append(b"".join(files))
        lengths += map(len, files)
    classes, repeats = np.array(counts, dtype=np.int64).reshape(-1, 2).T
    arrays = (
        np.frombuffer(bytearray().join(paths), np.uint8),
        np.cumsum(lengths, dtype=np.int64),
        classes.repeat(repeats),
    )
    return FileSource(root, *map(torch.from_numpy, arrays)), list(labels)


def image_files(folder: str | Path, parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Relative paths of the images under `folder`, in order."""
    if (real := os.path.realpath(folder)) in parents:  # a link back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in image_files(entry.path, (*parents, real)))
        elif entry.name.lower().endswith(EXTENSIONS):
            yield entry.name


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in ("__MACOSX", "@eaDir")]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: entry.name)
