"""A folder's listing, kept with the run so that ranks and restarts neither repeat it nor disagree on it."""

import hashlib
from pathlib import Path

from nas.data.folders import folder_sources, split_folders, subfolders
from nas.data.sources import FileSource, Sources
from nas.errors import InputError
from nas.tensor_files import read_tensors, write_tensors

_SPLITS = ("train", "test", "validation")
_ARRAYS = ("paths", "ends", "classes")


def indexed_sources(root: Path, index: Path | None, fixed: bool) -> Sources:
    """With `fixed`, a run depends on the stored listing, and files added since are left out."""
    if index is None:
        return folder_sources(root)
    stamp = None if fixed and index.exists() else _stamp(root)
    if index.exists():
        tensors, facts = read_tensors(index)
        if stamp in (None, facts["stamp"]):
            splits = [
                FileSource(root, *(tensors[f"{split}.{array}"] for array in _ARRAYS))
                for split in _SPLITS
                if f"{split}.paths" in tensors
            ]
            _check_present(splits[0])
            return Sources(facts["classes"], *splits)
    sources = folder_sources(root)
    listed = {split: source for split in _SPLITS if (source := getattr(sources, split))}
    tensors = {f"{split}.{array}": getattr(source, array) for split, source in listed.items() for array in _ARRAYS}
    write_tensors(index, tensors, {"classes": sources.classes, "stamp": stamp})
    return sources


def _stamp(root: Path) -> str:
    """Changes when a file comes to or leaves a class folder."""
    folders = [folder for split in split_folders(root).values() for folder in subfolders(split)]
    state = [(str(folder.resolve()), folder.stat().st_mtime_ns) for folder in folders]
    return hashlib.sha256(repr(state).encode()).hexdigest()


def _check_present(source: FileSource) -> None:
    count = len(source.labels)
    sample = [source.picture(index) for index in range(0, count, max(count // 16, 1))]
    if 2 * len(missing := [path for path in sample if not path.exists()]) > len(sample):
        raise InputError(f"This run's images, such as {missing[0]}, are missing. Set data.root to where they are now.")
