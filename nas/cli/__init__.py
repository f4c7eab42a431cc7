"""The `nas` command: parse, call, print."""

import atexit
import gc
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from itertools import islice

from nas.cli import inspecting, running, using
from nas.cli.app import app
from nas.common.progress import timed_command
from nas.errors import NasError, Paused, printable

__all__ = ["inspecting", "main", "running", "using"]


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since a progress bar stands in for it.
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _plugins_first(arguments: Sequence[str]) -> list[str]:
    """`--plugin` belongs to `nas` itself, but is welcome after the command too."""
    plugins, others, words = [], [], iter(arguments)
    for word in words:
        if word.partition("=")[0] == "--plugin":
            plugins += [word, *islice(words, "=" not in word)]
        else:
            others.append(word)
    return plugins + others


def _continuing(arguments: Sequence[str], error: NasError) -> str:
    """A line with the command that continues. Without its --out, it would start afresh."""
    if error.run is None:
        return ""
    has_out = any(word.partition("=")[0] == "--out" for word in arguments)
    return "\n  " + printable(shlex.join(["nas", *arguments, *([] if has_out else ["--out", str(error.run)])]))


def main(arguments: Sequence[str] | None = None) -> None:
    # Importing torch makes a million objects, which the collector would walk over and over, and again at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    rank = os.environ.get("RANK", "0")
    log = logging.getLogger("nas")
    log.handlers, log.propagate = [_StandardError()], False
    log.setLevel(logging.INFO if rank == "0" else logging.ERROR)
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with timed_command():
            app(_plugins_first(arguments), prog_name="nas")
    except Paused as pause:
        if rank == "0":
            print(f"{pause}{_continuing(arguments, pause)}", file=sys.stderr)
        sys.exit(pause.exit_status)
    except (NasError, OSError) as error:
        said = f"{error}{_continuing(arguments, error)}" if isinstance(error, NasError) else printable(error)
        print(f"Error{'' if rank == '0' else f' on rank {rank}'}: {said}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
