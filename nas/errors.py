"""The errors that reach users as a message instead of a traceback. They, and the log, escape what they quote."""

import difflib
import logging
import re
from collections.abc import Iterable
from pathlib import Path

# Control characters, line and paragraph separators, what reverses the direction of writing, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Users' text, such as a file's name, made safe for a terminal."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("nas").addFilter(_escape)


class NasError(Exception):
    """Base of the errors that the command line prints plainly. Each argument is a line."""

    exit_status = 1
    run: Path | None = None  # the folder, if the same command continues there

    def __str__(self) -> str:
        going_on = f" To go on, run the same command with --out {self.run}." if self.run else ""
        return "\n".join(map(printable, self.args)) + printable(going_on)


class InputError(NasError, ValueError):
    """Bad input. The message names the file, key or value, and the mend."""

    exit_status = 2


class RunError(NasError, RuntimeError):
    """A run that had begun could not go on. Its last checkpoint is intact."""


class Diverged(RunError):
    """The loss or the weights are no longer finite."""


class DrawingFailed(NasError):
    """Graphviz could not draw. A run goes on without its pictures."""


class ChildFailed(RunError):
    """A process that we started has printed its own error."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Paused(NasError):
    """A run saved its state and stopped, on a signal or at a set limit. The same command continues it."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.signal = signal
        self.exit_status = 128 + signal if signal else 0


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or all of them when none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name[:100], names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def listed(names: Iterable[object], most: int = 10, total: int | None = None) -> str:
    """For a message: the first few, and how many more there are of the `total`."""
    shown = [str(name) if len(str(name)) <= 200 else f"{str(name)[:200]}…" for name in names]
    more = (len(shown) if total is None else total) - len(shown[:most])
    return ", ".join(shown[:most]) + (f" and {more:,} more" if more > 0 else "")
