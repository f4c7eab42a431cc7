"""A number for each image's content, by which copies and changes are known."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nas.common.progress import progress_bar
from nas.data.readers.python import DatasetSource
from nas.data.sources import ArraySource, FileSource, Picture, Source, Unreadable
from nas.data.workers import in_workers

_READ_BYTES, _LEAST_BYTES = 2**32, 2**12  # of a whole set's files, and of each
_PIECES = 4  # of a file that is read in part
_BLOCK = 2**24
_JOB, _FEW = 1024, 8192  # images; fewer than these are not worth a worker
_REPEATED = 64


@dataclass(frozen=True)
class Digests:
    """Of a source's images. 0 is unknown, and an odd one stands for a file of which only pieces were read."""

    values: np.ndarray
    stamps: np.ndarray  # of each image's file, where it has one: while that stands, so does the value


def bytes_of_each(images: int) -> int:
    """How much of each file a set of that many can afford to read."""
    return max(_READ_BYTES // images, _LEAST_BYTES)


def digested(source: Source, most_bytes: int, workers: int, sample: int | None = None) -> Digests:
    """Images have the same value only if they are copies. With a `sample`, only so many get one."""
    count, reader = len(source.labels), _Reader(source, most_bytes)
    found = Digests(np.zeros(count, np.int64), np.zeros(count, np.int64))
    if isinstance(source, DatasetSource) and not _is_repeatable(reader):
        return found
    rows = np.arange(0, count, 1 if sample is None else -(-count // sample))
    found.values[rows], found.stamps[rows] = _read(reader, rows, workers)
    if len(partial := np.flatnonzero(found.values % 2)):
        _, inverse, counts = np.unique(found.values[partial], return_inverse=True, return_counts=True)
        doubtful = partial[counts[inverse] > 1]
        found.values[doubtful] = _read_whole(reader, doubtful, found.stamps, workers)
    return found


def digested_again(source: Source, most_bytes: int, workers: int, before: Digests) -> Digests:
    """Comparable with `before`. A file whose stamp stands is not read."""
    reader, rows = _Reader(source, most_bytes, before), np.flatnonzero(before.values)
    found = Digests(np.zeros_like(before.values), np.zeros_like(before.stamps))
    found.values[rows], found.stamps[rows] = _read(reader, rows, workers)
    were_whole = np.flatnonzero(found.values % 2 > before.values % 2)
    found.values[were_whole] = _read_whole(reader, were_whole, found.stamps, workers)
    return found


@dataclass(frozen=True)
class _Reader:
    source: Source
    most_bytes: int
    before: Digests | None = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """The values, and the stamps."""
        found, root = [], os.path.join(os.fsencode(getattr(self.source, "root", "")), b"")
        for row in rows.tolist():
            try:
                found.append(self._of_row(row, root))
            except (OSError, ValueError, Unreadable):
                found.append((0, 0))  # it is named when it is decoded
        return np.array(found, np.int64).reshape(-1, 2).T

    def _of_row(self, row: int, root: bytes) -> tuple[int, int]:
        source, stamp = self.source, 0
        is_a_file = isinstance(source, FileSource) and (source.members is None or source.members[row, 0] < 0)
        if isinstance(source, FileSource) and is_a_file:  # a Path, or even a join, would cost more than the reading
            name = source.path(row)
            path: bytes | Path = name if name.startswith(b"/") else root + name
        else:
            path = source.file(row) if hasattr(source, "file") else b""
        if path:
            status = os.stat(path)
            stamp = hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, is_a_file or ~row))
            if self.before is not None and stamp == self.before.stamps[row]:
                return self.before.values[row], stamp
        if isinstance(source, FileSource):
            offset, size = (0, status.st_size) if is_a_file or source.members is None else source.members[row, 1:]
            return self._of_file(path, int(offset), int(size)), stamp
        picture = source.original(row) if isinstance(source, DatasetSource) else None
        picture = source.picture(row) if picture is None else picture
        if isinstance(picture, Path):
            return self._of_file(picture, 0, picture.stat().st_size), stamp
        return _value(_content(picture)), stamp

    def _of_file(self, path: bytes | Path, offset: int, size: int) -> int:
        if size <= min(self.most_bytes, _BLOCK):
            pieces = [(0, size)]
        elif size <= self.most_bytes:
            pieces = [(start, min(_BLOCK, size - start)) for start in range(0, size, _BLOCK)]
        else:
            length = self.most_bytes // _PIECES
            pieces = [((size - length) * number // (_PIECES - 1), length) for number in range(_PIECES)]
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            value = _value(os.pread(file, length, offset + start) for start, length in pieces)
        finally:
            os.close(file)
        return value if size <= self.most_bytes else (value ^ size << 1) | 1


def _content(picture: Picture) -> Iterator[bytes]:
    if isinstance(picture, Image.Image):
        yield repr((picture.mode, picture.size, picture.getpalette())).encode()
        yield picture.tobytes()
    elif isinstance(picture, Tensor | np.ndarray):
        yield repr(tuple(picture.shape)).encode()
        if isinstance(picture, Tensor):  # NumPy lacks some of its types
            picture = picture.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        yield picture.tobytes()
    elif isinstance(picture, bytes):
        yield picture


def _value(pieces: Iterator[bytes]) -> int:
    digest, size = hashlib.sha1(usedforsecurity=False), 0
    for piece in pieces:
        digest.update(piece)
        size += len(piece)
    return int.from_bytes(digest.digest()[:8], signed=True) & ~1 if size else 0


def _read(reader: _Reader, rows: np.ndarray, workers: int) -> np.ndarray:
    found, done = np.zeros((2, len(rows)), np.int64), 0
    jobs = (rows[start : start + _JOB] for start in range(0, len(rows), _JOB))
    workers = 0 if len(rows) < _FEW or isinstance(reader.source, ArraySource) else workers
    with (
        progress_bar("fingerprinting the images", len(rows)) as advance,
        closing(in_workers(reader, jobs, workers)) as parts,
    ):
        for part in parts:
            found[:, done : (done := done + part.shape[1])] = part
            advance(part.shape[1])
    return found


def _read_whole(reader: _Reader, rows: np.ndarray, stamps: np.ndarray, workers: int) -> np.ndarray:
    """Links to one file are read once."""
    _, firsts, inverse = np.unique(np.where(stamps[rows], stamps[rows], rows), return_index=True, return_inverse=True)
    return _read(replace(reader, most_bytes=2**63, before=None), rows[firsts], workers)[0][inverse]


def _is_repeatable(reader: _Reader) -> bool:
    """A user's data set may draw from a generator that we cannot seed."""
    rows = np.arange(_REPEATED) % len(reader.source.labels)
    return np.array_equal(reader(rows), reader(rows))
