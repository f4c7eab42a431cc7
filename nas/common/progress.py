"""Progress on standard error: a bar on a terminal, and a line a minute in a log."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from nas.errors import printable

log = logging.getLogger("nas")

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 5, 60


_STARTED = ContextVar[float | None]("started", default=None)


@contextmanager
def timed_command() -> Iterator[None]:
    """So that the seconds of its imports count towards a time limit."""
    token = _STARTED.set(time.monotonic())
    try:
        yield
    finally:
        _STARTED.reset(token)


def command_started() -> float:
    """By `time.monotonic`. For a call from Python, it is now."""
    return _STARTED.get() or time.monotonic()


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress_bar(title: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how much more has been done."""
    console = Console(stderr=True)
    if console.is_terminal and os.environ.get("RANK", "0") == "0":
        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left"))
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
            task = bar.add_task(printable(title), total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    first, started = done, time.monotonic()
    due = started + _SECONDS_TO_FIRST_LINE

    def advance(amount: int) -> None:
        nonlocal done, due
        done += amount
        if done > first and (now := time.monotonic()) > due:
            left = (now - started) / (done - first) * ((total or 0) - done)
            log.info(f"{title}: {done / total:.0%}, {clock(left)} left" if total else f"{title}: {done:,} so far")
            due = now + _SECONDS_BETWEEN_LINES

    yield advance
