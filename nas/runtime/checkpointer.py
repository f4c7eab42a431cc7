"""Saving and resuming a stage, on all its ranks."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from nas.common.tensor_files import read_tensors
from nas.config import Stage
from nas.errors import Diverged, InputError, RunError
from nas.runtime.session import Session
from nas.store.checkpoints import OPTIMISER, Position, position_in, restore, write_checkpoint


class Checkpointer:
    def __init__(
        self, session: Session, stage: Stage, steps_per_epoch: int, state: Callable[[], dict[str, Tensor]]
    ) -> None:
        self.session, self.stage, self.steps_per_epoch, self.state = session, stage, steps_per_epoch, state
        self.path = session.folder.checkpoint(stage)
        self.saved_step = 0
        # What starts infinite, such as an attention mask, says nothing of divergence.
        self.masks = {name for name, tensor in state().items() if tensor.isinf().any()}

    def resume(self, load_optimiser: Callable[[Mapping[str, Tensor]], None]) -> Position:
        if not self.session.ranks.from_leader(self.path.exists):
            return Position()
        tensors, facts = read_tensors(self.path)
        at = position_in(facts, self.path)
        if facts["steps_per_epoch"] != self.steps_per_epoch:
            raise InputError(
                f"The data has changed: an epoch had {facts['steps_per_epoch']} steps, and now has "
                f"{self.steps_per_epoch}. Restore the data, or choose another --out."
            )
        restore({name: own for name, own in self.state().items() if not name.startswith(OPTIMISER)}, tensors, self.path)
        load_optimiser(tensors)
        self.session.data.skipped.update(facts["skipped"])
        self.saved_step = at.step
        if self.session.ranks.leads:
            self.session.folder.write_metrics(self.stage, at.history)
        return at

    def save(self, at: Position) -> None:
        if at.step == 0:
            return  # the stage has not begun, so its settings may still change
        state, skipped = self.state(), self.session.data.skipped
        self.check_finite(at, (tensor for name, tensor in state.items() if name not in self.masks))
        skipped.update(*self.session.ranks.gather(skipped))
        if self.session.ranks.leads:
            try:
                write_checkpoint(self.path, state, at, self.steps_per_epoch, skipped)
            except OSError as error:
                raise RunError(
                    f"Cannot write {self.path}: {error.strerror}. {self._survivor()} Free some space."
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
