"""A study's trials, each an ordinary run in a folder of its own: one after another, or one on each local GPU."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nas.common.hooks import Hooks
from nas.common.progress import timed_command
from nas.config import Config
from nas.config.changes import STANDING_KEYS
from nas.config.schema import Origin
from nas.data.readers.python import Datasets
from nas.errors import Diverged, InputError, Paused
from nas.experiment.pipeline import run_experiment
from nas.experiment.resolving import Experiment
from nas.runtime.cards import card_count
from nas.store.run_folder import RunFolder
from nas.trials.executors import Executor, InChildren
from nas.trials.ledger import Ledger
from nas.trials.slurm import OnSlurm, refuse_queued_jobs
from nas.trials.trial import Trial

log = logging.getLogger("nas")


@dataclass(frozen=True)
class InThisProcess:
    datasets: Datasets | None

    def run(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            given = [trial.genotype] if trial.genotype else []
            with suppress(Diverged), timed_command():  # a time limit is each run's own
                run_experiment(trial.command, trial.config, trial.folder.path, self.datasets, Hooks(), given)


def executor_for(config: Config, folder: RunFolder, experiments: Sequence[Experiment]) -> Executor:
    unportable = next(filter(None, (experiment.unportable for experiment in experiments)), None)
    if config.study.slurm is not None:
        if unportable:
            raise InputError(f"study.slurm cannot pass {unportable} to a job. Name the data and the network by keys.")
        return OnSlurm(folder, config.study.slurm, config.study.parallel)
    refuse_queued_jobs(folder)
    cards = card_count(config.device) if config.device in ("auto", "cuda") else 0
    places = [f"cuda:{card}" for card in range(cards)] or [config.device]
    devices = [places[slot % len(places)] for slot in range(config.study.parallel or len(places))]
    if len(devices) > 1 and not unportable:
        return InChildren(devices, config.device)
    if len(devices) > 1:
        log.warning(f"The trials run one at a time, since {unportable} cannot be passed to other processes.")
    return InThisProcess(experiments[0].datasets)


class StudyRuns:
    """The study's pause settings count over all its trials."""

    def __init__(self, folder: RunFolder, config: Config, executor: Executor) -> None:
        self.folder, self.config, self.executor = folder, config, executor
        self.started, self.epochs_before = time.monotonic(), self._epochs_done()

    def finish(self, trials: list[Trial]) -> None:
        """One that diverges is marked so, and stays so. If all do, the same command tries them again."""
        try:
            self.executor.run(self._until_a_pause(trial for trial in trials if not trial.is_done()))
            if not all(trial.is_done() for trial in trials):
                raise Paused("")
        except Paused as pause:
            raise Paused("The study has paused.", pause.signal) from None
        diverged = [trial.folder for trial in trials if trial.has_diverged()]
        if trials and len(diverged) == len(trials):
            reason = diverged[0].read("diverged.json")["message"]
            for folder in diverged:
                (folder.path / "diverged.json").unlink()
            raise Diverged(f"Every trial diverged. {reason}")
        for folder in diverged:
            log.warning(f"The trial {folder.path.name} diverged, and the study goes on.")

    def _until_a_pause(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Each is given what is left when its turn comes."""
        for trial in trials:
            left: dict[str, float] = {}
            if epochs := self.config.runtime.pause_after_epochs:
                left["runtime.pause_after_epochs"] = epochs - (self._epochs_done() - self.epochs_before)
            if minutes := self.config.runtime.pause_after_minutes:
                left["runtime.pause_after_minutes"] = minutes - (time.monotonic() - self.started) / 60
            if any(amount <= 0 for amount in left.values()):
                return
            self.folder.share_index_with(trial.folder)
            log.info(f"Trial {trial.folder.path.name}")
            # The study has settled all of a new trial's keys, and these for one that has begun.
            origin = Origin(written=frozenset(STANDING_KEYS), is_listing=not trial.folder.stages_begun())
            alone = trial.config.updated({"runtime.ranks": 1, "study.slurm": None, **left})
            yield replace(trial, config=alone.with_origin(origin))

    def _epochs_done(self) -> int:
        folders = list(map(RunFolder, self.folder.path.glob("trials/*")))
        trials = [candidate.outcomes for folder in folders for candidate in Ledger.read(folder).candidates]
        counted = slice(-1 if self.config.search.continue_trials else 0, None)
        of_trials = sum(outcome.epochs for outcomes in trials for outcome in outcomes[counted])
        return of_trials + sum(len(folder.metrics()) for folder in folders)
