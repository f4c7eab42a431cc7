"""Fetching an archive from a slow host: retried, resumed, checked, and by one run at a time."""

import hashlib
import http.client
import logging
import re
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.error import HTTPError, URLError

import tenacity

from nas.common.locks import locked
from nas.common.progress import progress_bar

log = logging.getLogger("nas")

_TIMEOUT_SECONDS = 20
_FRUITLESS_TRIES = 8
_PAUSE = tenacity.wait_exponential(max=30)


def download(url: str, path: Path, md5: str) -> None:
    """Leaves the checked file at `path`, or raises OSError and keeps what has arrived for the next call."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _sole_writer(path):
        if _has_checksum(path, md5):
            return
        transfer = _Transfer(url, path, md5)
        began_earlier = transfer.size > 0
        is_right = transfer.finish()
        if not is_right and began_earlier:
            log.info(f"The earlier part of {path.name} was damaged, so the download starts again.")
            is_right = transfer.finish()
        if not is_right:
            raise OSError("the file's checksum is wrong")


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    lock_file = path.with_name(f".{path.name}.lock")
    with locked(lock_file, f"downloading {path}"):
        try:
            yield
        finally:
            if not path.with_name(f".{path.name}.partial").exists():  # those who go on with it need the same lock
                lock_file.unlink(missing_ok=True)


@dataclass
class _Transfer:
    url: str
    path: Path
    md5: str
    reached_host: bool = False

    @property
    def partial(self) -> Path:
        return self.path.with_name(f".{self.path.name}.partial")

    @property
    def size(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    def finish(self) -> bool:
        """Whether the whole file was right. If so it takes its name, and if not it is removed."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            stop=tenacity.stop_after_attempt(_FRUITLESS_TRIES),
            wait=_PAUSE,
            before_sleep=lambda state: self._report(state.outcome.exception() if state.outcome else None),
            reraise=True,
        )
        while not retrying(self._advance):  # each call counts its tries afresh
            pass
        if _has_checksum(self.partial, self.md5):
            self.partial.replace(self.path)
            return True
        self.partial.unlink(missing_ok=True)
        return False

    def _advance(self) -> bool:
        """Whether the end has come. A fault that may pass is raised only if nothing new came before it."""
        before = self.size
        try:
            self._append_rest()
        except OSError as error:
            self.reached_host |= isinstance(error, HTTPError) or not isinstance(error, URLError)
            if self.size == before or not self._may_pass(error):
                raise
            self._report(error)
            return False
        return True

    def _append_rest(self) -> None:
        kept = self.size
        request = urllib.request.Request(self.url, headers={"Range": f"bytes={kept}-"} if kept else {})
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                self._append(response, kept)
        except HTTPError as error:
            error.close()
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # which says that nothing is left
                raise
        except http.client.HTTPException as error:
            raise ConnectionError(repr(error)) from None

    def _append(self, response: http.client.HTTPResponse, kept: int) -> None:
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        position, total = (int(span[1]), int(span[2])) if span else (0, response.length)
        with self.partial.open("ab") as file, progress_bar(f"downloading {self.path.name}", total, position) as advance:
            while chunk := response.read1(2**16):
                file.write(chunk[max(kept - position, 0) :])  # a host that ignores Range repeats what we have
                file.flush()
                position += len(chunk)
                advance(len(chunk))
        if total and position < total:
            raise ConnectionError("the connection closed early")
        # Without a length, a dropped connection looks like the end, so ask again while more comes.
        if not total and position > kept and not _has_checksum(self.partial, self.md5):
            raise ConnectionError("the connection may have closed early")

    def _may_pass(self, error: BaseException) -> bool:
        if isinstance(error, HTTPError):
            return error.code >= 500 or error.code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        if isinstance(error, URLError):  # no connection: a machine without a network should hear so at once
            return self.reached_host
        return isinstance(error, ConnectionError | TimeoutError | ssl.SSLError)

    def _report(self, error: BaseException | None) -> None:
        log.info(f"The download of {self.path.name} stopped at {self.size / 1e6:.1f} MB ({error}). Trying again.")


def _has_checksum(path: Path, md5: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5
