"""How a command that works in a run folder ends early: at once, cleanly, and saying how to go on."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from nas.errors import Diverged, Paused, RunError
from nas.runtime.ranks import launched_ranks
from nas.runtime.stopping import PARENT, on_stop_signals
from nas.store.run_folder import RunFolder


class Signalled(KeyboardInterrupt):
    """No `Exception`, which a reader could take for an unreadable image."""


@contextmanager
def continuable(folder: RunFolder) -> Iterator[None]:
    """An error that the same command can get past is told its folder. A study's replaces that of its trial."""
    process = os.getpid()

    def interrupt(number: int) -> None:
        if os.getpid() != process:  # a forked worker
            os._exit(128 + number)
        raise Signalled(number)

    try:
        try:
            # Where no `Stopper` listens there is nothing to save. But a rank that waits for another cannot just stop.
            with on_stop_signals(interrupt) if launched_ranks() == 1 else nullcontext():
                yield
        except Signalled as stop:
            raise Paused(f"Stopped by {signal.Signals(stop.args[0]).name}.", stop.args[0]) from None
        except OSError as error:
            if not folder.config_file.exists():
                raise
            raise RunError(f"{error}.") from error
    except (Paused, RunError) as error:
        is_hopeless = isinstance(error, Diverged) or error.exit_status == 2 or folder.read("diverged.json")
        if folder.config_file.exists() and not is_hopeless and PARENT not in os.environ:
            error.run = folder.path
        raise
