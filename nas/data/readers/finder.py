"""Finding the images that a table names, with or without their suffix and folder, among a million."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

import numpy as np

from nas.data.readers.names import composed, role
from nas.data.readers.rows import NO_SPLIT
from nas.data.readers.tree import Folder, listing
from nas.data.sources import SPLITS, FileSource

MISSING, SEVERAL = -1, -2

_DEEPEST = 4  # of a path's last parts that are looked up; further ones only break ties
_MOST_TIED = 100


class Finder:
    """Holds hashes of the paths' last parts. A dict of the paths would take ten times the memory."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.suffixes = folder, folder.tree.suffixes
        self.first_tie: list[str] = []  # two images that one cell could name
        self.base = os.path.abspath(folder.tree.base).rstrip("/") + "/"
        self._index = lru_cache(maxsize=3)(self._build_index)

    @cached_property
    def files(self) -> FileSource:
        return listing(self.folder.tree, [(self.folder, 0)])

    @cached_property
    def splits(self) -> np.ndarray:
        """For each image, the split that its folder is named after."""
        of_folder = lru_cache(maxsize=1024)(_split_of_folder)
        folders = (name.rpartition("/")[0] for name in self.files.names())
        return np.fromiter(map(of_folder, folders), np.int8, len(self.files.labels))

    @cached_property
    def _splits_share_names(self) -> bool:
        keys, order = self._index(1, False)
        splits = self.splits[order]
        return bool(((keys[1:] == keys[:-1]) & (splits[1:] != splits[:-1])).any())

    def count_named(self, cells: Sequence[str], depth: int = 1) -> int:
        """How many of these different texts name an image."""
        keys, _ = self._index(depth, False)
        return int(_spans(keys, self._hashes(list({_path(cell) for cell in cells}), depth))[1].astype(bool).sum())

    def best_depth(self, cells: Sequence[str]) -> int:
        """How many of the paths' last parts agree with the folders here. Earlier ones may be another machine's."""
        for depth in range(2, _DEEPEST + 1):
            long = [cell for cell in cells if _path(cell).count("/") >= depth - 1]
            if not long or 2 * self.count_named(long, depth) < max(self.count_named(long), 1):
                return depth - 1
        return _DEEPEST

    def find(self, cells: Sequence[str], depth: int, splits: np.ndarray) -> np.ndarray:
        """Each cell's image, `MISSING` or `SEVERAL`. A bare name is sought in its split, if splits share names."""
        paths = [_path(cell) for cell in cells]
        depths = np.array([min(path.count("/") + 1, depth) for path in paths])
        found = np.full(len(paths), MISSING)
        for own in np.unique(depths).tolist():
            rows = np.flatnonzero(depths == own)
            hashes = self._hashes([paths[row] for row in rows], own)
            if own == 1 and self._splits_share_names:
                is_there = np.isin(splits[rows], self._splits_present)
                for split in (NO_SPLIT, np.where(is_there, splits[rows], 0)):
                    hits = self._look_up(self._index(1, True), hashes + split, paths, rows)
                    found[rows] = np.where(hits == MISSING, found[rows], hits)
            else:
                found[rows] = self._look_up(self._index(own, False), hashes, paths, rows)
        return found

    def places(self, names: Iterable[str]) -> np.ndarray:
        """Of images that are named as `files` names them. It is `MISSING` for others."""
        ours, theirs = (np.fromiter(map(hash, each), np.int64) for each in (self.files.names(), names))
        order = np.argsort(ours)
        starts, counts = _spans(ours[order], theirs)
        return np.where(counts, order[starts % len(order)], MISSING)

    @cached_property
    def _splits_present(self) -> np.ndarray:
        return np.setdiff1d(np.unique(self.splits), [NO_SPLIT])

    def _look_up(
        self, index: tuple[np.ndarray, np.ndarray], hashes: np.ndarray, paths: list[str], rows: np.ndarray
    ) -> np.ndarray:
        keys, order = index
        starts, counts = _spans(keys, hashes)
        found = np.where(counts > 1, SEVERAL, MISSING)
        found[counts == 1] = order[starts[counts == 1]]
        for place in np.flatnonzero((counts > 1) & (counts <= _MOST_TIED)):
            found[place] = self._break_tie(paths[rows[place]], order[starts[place] : starts[place] + counts[place]])
        if not self.first_tie and len(ties := starts[found == SEVERAL]):
            self.first_tie = [self.files.name(index) for index in order[ties[0] : ties[0] + 2]]
        return found

    def _break_tie(self, path: str, tied: np.ndarray) -> int:
        """The file that the path leads to from here; or else the one whose end is spelt most like it."""
        names = [composed(self.files.name(index)) for index in tied]
        spellings = [(name, os.path.splitext(name)[0]) for name in names]
        scores = [
            (path in own, max(_shared_parts(path, self.base + spelling) for spelling in own)) for own in spellings
        ]
        return int(tied[scores.index(max(scores))]) if scores.count(max(scores)) == 1 else SEVERAL

    def _build_index(self, depth: int, by_split: bool) -> tuple[np.ndarray, np.ndarray]:
        paths = (self.base + name if name[0] != "." else _path(self.base + name) for name in self.files.names())
        keys = np.fromiter((self._hash(path, depth) for path in paths), np.int64, len(self.files.labels))
        keys += self.splits if by_split else 0
        order = np.argsort(keys, kind="stable").astype(np.int32)
        return keys[order], order

    def _hashes(self, paths: Sequence[str], depth: int) -> np.ndarray:
        return np.array([self._hash(path, depth) for path in paths], np.int64)

    def _hash(self, path: str, depth: int) -> int:
        tail = "/".join(path.rsplit("/", depth)[-depth:]).lower()
        dot = tail.rfind(".")
        return hash(composed(tail[:dot] if tail[dot:] in self.suffixes else tail))


def _path(cell: str) -> str:
    path = composed(cell.strip().replace("\\", "/"))
    return os.path.normpath(path).lstrip("/") if "/" in path else path


def _spans(keys: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = np.searchsorted(keys, hashes)
    return starts, np.searchsorted(keys, hashes, "right") - starts


def _shared_parts(first: str, second: str) -> int:
    pairs = zip(reversed(first.split("/")), reversed(second.split("/")), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _split_of_folder(path: str) -> int:
    return next((SPLITS.index(split) for name in path.split("/") if (split := role(name)) in SPLITS), NO_SPLIT)
