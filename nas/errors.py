"""The errors that reach users as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class NasError(Exception):
    """Base of the errors that the command line prints plainly."""

    exit_status = 1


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
