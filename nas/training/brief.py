"""A trial's training: the whole schedule, pressed into `train.trial_epochs`."""

import math
from dataclasses import replace
from typing import Any

from nas.common.seeds import derive_seed
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.logbook import Logbook
from nas.runtime.schedule import learning_rate
from nas.runtime.session import Session
from nas.training.exposure import unflattered
from nas.training.first_weights import Donor
from nas.training.stage import TrainStage

SETTLING_STEPS = 4


class BriefStage(TrainStage):
    """All trials of a seed see the same batches. A `rung` that goes on from another has batches of its own."""

    def __init__(
        self,
        session: Session,
        genotype: AnyGenotype | None,
        compute: Compute,
        donor: Donor | None = None,
        rung: int = 0,
    ) -> None:
        super().__init__(unflattered(session), genotype, compute, donor)
        full, seed = session.config.train, session.config.seed
        seed = derive_seed(derive_seed(seed, rung) if rung else seed, "trials")
        self.stream, self.trainer.seed = replace(self.stream, seed=seed), derive_seed(seed, "train")
        self.settings = full.model_copy(update={"epochs": full.length})
        # To the schedules, each step is an epoch. A rate that changed once an epoch would never come down.
        steps = self.total_steps
        ramp = math.ceil(steps * min(full.ramp_epochs / full.epochs, 1))
        self.stepwise = full.model_copy(update={"epochs": steps, "ramp_epochs": ramp})

    @property
    def settling_steps(self) -> int:
        return min(SETTLING_STEPS, self.steps_per_epoch)

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        """BN is settled only after the last, so earlier scores would mean little."""
        if epoch + 1 == self.settings.epochs or self.settings.test_every:
            return super().end_epoch(epoch, history, logbook)
        return {"lr": self._rate(epoch * self.steps_per_epoch)}

    def _rate(self, step: int) -> float:
        return learning_rate(self.stepwise, step)

    def _epoch(self, step: int) -> float:
        return step * self.trainer.settings.epochs / self.stepwise.epochs
