"""Finding the images that a table names, with or without their suffix and folder, among a million."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np

from nas.data.readers.names import composed, role
from nas.data.readers.rows import NO_SPLIT
from nas.data.readers.tree import Folder, listing
from nas.data.sources import SPLITS, FileSource

MISSING, SEVERAL = -1, -2

_DEEPEST = 4  # of a path's last parts that are looked up
_MOST_TIED = 100


class Finder:
    """Holds hashes of the paths' last parts. A dict of the paths would take ten times the memory."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.suffixes = folder, folder.tree.suffixes
        self.base = os.path.abspath(folder.tree.base).rstrip("/") + "/"
        self.first_tie = ""  # a cell that could name two images
        self._index = lru_cache(maxsize=3)(self._build_index)

    @cached_property
    def files(self) -> FileSource:
        return listing(self.folder.tree, [(self.folder, 0)])

    @cached_property
    def splits(self) -> np.ndarray:
        """For each image, the split that its folder is named after."""
        return np.fromiter((_split_of_folder(name.rpartition("/")[0]) for name in self.files.names()), np.int8)

    def count_named(self, cells: Sequence[str], depth: int = 1) -> int:
        """How many of these different texts name an image."""
        return int(np.count_nonzero(_spans(self._index(depth)[0], self._hashes(set(map(_path, cells)), depth))[1]))

    def best_depth(self, cells: Sequence[str]) -> int:
        """How many of the paths' last parts agree with the folders here. Earlier ones may be another machine's."""
        for depth in range(2, _DEEPEST + 1):
            long = [cell for cell in cells if _path(cell).count("/") >= depth - 1]
            if not long or 2 * self.count_named(long, depth) < max(self.count_named(long), 1):
                return depth - 1
        return _DEEPEST

    def find(self, cells: Sequence[str], depth: int, splits: np.ndarray) -> np.ndarray:
        """Each cell's image, `MISSING` or `SEVERAL`. A bare name is sought in its split, if splits share names."""
        paths = np.array([_path(cell) for cell in cells], object)
        depths, found = np.array([min(path.count("/") + 1, depth) for path in paths]), np.full(len(paths), MISSING)
        for own in np.unique(depths).tolist():
            rows, (keys, order) = np.flatnonzero(depths == own), self._index(own)
            starts, counts = _spans(keys, self._hashes(paths[rows], own))
            found[rows] = np.where(counts == 1, order[starts % len(order)], np.where(counts, SEVERAL, MISSING))
            shared = self._sharing_splits if own == 1 else []
            sought = np.where(np.isin(splits[rows], shared), splits[rows], 0)
            is_astray = (counts == 1) & (self.splits[found[rows]] != sought) if shared else False
            for place in np.flatnonzero(is_astray | (counts > 1) & (counts <= _MOST_TIED)):
                tied = order[starts[place] :][: counts[place]]
                split = sought[place] if sought[place] in self.splits[tied] else NO_SPLIT
                tied = tied[self.splits[tied] == split] if shared else tied
                found[rows[place]] = self._only_one(paths[rows[place]], tied.tolist())
        return found

    def places(self, names: Iterable[str]) -> np.ndarray:
        """Of images that are named as `files` names them. It is `MISSING` for others."""
        ours, theirs = (np.fromiter(map(hash, each), np.int64) for each in (self.files.names(), names))
        starts, counts = _spans(ours[order := np.argsort(ours)], theirs)
        return np.where(counts, order[starts % len(order)], MISSING)

    @cached_property
    def _sharing_splits(self) -> list[int]:
        """The folders' splits, if a name is in two of them."""
        keys, order = self._index(1)
        is_shared = ((np.diff(keys) == 0) & (np.diff(self.splits[order]) != 0)).any()
        return np.setdiff1d(self.splits, [NO_SPLIT]).tolist() if is_shared else []

    def _only_one(self, path: str, tied: list[int]) -> int:
        """Of namesakes, the one that the path leads to from here; or else the one whose end is spelt as it is."""
        names = {index: composed(self.files.name(index)) for index in tied}
        exact = [index for index, name in names.items() if path in (name, os.path.splitext(name)[0])]
        ends = [index for index, name in names.items() if f"/{path}".endswith(f"/{name}") or name.endswith(f"/{path}")]
        if len(best := exact or ends or tied) > 1:
            self.first_tie = self.first_tie or f" '{path}' could be {names[best[0]]} or {names[best[1]]}."
        return SEVERAL if best[1:] else best[0] if best else MISSING

    def _build_index(self, depth: int) -> tuple[np.ndarray, np.ndarray]:
        paths = (self.base + name if name[0] != "." else _path(self.base + name) for name in self.files.names())
        order = np.argsort(keys := self._hashes(paths, depth), kind="stable").astype(np.int32)
        return keys[order], order

    def _hashes(self, paths: Iterable[str], depth: int) -> np.ndarray:
        tails = ("/".join(path.rsplit("/", depth)[-depth:]).lower() for path in paths)
        stems = (tail[:dot] if tail[(dot := tail.rfind(".")) :] in self.suffixes else tail for tail in tails)
        return np.fromiter(map(hash, map(composed, stems)), np.int64)


def _path(cell: str) -> str:
    path = composed(cell.strip().replace("\\", "/"))
    return os.path.normpath(path).lstrip("/") if "/" in path else path


def _spans(keys: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = np.searchsorted(keys, hashes)
    return starts, np.searchsorted(keys, hashes, "right") - starts


@lru_cache(maxsize=1024)
def _split_of_folder(path: str) -> int:
    return next((SPLITS.index(split) for name in path.split("/") if (split := role(name)) in SPLITS), NO_SPLIT)
