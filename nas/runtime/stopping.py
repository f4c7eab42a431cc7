"""When a run should save itself and exit."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from nas.common.hooks import Hooks
from nas.config.schema import RuntimeConfig
from nas.errors import Paused
from nas.runtime.ranks import Ranks

PARENT = "NAS_PARENT_PID"  # set for processes that we start, which stop when their parent is gone

_BUSY = 1  # below the signals that stop a run
_OUT_OF_TIME, _OUT_OF_EPOCHS, _BY_HOOK = 1000, 1001, 1002  # beyond any signal's number


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, lambda number, _: handle(number)))
        yield


class Stopper:
    def __init__(self, settings: RuntimeConfig, ranks: Ranks, hooks: Hooks | None = None) -> None:
        self.settings, self.ranks, self.hooks = settings, ranks, hooks or Hooks()
        self.started = time.monotonic()
        self.epochs = 0
        self.signal = 0

    def listening(self) -> AbstractContextManager[None]:
        return on_stop_signals(lambda number: setattr(self, "signal", number))

    def check(self) -> None:
        """Raises `Paused` on every rank, if any has a reason. All ranks must call it together."""
        self._any_is_busy(_BUSY)

    def wait_for_all(self) -> None:
        """For a rank that has done its own work: it answers the others' checks until they have too."""
        while self.ranks.size > 1 and self._any_is_busy(0):
            pass

    def _any_is_busy(self, own_state: int) -> bool:
        reason = self.ranks.greatest(self._reason() or own_state)
        if reason == _BY_HOOK:
            raise Paused("Paused by a hook")
        if reason >= _OUT_OF_TIME:
            unit = "minutes" if reason == _OUT_OF_TIME else "epochs"
            raise Paused(f"Paused by runtime.pause_after_{unit}")
        if reason > _BUSY:
            raise Paused(f"Stopped by {signal.Signals(reason).name}", reason)
        return reason == _BUSY

    def _reason(self) -> int:
        minutes, epochs = self.settings.pause_after_minutes, self.settings.pause_after_epochs
        if self.signal:
            return self.signal
        if os.environ.get(PARENT, str(os.getppid())) != str(os.getppid()):
            return signal.SIGTERM
        if self.hooks.want_stop:
            return _BY_HOOK
        if minutes and time.monotonic() - self.started >= 60 * minutes:
            return _OUT_OF_TIME
        return _OUT_OF_EPOCHS if epochs and self.epochs >= epochs else 0
