"""Fetching an archive, with a checksum and a progress bar."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

from nas.progress import progress_bar

_TIMEOUT_SECONDS = 20


def download(url: str, path: Path, md5: str) -> None:
    """Leaves the checked file at `path`, or raises OSError and changes nothing."""
    if path.is_file() and _digest(path) == md5:
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file, progress_bar(f"downloading {path.name}", response.length) as advance:
                while chunk := response.read(2**16):
                    advance(file.write(chunk))
        if _digest(partial) != md5:
            raise OSError("the file's checksum is wrong")
        partial.replace(path)
    except http.client.HTTPException as error:
        raise OSError(repr(error)) from None
    finally:
        if partial.is_file():
            partial.unlink()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
