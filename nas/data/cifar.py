"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from their Python batches."""

import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nas.data.download import download
from nas.data.plain_pickle import load_plain_dict
from nas.data.sources import ArraySource, Sources
from nas.errors import InputError


@dataclass(frozen=True)
class Release:
    url: str
    md5: str
    folder: str
    train_files: tuple[str, ...]
    test_file: str
    meta_file: str
    label_prefix: str = ""


CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

RELEASES = {
    "cifar10": Release(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
        "cifar-10-batches-py",
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        "test_batch",
        "batches.meta",
    ),
    "cifar100": Release(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
        "cifar-100-python",
        ("train",),
        "test",
        "meta",
        label_prefix="fine_",
    ),
}


def cifar_folder(name: str, root: Path) -> Path | None:
    """The folder of batches, which is in `root` or is `root`, if there is one."""
    release = RELEASES[name]
    folder = root if (root / release.meta_file).is_file() else root / release.folder
    return folder if folder.is_dir() else None


def cifar_sources(name: str, root: Path) -> Sources:
    release = RELEASES[name]
    folder = cifar_folder(name, root) or _fetch(release, root)
    names = _field(folder / release.meta_file, f"{release.label_prefix}label_names")[0]
    classes = [name.decode() if isinstance(name, bytes) else str(name) for name in names]

    def read(files: tuple[str, ...]) -> ArraySource:
        images, labels = zip(*(_read_batch(folder / file, release, len(classes)) for file in files), strict=True)
        return ArraySource(torch.from_numpy(np.concatenate(images)), np.concatenate(labels))

    return Sources(classes, {"train": read(release.train_files), "test": read((release.test_file,))})


def _read_batch(path: Path, release: Release, classes: int) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = _field(path, "data", f"{release.label_prefix}labels")
    if pixels.dtype != np.uint8 or pixels.shape[1:] not in ((3072,), (3, 32, 32)) or labels.shape != pixels.shape[:1]:
        raise _damaged(path, "it does not hold 32×32 colour images with one label each")
    if labels.dtype.kind not in "iu" or ((labels < 0) | (labels >= classes)).any():
        raise _damaged(path, f"its labels are not all from 0 to {classes - 1}")
    return pixels.reshape(-1, 3, 32, 32), labels.astype(np.int64)


def _field(path: Path, *keys: str) -> list[Any]:
    try:
        content = load_plain_dict(path)
        return [np.atleast_1d(content[key]) for key in keys]
    except KeyError as error:
        raise _damaged(path, f"it has no {error}") from None
    except Exception as error:  # a broken pickle can raise anything
        raise _damaged(path, getattr(error, "strerror", None) or str(error)) from None


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(f"Cannot read {path}: {reason}. Check data.root, or remove {path.parent} to download it again.")


def _fetch(release: Release, root: Path) -> Path:
    archive = root / release.url.rpartition("/")[2]
    try:
        download(release.url, archive, release.md5)
        with tarfile.open(archive) as tar, tempfile.TemporaryDirectory(dir=root) as scratch:
            unpacked = Path(scratch) / release.folder
            unpacked.mkdir()
            for name in (*release.train_files, release.test_file, release.meta_file):
                member = tar.extractfile(f"{release.folder}/{name}")
                assert member is not None
                (unpacked / name).write_bytes(member.read())
            try:
                unpacked.rename(root / release.folder)
            except OSError:
                if not (root / release.folder).is_dir():  # another run may have got there first
                    raise
    except OSError as error:
        raise InputError(
            f"{root} has no {release.folder}, and the download of {release.url} failed: {error}. Try again, "
            f"put that archive in {root} yourself, or set data.root to the folder that holds {release.folder}."
        ) from None
    return root / release.folder
