"""Keeping a training on time. Each change of its length is stored before it is followed, so it can be repeated."""

import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from nas.experiment.planning.choices import store_choices
from nas.experiment.planning.paces import Training
from nas.runtime.hardware import synchronise
from nas.runtime.session import Session
from nas.training.stage import TrainStage

_REVIEWS = 200  # in the whole time limit
_TOLERANCE = 0.05  # the share of the time that is left, by which the end may be off before the plan changes
_MEMORY = 1 / 3  # likewise, over which the speed is averaged
_WORST_STALL = 5  # a longer one, such as a laptop's sleep, says nothing of the speed to come
_LEAST_LEFT = 0.02  # of the steps. However late it is, the rate must come down


@dataclass
class Pacer:
    """All ranks call it together."""

    session: Session  # with the latest plan
    training: Training
    ends: float  # by `time.monotonic`
    limit: float  # in seconds

    def __post_init__(self) -> None:
        self._due = 0  # the step of the next review
        self._last: tuple[int, float] | None = None  # the step and the time of the one before
        self._taken = self._foreseen = self.limit / _REVIEWS  # recent seconds. At first, the rehearsal is trusted

    def __call__(self, stage: TrainStage, step: int) -> None:
        """After each step but the last. `step` of them are done."""
        if step < self._due:
            return
        session = self.session
        synchronise(session.device)
        changes, self._due = session.ranks.from_leader(partial(self._review, step))
        if changes:
            self.session = session.with_config(session.config.updated(changes))
            stage.settings = self.session.config.train

    def _review(self, step: int) -> tuple[dict[str, Any], int]:
        plan, training, now = self.session.config.train.step_plan, self.training, time.monotonic()
        assert plan is not None
        total, left, between = plan[-1][1], self.ends - now, self.limit / _REVIEWS
        slowdown = self._slowdown(step, now, memory=max(_MEMORY * left, 2 * between))
        due = step + max(int(between / (slowdown * training.paces[0].step)), 1)
        done = training.until(step)
        if abs(slowdown * (training.whole(total) - done) - left) <= max(_TOLERANCE * left, between):
            return {}, due
        least = min(step + math.ceil(_LEAST_LEFT * total), total)
        if (fitting := max(training.steps_within(done + left / slowdown), least)) == total:
            return {}, due
        earlier = [revision for revision in plan if revision[0] < step]  # a killed run had gone further
        changes = {"train.step_plan": (*earlier, (step, fitting)), "train.epochs": training.epochs(fitting)}
        store_choices(self.session, "train", changes)
        return changes, due

    def _slowdown(self, step: int, now: float, memory: float) -> float:
        """How many times as long as foreseen the recent work has taken."""
        if self._last:
            foreseen = self.training.until(step) - self.training.until(self._last[0])
            taken = min(now - self._last[1], _WORST_STALL * foreseen * self._taken / self._foreseen)
            kept = math.exp(-taken / memory)
            self._taken, self._foreseen = kept * self._taken + taken, kept * self._foreseen + foreseen
        self._last = step, now
        return self._taken / self._foreseen
