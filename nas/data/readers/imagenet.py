"""The labels of ImageNet's flat validation images, from its development kit."""

import io
import re
import tarfile
from pathlib import Path

import numpy as np

from nas.data.readers.tree import Folder, listing
from nas.data.sources import Notes, Sources
from nas.errors import InputError

_TRUTH, _META = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"
_KIT = "ILSVRC2012_devkit_t12"
_NUMBERED = re.compile(r"ILSVRC2012_val_(\d{8})\.\w+$", re.IGNORECASE)


def devkit_labels(images: Folder, trail: list[Folder]) -> Sources | None:
    places = [images.location, *(folder.location for folder in reversed(trail)), trail[0].location.absolute().parent]
    kits = [kit for place in places for kit in (place / _KIT / "data", place / "data", place) if (kit / _META).exists()]
    kits += [path for place in places if (path := place / f"{_KIT}.tar.gz").is_file()]
    files = listing(images.tree, [(images, 0)])
    if not kits or not any(matches := [_NUMBERED.search(name) for name in files.names()]):
        return None
    synsets = _read_kit(kits[0])
    numbers = np.array([int(match[1]) if match else 0 for match in matches])
    known = np.flatnonzero((numbers >= 1) & (numbers <= len(synsets)))
    classes, labels = np.unique(synsets[numbers[known] - 1], return_inverse=True)
    notes = Notes([f"The labels of {images} are those of {kits[0]}."])
    if lacking := len(numbers) - len(known):
        notes.warnings.append(f"Left out {lacking:,} image(s) of {images}, which the development kit does not label.")
    return Sources(classes.tolist(), {"test": files.selected(known, labels)}, notes)


def _read_kit(kit: Path) -> np.ndarray:
    """Each validation image's synset, such as n01440764. The kit numbers them in an order of its own."""
    from scipy.io import loadmat

    try:
        truth, meta = (_read(kit, name) for name in (_TRUTH, _META))
        table = np.atleast_1d(loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"])
        synsets = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in table}
        return np.array([synsets[int(number)] for number in truth.split()])
    except Exception as error:  # a damaged .mat can raise anything
        raise InputError(f"Cannot read ImageNet's development kit in {kit} ({error}). Download it again.") from None


def _read(kit: Path, name: str) -> bytes:
    if kit.is_dir():
        return (kit / name).read_bytes()
    with tarfile.open(kit) as tar:
        return (tar.extractfile(f"{_KIT}/data/{name}") or io.BytesIO()).read()
