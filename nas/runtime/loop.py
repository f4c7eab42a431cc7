"""The loop over epochs and steps that both stages run in: checkpoints, stops, logging."""

import logging
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, Protocol

import torch
from torch import Tensor

from nas.common.formats import METRICS
from nas.common.progress import clock, progress_bar
from nas.config import Stage, StageConfig
from nas.errors import Paused
from nas.runtime.checkpointer import Checkpointer
from nas.runtime.logbook import Logbook
from nas.runtime.schedule import learning_rate
from nas.runtime.session import Session
from nas.store.checkpoints import Position

log = logging.getLogger("nas")

_STEPS_BETWEEN_CHECKS = 25  # for NaN; a check makes the host wait for the device


class StageWork(Protocol):
    name: Stage
    steps_per_epoch: int
    scored: tuple[str, ...]  # a prefix for each row of a step's scores

    @property
    def settings(self) -> StageConfig: ...

    @property
    def total_steps(self) -> int: ...

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""

    def load_optimiser(self, stored: Mapping[str, Tensor]) -> None:
        """For a user's, whose state is not in live tensors."""

    def steps(self, first_step: int) -> Generator[Tensor]:
        """Takes the steps from `first_step` on, and yields each one's (summed loss, correct, images) rows."""

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        """More metrics for the epoch. With a true `stopped` among them, it is the last."""


AfterStep = Callable[[Any, int], None]  # takes the stage and the steps that are done, and may change its length


def run_stage(stage: StageWork, session: Session, quietly: bool = False, after_step: AfterStep | None = None) -> None:
    """Runs the stage from its checkpoint, if it has one, to its end.

    A search's trial runs `quietly`: its epochs are not logged, since the search tells its result.
    """
    sums = torch.zeros(len(stage.scored), 3, dtype=torch.float64, device=session.device)
    checkpoints = Checkpointer(session, stage.name, stage.steps_per_epoch, lambda: stage.state() | {"sums": sums})
    at = checkpoints.resume(stage.load_optimiser)
    total, shown = stage.total_steps, at.step  # the progress bar keeps its first length
    if at.step and not at.finished and not quietly:
        log.info(f"Continuing the {stage.name} stage at step {at.step:,} of {total:,}")
    logbook = Logbook(session, stage.name, len(at.history))
    with (
        session.stopper.listening(),
        closing(stage.steps(at.step)) as steps,
        progress_bar("trial" if quietly else stage.name, total, at.step) as advance,
    ):
        try:
            while not at.finished:
                epoch, resumed = len(at.history), time.perf_counter()
                try:
                    while at.step < min((epoch + 1) * stage.steps_per_epoch, stage.total_steps):
                        session.stopper.check()
                        sums += next(steps)
                        at.step += 1
                        if after_step and at.step < stage.total_steps:
                            after_step(stage, at.step)
                        advance(more := max(at.step * total // stage.total_steps - shown, 0))
                        shown += more
                        if at.step % _STEPS_BETWEEN_CHECKS == 0:
                            checkpoints.check_finite(at, [sums])
                    checkpoints.check_finite(at, [sums])
                finally:
                    at.seconds += time.perf_counter() - resumed
                metrics = _metrics(stage, at, sums) | stage.end_epoch(epoch, at.history, logbook)
                is_last = at.step == stage.total_steps or metrics.get("stopped", False)
                at = Position(at.step, 0.0, [*at.history, metrics], is_last)
                sums.zero_()
                checkpoints.save(at)
                if not quietly:
                    logbook.scalars(metrics)
                    log.info(_summary(metrics, stage, at.step))
                    session.hooks.tell("on_epoch", metrics)
                session.stopper.epochs += 1
        except Paused as pause:
            checkpoints.save(at)
            place = f"at step {at.step:,} of {stage.total_steps:,} of the {stage.name} stage"
            raise Paused(f"{pause} {place}.", pause.signal) from None


def _metrics(stage: StageWork, at: Position, sums: Tensor) -> dict[str, Any]:
    epoch = len(at.history)
    metrics = METRICS.stamped({"stage": stage.name, "epoch": epoch, "steps": at.step - epoch * stage.steps_per_epoch})
    metrics |= {"train_seconds": round(at.seconds, 4), "lr": learning_rate(stage.settings, epoch)}
    for prefix, (loss, correct, images) in zip(stage.scored, sums.tolist(), strict=True):
        if images:
            metrics |= {f"{prefix}loss": loss / images, f"{prefix or 'train_'}top1": 100 * correct / images}
    return metrics


def _summary(metrics: dict[str, Any], stage: StageWork, step: int) -> str:
    done = metrics["epoch"] + 1
    scores = [
        f"{split} {metrics[f'{split}_top1']:.2f}%" for split in ("train", "val", "test") if f"{split}_top1" in metrics
    ]
    parts = [f"loss {metrics['loss']:.4f}", *scores, f"{metrics['train_seconds']:.1f} s"]
    left = clock(metrics["train_seconds"] * (stage.total_steps - step) / metrics["steps"])
    return f"{metrics['stage']} {done}/{stage.settings.epochs}: {', '.join(parts)}, {left} left"
