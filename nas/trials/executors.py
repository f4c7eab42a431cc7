"""Where trials run. Each leaves its outcome in its folder, so nothing else tells one executor from another."""

import gc
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

from nas.config import Config
from nas.errors import Diverged, Paused
from nas.genotype import AnyGenotype
from nas.runtime.children import check_exits, children
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.runtime.hardware import is_out_of_memory
from nas.runtime.ranks import Ranks
from nas.runtime.session import Session
from nas.runtime.step_timing import ENDLESS, time_steps
from nas.training.stage import TrainStage
from nas.trials.trial import Trial

TIMED_SECONDS = 0.3  # for which a candidate's steps are timed


class Executor(Protocol):
    def run(self, trials: Iterable[Trial]) -> None:
        """One that diverges is marked so. A stop raises `Paused`."""


@dataclass(frozen=True)
class OnRanks:
    """Each rank of a run trains trials of its own, on the data that it has loaded."""

    session: Session
    compute: Compute
    replayable: frozenset[str]  # the ops whose replay as a graph has passed its check

    def run(self, trials: Iterable[Trial]) -> None:
        for trial in islice(trials, self.session.ranks.rank, None, self.session.ranks.size):
            self._train(trial)
            gc.collect()  # its network and graphs lie in reference cycles
        self.session.stopper.wait_for_all()

    def step_seconds(self, config: Config, genotype: AnyGenotype) -> float:
        """Of one rank that trains alone. They are endless for a network that does not fit in memory."""
        changes = {"train.epochs": ENDLESS, "train.trial_epochs": None, "train.step_plan": None}
        session = replace(self.session.with_config(config.updated(changes)), ranks=Ranks())

        def timed() -> float:
            try:
                return time_steps(TrainStage(session, genotype, self._alone(genotype)), session, TIMED_SECONDS).seconds
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                return sys.float_info.max
            finally:
                gc.collect()

        return self.session.ranks.from_leader(timed)

    def _alone(self, genotype: AnyGenotype | None) -> Compute:
        replays = self.compute.replayer and genotype and genotype.ops <= self.replayable
        return replace(self.compute, ranks=Ranks(), replayer=Replayer(self.compute.device) if replays else None)

    def _train(self, trial: Trial) -> None:
        try:
            with suppress(Diverged):
                trial.train(replace(self.session, ranks=Ranks()), self._alone(trial.genotype), quietly=True)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            trial.folder.write("diverged.json", {"message": str(error), "failure": "ran out of memory"})


@dataclass(frozen=True)
class InChildren:
    """Each trial is a command in a child process. A device may be listed twice."""

    devices: Sequence[str]
    instead_of: str  # the study's `device`. A trial that names another keeps it

    def run(self, trials: Iterable[Trial]) -> None:
        """Once one ends unfinished, no other starts. Those under way still finish."""
        busy: dict[int, tuple[Trial, subprocess.Popen]] = {}
        slots = len(self.devices)

        def ended() -> list[int]:
            return [slot for slot, (_, process) in busy.items() if process.poll() is not None]

        with children(slots) as group:
            for trial in trials:
                slot = min({*range(slots)} - busy.keys())
                is_placed = trial.config.device != self.instead_of
                config = trial.config if is_placed else trial.config.updated({"device": self.devices[slot]})
                busy[slot] = trial, group.start(trial.command, config, trial.genotype, trial.folder)
                group.wait_until(lambda: len(busy) < slots or bool(ended()))
                freed = ended()
                if group.signal or not all(busy[slot][0].is_done() for slot in freed):
                    break
                for slot in freed:
                    del busy[slot]
            group.wait_until(group.all_ended)
            statuses = [process.returncode for trial, process in busy.values() if not trial.has_diverged()]
            if signal := group.signal or check_exits(statuses, "A trial"):
                raise Paused("", signal)
