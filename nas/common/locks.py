"""One process at a time, also on cluster file systems that have no locks."""

import errno
import fcntl
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nas.common.ticking import every

log = logging.getLogger("nas")

UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)  # how a file system says that it has none
_BEAT_SECONDS, _DEAD_SECONDS, _POLL_SECONDS = 1.0, 15.0, 0.1


class Busy(Exception):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path, work: str, wait: bool = True) -> Iterator[None]:
    """`work` is what the holder does, such as "downloading X". Without `wait`, a held lock raises `Busy`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file, ExitStack() as stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise Busy from None
            log.info(f"Waiting for another run, which is {work}.")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            stack.enter_context(leased(path, work, wait))
        yield


@contextmanager
def leased(path: Path, work: str, wait: bool) -> Iterator[None]:
    """In place of a lock on `path`: a marker that its holder keeps rewriting. A killed holder's is taken over."""
    marker, holder = path.with_name(f"{path.name}.held"), secrets.token_hex(8)
    if not _created(marker):
        log.info(f"Waiting for another run, which may be {work}. If {marker} stops changing, that run has died.")
        while not _created(marker):
            _watch(marker, wait)

    def beat() -> None:
        with suppress(OSError), marker.open("r+") as file:
            file.write(f"{holder} {time.monotonic_ns()}")

    try:
        with every(_BEAT_SECONDS, beat):
            yield
    finally:
        marker.unlink(missing_ok=True)


def _created(marker: Path) -> bool:
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _watch(marker: Path, wait: bool) -> None:
    """Until it is gone. Its content is watched, since the nodes' clocks differ and NFS caches a file's times."""
    with suppress(FileNotFoundError):
        seen, since = marker.read_bytes(), time.monotonic()
        while time.monotonic() - since < _DEAD_SECONDS:
            time.sleep(_POLL_SECONDS)
            if (content := marker.read_bytes()) != seen:
                if not wait:
                    raise Busy
                seen, since = content, time.monotonic()
        os.unlink(marker)
