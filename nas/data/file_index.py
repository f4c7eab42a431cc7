"""The listing of the image files, kept with the run so that ranks and restarts neither repeat nor dispute it."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from nas.common.formats import LISTING
from nas.common.tensor_files import read_tensors, write_tensors
from nas.config import DataConfig
from nas.data.blobs import file_stamp
from nas.data.readers.root import base_of, read_root
from nas.data.sources import SPLITS, FileSource, Notes, Source, Sources
from nas.errors import InputError

_ARRAYS = {"paths": "paths", "ends": "ends", "classes": "labels", "members": "members"}  # as stored, and as held


def indexed_sources(root: Path, data: DataConfig, index: Path | None, fixed: bool) -> Sources:
    """With `fixed`, a run depends on the stored listing, and files added since are left out."""
    if index is not None and index.exists():
        tensors, facts = read_tensors(index, format=LISTING)
        if fixed or facts["stamp"] == _stamp(root, data, facts["visited"]):
            splits: dict[str, Source] = {}
            for split in (split for split in SPLITS if f"{split}.paths" in tensors):
                names = {held: f"{split}.{stored}" for stored, held in _ARRAYS.items()}
                arrays = {held: tensors[name].numpy() for held, name in names.items() if name in tensors}
                splits[split] = source = FileSource(base_of(root), **arrays)
                if split == "train":
                    _check_present(source)
            groups = {split: tensors[f"{split}.groups"].numpy() for split in splits if f"{split}.groups" in tensors}
            return Sources(facts["classes"], splits, Notes(**facts["notes"]), facts.get("group_column"), groups)
    sources, visited = read_root(root, data)
    if index is not None and visited:
        tensors = {
            f"{split}.{stored}": torch.from_numpy(array)
            for split, source in sources.splits.items()
            for stored, held in _ARRAYS.items()
            if (array := getattr(source, held)) is not None
        }
        tensors |= {f"{split}.groups": torch.from_numpy(groups) for split, groups in sources.groups.items()}
        facts = {"classes": sources.classes, "notes": asdict(sources.notes), "visited": visited}
        facts["group_column"] = sources.group_column
        write_tensors(index, tensors, facts | {"stamp": _stamp(root, data, visited)}, LISTING)
    elif index is not None:
        index.unlink(missing_ok=True)  # of other data, from a command that was refused
    return sources


def _stamp(root: Path, data: DataConfig, visited: list[str]) -> str:
    """Changes when a file comes to or leaves a folder, or a table changes."""
    columns = data.image_column, data.label_column, data.group_column, data.split_column, data.no_label, data.labels
    state = str(root), columns, [file_stamp(base_of(root) / path) for path in visited]
    return hashlib.sha256(repr(state).encode()).hexdigest()


def _check_present(source: FileSource) -> None:
    sample = [source.file(index) for index in np.linspace(0, len(source.labels) - 1, 16).astype(int)]
    if 2 * len(missing := [path for path in sample if not path.is_file()]) > len(sample):
        raise InputError(f"This run's images, such as {missing[0]}, are missing. Set data.root to where they are now.")
