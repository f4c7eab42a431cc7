"""What a run keeps of its data: the files' listing, and each image's label and digest.

Ranks and restarts then neither repeat nor dispute the listing, and a change of the data is noticed.
"""

import hashlib
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nas.common.formats import LISTING
from nas.common.machine import release_freed_memory
from nas.common.tensor_files import read_tensors, write_tensors
from nas.config import DataConfig
from nas.data.blobs import file_stamp
from nas.data.digests import Digests, bytes_of_each, digested
from nas.data.readers.root import base_of
from nas.data.sources import SPLITS, FileSource, Notes, Source, Sources
from nas.data.splits import Split

LARGE_LISTING = 200_000  # images, from which the memory that was freed on the way is worth returning
_LISTED = ("paths", "ends", "members")


@dataclass
class Inventory:
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # under SPLIT.NAME
    facts: dict[str, Any] = field(default_factory=dict)
    is_stored: bool = False

    @classmethod
    def read(cls, path: Path | None) -> "Inventory":
        if path is None or not path.exists():
            return cls()
        tensors, facts = read_tensors(path, format=LISTING)
        return cls({name: tensor.numpy() for name, tensor in tensors.items()}, facts, is_stored=True)

    @classmethod
    def of(cls, sources: Sources, data: DataConfig, visited: list[str]) -> "Inventory":
        """`visited` has the paths that were read to list the images, if they are files."""
        arrays = {f"{split}.groups": groups for split, groups in sources.groups.items()}
        for split, source in sources.splits.items():
            own = {name: getattr(source, name) for name in _LISTED} if visited else {}
            own["classes"] = source.labels
            arrays |= {f"{split}.{name}": array for name, array in own.items() if array is not None}
        facts = {"classes": sources.classes, "notes": asdict(sources.notes), "group_column": sources.group_column}
        return cls(arrays, facts | {"visited": visited, "stamp": _stamp(data, visited)})

    def write(self, path: Path) -> None:
        if not self.arrays:
            path.unlink(missing_ok=True)  # of other data, from a command that stored nothing else
        elif not self.is_stored:
            if sum(map(len, self.of_splits("classes").values())) > LARGE_LISTING:
                release_freed_memory()  # writing holds it twice more
            tensors = {
                name: torch.from_numpy(np.require(array, requirements="W")) for name, array in self.arrays.items()
            }
            write_tensors(path, tensors, self.facts, LISTING)

    @property
    def lists_files(self) -> bool:
        return "train.paths" in self.arrays

    def is_current(self, data: DataConfig) -> bool:
        return bool(self.facts["stamp"] == _stamp(data, self.facts["visited"]))

    def of_splits(self, name: str) -> dict[str, np.ndarray]:
        return {split: self.arrays[f"{split}.{name}"] for split in SPLITS if f"{split}.{name}" in self.arrays}

    def sources(self, root: Path) -> Sources:
        splits: dict[str, Source] = {}
        for split, labels in self.of_splits("classes").items():
            paths, ends = (self.arrays[f"{split}.{name}"] for name in ("paths", "ends"))
            splits[split] = FileSource(base_of(root), paths, ends, labels, self.arrays.get(f"{split}.members"))
        notes = Notes(**{kind: list(own) for kind, own in self.facts["notes"].items()})
        return Sources(self.facts["classes"], splits, notes, self.facts["group_column"], self.of_splits("groups"))

    def digests(self) -> dict[str, Digests]:
        stamps = self.of_splits("stamps")
        return {split: Digests(values, stamps[split]) for split, values in self.of_splits("digests").items()}

    def add_digests(self, sources: Sources, workers: int, sample: int | None) -> None:
        self.facts["bytes_of_each"] = most = bytes_of_each(sum(len(own.labels) for own in sources.splits.values()))
        for split, source in sources.splits.items():
            self.keep(split, digested(source, most, workers, sample))

    def note_training(self, split: Split) -> None:
        if "train.digests" in self.arrays:
            self.arrays["train.trained"] = np.isin(np.arange(len(split.source.labels)), split.indices)

    def are_trained(self, source: Source, workers: int) -> np.ndarray:
        """Which of these images are copies of the run's training images."""
        if "train.trained" not in self.arrays:
            return np.zeros(len(source.labels), bool)
        values = digested(source, self.facts["bytes_of_each"], workers).values
        return np.isin(values, self.arrays["train.digests"][self.arrays["train.trained"]]) & (values != 0)

    def trained_groups(self) -> np.ndarray:
        if not {"train.groups", "train.trained"} <= self.arrays.keys():
            return np.zeros(0, np.int64)
        return np.setdiff1d(self.arrays["train.groups"][self.arrays["train.trained"]], [-1])

    def keep(self, split: str, digests: Digests) -> None:
        self.arrays |= {f"{split}.digests": digests.values, f"{split}.stamps": digests.stamps}
        self.is_stored = False


def _stamp(data: DataConfig, visited: list[str]) -> str:
    """Changes when a file comes to or leaves a folder, or a table changes."""
    root = Path(os.path.abspath(os.path.expanduser(data.root or "")))
    settings = data.image_column, data.label_column, data.split_column, data.no_label, data.labels
    base = base_of(root)
    return hashlib.sha256(
        repr((str(root), settings, [file_stamp(base / path) for path in visited])).encode()
    ).hexdigest()
