"""Reading users' text files, writing ours safely, and finding the shipped ones."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from nas.errors import InputError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def shipped(folder: str) -> Path:
    """`configs` or `genotypes`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def cache_folder() -> Path:
    return user_cache_path("circular-nas")


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark and with plain newlines."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MB. Is it the right file?")
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Check the file, or save it as UTF-8.") from None


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write under a temporary name, then rename: a kill or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def writing_output(option: str = "--out") -> Iterator[None]:
    """Around writes to a place that the user named: a failure there is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}. Choose another {option}.") from None


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")
