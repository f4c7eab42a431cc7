"""Running a study's trials, each an ordinary run: one after another, or one on each local GPU."""

import logging
import os
import shutil
import subprocess
import time
from dataclasses import dataclass

from nas.config import Config
from nas.errors import Paused
from nas.genotype import Genotype
from nas.run_folder import RunFolder
from nas.runtime.cards import card_count
from nas.runtime.checkpoints import is_finished
from nas.workflows import running
from nas.workflows.children import check_exits, children

log = logging.getLogger("nas")


@dataclass(frozen=True)
class Trial:
    folder: RunFolder
    config: Config
    stage: str
    genotype: Genotype | None = None

    def is_done(self) -> bool:
        return is_finished(self.folder.checkpoint(self.stage)) and bool(self.folder.read("result.json"))


class TrialRunner:
    """The study's pause settings count over all its trials."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.folder, self.runtime = folder, config.runtime
        self.started, self.epochs_before = time.monotonic(), self._epochs_done()
        cards = card_count(config.device) if config.device in ("auto", "cuda") else 0
        places = [f"cuda:{card}" for card in range(cards)] or [config.device]
        self.devices = [places[slot % len(places)] for slot in range(config.study.parallel or len(places))]

    def run(self, trials: list[Trial]) -> None:
        waiting = [trial for trial in trials if not trial.is_done()]
        try:
            if len(self.devices) > 1:
                self._side_by_side(waiting)
                return
            for trial in waiting:
                config = self._prepare(trial, self.devices[0])
                if trial.stage == "train":
                    running.train(config, genotype=trial.genotype, out=trial.folder.path)
                else:
                    running.search(config, out=trial.folder.path)
        except Paused as pause:
            message = f"The study has paused. To go on, run the same command with --out {self.folder.path}."
            raise Paused(message, pause.signal) from None

    def _side_by_side(self, trials: list[Trial]) -> None:
        waiting, busy, paused = list(trials), dict[int, tuple[Trial, subprocess.Popen]](), False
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
                        del busy[slot]
            signal = group.signal or check_exits([process.returncode for process in group.processes], "A trial")
        if signal or paused:
            raise Paused("", signal)

    def _prepare(self, trial: Trial, device: str) -> Config:
        left: dict[str, float] = {}
        if epochs := self.runtime.pause_after_epochs:
            left["runtime.pause_after_epochs"] = epochs - (self._epochs_done() - self.epochs_before)
        if minutes := self.runtime.pause_after_minutes:
            left["runtime.pause_after_minutes"] = minutes - (time.monotonic() - self.started) / 60
        if any(amount <= 0 for amount in left.values()):
            raise Paused("")
        if self.folder.index_file.exists() and not trial.folder.index_file.exists():
            trial.folder.path.mkdir(parents=True, exist_ok=True)
            try:
                os.link(self.folder.index_file, trial.folder.index_file)
            except OSError:
                shutil.copyfile(self.folder.index_file, trial.folder.index_file)
        log.info(f"Trial {trial.folder.path.name}")
        return trial.config.updated({"device": device, "runtime.ranks": 1, **left})

    def _epochs_done(self) -> int:
        return sum(len(RunFolder(path).metrics()) for path in self.folder.path.glob("trials/*"))
