"""Files of many byte strings in the cache, each built once however many runs want it."""

import hashlib
import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from nas.common.files import cache_folder
from nas.common.locks import Busy, locked
from nas.config import DataConfig
from nas.data.sources import Unreadable
from nas.errors import InputError

_VERSION = 1  # of the layout: the strings, the offsets of their starts and of the last one's end, and their count


def cached_path(data: DataConfig, kind: str, key: object) -> Path:
    folder = Path(data.cache).expanduser() if data.cache else cache_folder()
    return folder / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.v{_VERSION}"


def file_stamp(path: Path) -> tuple[str, int, int, int] | None:
    """Changes when the file does, even if a copy of the same size and date replaces it."""
    try:
        status = path.stat()
    except OSError:
        return None
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def build_once(path: Path, blobs: Callable[[], Iterable[bytes]], wait: bool = True) -> bool:
    """Whether the file is now there. It may not be without `wait`, while another process builds it."""
    if _is_whole(path):
        return True
    partial = path.with_suffix(".partial")
    try:
        with locked(path.with_suffix(".lock"), f"filling the cache in {path.parent}", wait):
            if not _is_whole(path):
                try:
                    _write(partial, blobs())
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
    except Busy:
        return False
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {path.parent}: {error.strerror or error}. What is there is kept. "
            "Free some space, or set data.cache to another folder."
        ) from None
    return True


def read_blob(path: Path, number: int) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            offsets, _ = _offsets_at(file.fileno())
            start, end = struct.unpack("<2q", os.pread(file.fileno(), 16, offsets + 8 * number))
            return os.pread(file.fileno(), end - start, start)
    except (OSError, struct.error):
        raise Unreadable(f"its copy in {path} is gone") from None


def _write(path: Path, blobs: Iterable[bytes]) -> None:
    offsets = [0]
    with path.open("wb") as file:
        for blob in blobs:
            offsets.append(offsets[-1] + file.write(blob))
        file.write(np.array([*offsets, len(offsets) - 1], "<i8").tobytes())
        file.flush()
        os.fsync(file.fileno())


def _offsets_at(descriptor: int) -> tuple[int, int]:
    """Where the table of offsets starts, by the file's size and by its own last entry."""
    size = os.fstat(descriptor).st_size
    end, count = struct.unpack("<2q", os.pread(descriptor, 16, size - 16))
    return size - 8 * (count + 2), end


def _is_whole(path: Path) -> bool:
    with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
        by_size, by_entry = _offsets_at(file.fileno())
        return by_size == by_entry
    return False
