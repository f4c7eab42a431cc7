"""Timing the real steps of a stage that is then thrown away."""

import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch

from nas.runtime.hardware import synchronise
from nas.runtime.loop import StageWork
from nas.runtime.session import Session

ENDLESS = 100_000  # epochs, of a stage that is timed
_UNTIMED_STEPS, _LEAST_STEPS, _MOST_STEPS = 3, 3, 1000  # the first ones allocate, plan and capture
_LONG_STEP = 0.4  # seconds


class StepTime(NamedTuple):
    seconds: float
    excess: float  # what the first few took beyond that


def time_steps(stage: StageWork, session: Session, seconds: float, first: int = 0) -> StepTime:
    """For about that long. All ranks must call it together."""
    with closing(stage.steps(first)) as steps:

        def taking(count: int) -> float:
            return seconds_of(lambda: list(islice(steps, count)), session.device)

        opening, second = taking(1), taking(1)
        are_alike = session.device.type == "cpu" and stage.steps_per_epoch > 3  # an epoch's last batch may be short
        if are_alike and session.ranks.greatest(int(second > max(seconds, _LONG_STEP))):
            step = min(second, taking(1))  # more of these would cost more than they tell
            return StepTime(step, max(opening + second - 2 * step, 0))
        untimed, count, taken = opening + second + taking(_UNTIMED_STEPS - 2), _LEAST_STEPS, taking(_LEAST_STEPS)
        more = min(int(count * seconds / taken) - count, _MOST_STEPS)
        if (more := session.ranks.greatest(max(more, 0))) > 0:
            count, taken = count + more, taken + taking(more)
    return StepTime(taken / count, max(untimed - _UNTIMED_STEPS * taken / count, 0))


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    synchronise(device)
    return time.perf_counter() - started
