"""Saving and resuming a stage. Randomness follows from the step, so there is none to store."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nas.common.formats import METRICS
from nas.common.tensor_files import read_tensors, write_tensors
from nas.errors import Diverged, InputError, RunError
from nas.runtime.precision import LOSS_SCALE
from nas.runtime.session import Session


@dataclass
class Position:
    step: int = 0
    seconds: float = 0.0  # spent on the steps of the epoch under way
    history: list[dict[str, Any]] = field(default_factory=list)  # the metrics of each whole epoch
    finished: bool = False


def read_position(path: Path) -> tuple[Position, list[str]]:
    """Where a checkpoint stands, and the unreadable images met up to there."""
    facts = read_tensors(path, prefix=None)[1]
    return _position(facts, path), facts["skipped"]


def _position(facts: dict[str, Any], path: Path) -> Position:
    at = Position(**facts["position"])
    at.history = [METRICS.upgraded(line, path) for line in at.history]
    return at


def write_checkpoint(
    path: Path, state: dict[str, Tensor], at: Position, steps_per_epoch: int = 0, skipped: Iterable[str] = ()
) -> None:
    write_tensors(path, state, {"position": asdict(at), "steps_per_epoch": steps_per_epoch, "skipped": sorted(skipped)})


def is_finished(path: Path) -> bool:
    return path.exists() and read_position(path)[0].finished


def restore(live: Mapping[str, Tensor], stored: Mapping[str, Tensor], path: Path) -> None:
    # A run may continue in float16 although it began without a loss scale.
    live = {name: tensor for name, tensor in live.items() if name in stored or not name.startswith(LOSS_SCALE)}
    for name, tensor in live.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise InputError(
                f"{path} does not fit the network: {name} is missing or has another shape. "
                "Has the run's config, its genotype or one of your ops changed?"
            )
    with torch.no_grad():
        for name, tensor in live.items():
            tensor.copy_(stored[name])


class Checkpointer:
    def __init__(
        self, session: Session, stage: str, steps_per_epoch: int, state: Callable[[], dict[str, Tensor]]
    ) -> None:
        self.session, self.stage, self.steps_per_epoch, self.state = session, stage, steps_per_epoch, state
        self.path = session.folder.checkpoint(stage)
        self.saved_step = 0

    def resume(self) -> Position:
        if not self.session.ranks.from_leader(self.path.exists):
            return Position()
        tensors, facts = read_tensors(self.path)
        at = _position(facts, self.path)
        if facts["steps_per_epoch"] != self.steps_per_epoch:
            raise InputError(
                f"The data has changed: an epoch had {facts['steps_per_epoch']} steps, and now has "
                f"{self.steps_per_epoch}. Restore the data, or choose another --out."
            )
        restore(self.state(), tensors, self.path)
        self.session.data.skipped.update(facts["skipped"])
        self.saved_step = at.step
        if self.session.ranks.leads:
            self.session.folder.write_metrics(self.stage, at.history)
        return at

    def save(self, at: Position) -> None:
        if at.step == 0:
            return  # the stage has not begun, so its settings may still change
        state, skipped = self.state(), self.session.data.skipped
        self.check_finite(at, state.values())
        skipped.update(*self.session.ranks.gather(skipped))
        if self.session.ranks.leads:
            try:
                write_checkpoint(self.path, state, at, self.steps_per_epoch, skipped)
            except OSError as error:
                raise RunError(
                    f"Cannot write {self.path}: {error.strerror}. {self._survivor()} "
                    "Free some space, then run the same command again."
                ) from error
            self.session.folder.write_metrics(self.stage, at.history)
        self.saved_step = at.step

    def check_finite(self, at: Position, tensors: Iterable[Tensor]) -> None:
        values = torch.cat([tensor.detach().flatten() for tensor in tensors if tensor.is_floating_point()])
        if not values.isfinite().all():
            epoch, step = divmod(at.step - 1, self.steps_per_epoch)
            raise Diverged(
                f"The loss or the weights became NaN or infinite by step {step + 1} of {self.stage} epoch "
                f"{epoch + 1}. {self._survivor()} Try runtime.precision=float32, or a new run with a lower "
                f"{self.stage}.lr or with {self.stage}.grad_clip or {self.stage}.ramp_epochs set."
            )

    def _survivor(self) -> str:
        if not self.saved_step:
            return "No checkpoint had been written yet."
        return f"The last good checkpoint, of step {self.saved_step:,}, is intact."
