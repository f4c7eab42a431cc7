"""Judging by a deadline: every trial gets the same time, and its score is projected to when the time is up."""

import math
from dataclasses import dataclass

from nas.config import Config
from nas.genotype import AnyGenotype
from nas.trials.executors import OnRanks
from nas.trials.ledger import Ledger

_TIMINGS = "seconds a step"  # among the ledger's measurements
# The logarithm of the error falls ever more slowly with that of the steps. This is its second derivative.
_CURVATURE = 0.05


@dataclass(frozen=True)
class Horizon:
    """Time is counted in the epochs of `reference`. All ranks call it together."""

    executor: OnRanks
    ledger: Ledger
    reference: AnyGenotype
    is_incumbent: bool  # whether `reference` is a good guess, which only a clear lead overturns

    def trial_config(self, config: Config, genotype: AnyGenotype) -> Config:
        """`config` is the reference's."""
        settings = config.train
        per_epoch = settings.steps_per_epoch(len(self.executor.session.data.splits["train"]))
        steps = max(round(settings.length * per_epoch / self._slowness(config, genotype)), 1)
        return config.updated({"train.step_plan": [(0, steps)], "train.trial_epochs": -(-steps // per_epoch)})

    def projected(self, genotype: AnyGenotype, score: float, epochs: int) -> float:
        """Only differences mean anything. A network that took fewer steps has more to gain from the time to come."""
        session = self.executor.session
        search, held_out = session.config.search, len(session.data.splits["validation"])
        assert search.horizon_epochs is not None
        to_come = math.log(max(search.horizon_epochs / (epochs * search.weight_fraction), 1))
        error = (100 - score) * self._slowness(session.config, genotype) ** (-_CURVATURE * to_come)
        standard_error = math.sqrt(score * (100 - score) / held_out)
        return 100 - error + standard_error * (self.is_incumbent and genotype == self.reference)

    def _slowness(self, config: Config, genotype: AnyGenotype) -> float:
        """Each network is timed once in a run, so a continued trial has the steps that it began with."""
        known = self.ledger.measurements.setdefault(_TIMINGS, {})
        for own in (self.reference, genotype):
            if own.text not in known:
                known[own.text] = [self.executor.step_seconds(config, own)]
        return known[genotype.text][0] / known[self.reference.text][0]
