"""Progress on standard error: a bar on a terminal, and a line a minute in a log."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("nas")

_SECONDS_BETWEEN_LINES = 60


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
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    first, started = done, time.monotonic()
    reported = started

    def advance(amount: int) -> None:
        nonlocal done, reported
        done += amount
        if total and done > first and (now := time.monotonic()) - reported > _SECONDS_BETWEEN_LINES:
            left = (now - started) / (done - first) * (total - done)
            log.info(f"{title}: {done / total:.0%}, {clock(left)} left")
            reported = now

    yield advance
