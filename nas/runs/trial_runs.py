"""Running a study's trials, each an ordinary run: one after another, or one on each local GPU."""

import logging
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nas.config import Config, Stage
from nas.data.readers.python import Datasets
from nas.errors import Diverged, Paused
from nas.genotype import AnyGenotype
from nas.runs import execution
from nas.runs.children import check_exits, children
from nas.runtime.cards import card_count
from nas.spaces.families import space_of
from nas.store.checkpoints import stage_is_finished
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")


@dataclass(frozen=True)
class TrialRun:
    folder: RunFolder
    config: Config
    stage: Stage
    genotype: AnyGenotype | None = None

    @property
    def diverged(self) -> bool:
        return bool(self.folder.read("diverged.json"))

    @property
    def result(self) -> dict[str, Any]:
        return self.folder.read("result.json")

    def scores(self, split: str) -> dict[str, float]:
        """On "test" or on "validation"."""
        last, prefix = self.folder.metrics("train")[-1], "test_" if split == "test" else "val_"
        return {key: last[prefix + key] for key in ("top1", "balanced_top1") if prefix + key in last}

    def is_done(self) -> bool:
        has_result = stage_is_finished(self.folder, self.stage) and bool(self.result)
        return has_result or self.diverged


class TrialRunner:
    """The study's pause settings count over all its trials."""

    def __init__(self, folder: RunFolder, config: Config, datasets: Datasets | None = None) -> None:
        self.folder, self.runtime, self.datasets = folder, config.runtime, datasets
        self.started, self.epochs_before = time.monotonic(), self._epochs_done()
        cards = card_count(config.device) if config.device in ("auto", "cuda") else 0
        places = [f"cuda:{card}" for card in range(cards)] or [config.device]
        self.devices = [places[slot % len(places)] for slot in range(config.study.parallel or len(places))]
        if (datasets is not None or not space_of(config).is_portable) and len(self.devices) > 1:
            what = "`datasets`" if datasets is not None else "a network that is in no plugin"
            log.warning(f"The trials run one at a time, since {what} cannot be passed to other processes.")
            self.devices = self.devices[:1]

    def run(self, trials: list[TrialRun]) -> None:
        """One that diverges is marked so, and stays so. If all do, the same command tries them again."""
        waiting = [trial for trial in trials if not trial.is_done()]
        try:
            if len(self.devices) > 1:
                self._side_by_side(waiting)
            else:
                for trial in waiting:
                    self._here(trial)
        except Paused as pause:
            raise Paused("The study has paused.", pause.signal) from None
        reasons = [trial.folder.read("diverged.json")["message"] for trial in trials if trial.diverged]
        if trials and len(reasons) == len(trials):
            for trial in trials:
                (trial.folder.path / "diverged.json").unlink()
            raise Diverged(f"Every trial diverged. {reasons[0]}")
        for trial in (trial for trial in trials if trial.diverged):
            log.warning(f"The trial {trial.folder.path.name} diverged, and the study goes on without it.")

    def _here(self, trial: TrialRun) -> None:
        config = self._prepare(trial, self.devices[0])
        with suppress(Diverged):
            execution.execute((trial.stage,), config, (), trial.folder.path, self.datasets, trial.genotype)

    def _side_by_side(self, trials: list[TrialRun]) -> None:
        waiting, busy, paused = list(trials), dict[int, tuple[TrialRun, subprocess.Popen]](), False
        statuses: list[int | None] = []
        with children(len(self.devices)) as group:
            while busy or (waiting and not paused and not group.signal):
                free = [slot for slot in range(len(self.devices)) if slot not in busy]
                if free and waiting and not paused and not group.signal:
                    try:
                        config = self._prepare(waiting[0], self.devices[free[0]])
                    except Paused:
                        paused = True
                        continue
                    trial = waiting.pop(0)
                    busy[free[0]] = trial, group.start(trial.stage, config, trial.genotype, trial.folder)
                    continue
                group.wait_until(lambda: any(process.poll() is not None for _, process in busy.values()))
                for slot, (trial, process) in list(busy.items()):
                    if process.poll() is not None:
                        paused |= not trial.is_done()  # the trials under way still finish
                        statuses += [] if trial.diverged else [process.returncode]
                        del busy[slot]
            signal = group.signal or check_exits(statuses, "A trial")
        if signal or paused:
            raise Paused("", signal)

    def _prepare(self, trial: TrialRun, device: str) -> Config:
        left: dict[str, float] = {}
        if epochs := self.runtime.pause_after_epochs:
            left["runtime.pause_after_epochs"] = epochs - (self._epochs_done() - self.epochs_before)
        if minutes := self.runtime.pause_after_minutes:
            left["runtime.pause_after_minutes"] = minutes - (time.monotonic() - self.started) / 60
        if any(amount <= 0 for amount in left.values()):
            raise Paused("")
        self.folder.share_index_with(trial.folder)
        log.info(f"Trial {trial.folder.path.name}")
        return trial.config.updated({"device": device, "runtime.ranks": 1, **left}).with_written(())

    def _epochs_done(self) -> int:
        folders = list(map(RunFolder, self.folder.path.glob("trials/*")))
        candidates = [candidate for folder in folders for candidate in folder.ledger().candidates]
        of_candidates = sum(outcome.epochs for candidate in candidates for outcome in candidate.outcomes)
        return sum(len(folder.metrics()) for folder in folders) + of_candidates
