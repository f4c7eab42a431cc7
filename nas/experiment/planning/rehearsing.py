"""Timing real steps, on networks that are then thrown away."""

import gc
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from nas.choosing import Chooser
from nas.config import Config
from nas.errors import Diverged
from nas.experiment.baseline import baseline_config
from nas.experiment.planning.paces import SearchPace, SupernetPace, Training, TrainPace
from nas.genotype import AnyGenotype
from nas.jobs import Job
from nas.runtime.checkpointer import Checkpointer
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.runtime.logbook import Logbook
from nas.runtime.loop import StageWork
from nas.runtime.session import Session
from nas.runtime.step_timing import ENDLESS, seconds_of, time_steps
from nas.searching.estimator import Estimator
from nas.searching.oneshot.stage import SearchStage
from nas.searching.setup import SearchSetup
from nas.spaces.families import space_of
from nas.store.checkpoints import Position
from nas.store.run_folder import RunFolder
from nas.training.stage import TrainStage
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")

_TRAINING = {"train.epochs": ENDLESS, "train.step_plan": None, "train.test_every": None, "train.baseline": False}
_SCORED_BATCHES = 4


def typical_genotype(config: Config) -> AnyGenotype:
    """It stands for the one that the search will find."""
    setup = SearchSetup(config.search)
    return setup.pool(space_of(config)).typical(bool(setup.proxies))


def split_sizes(session: Session) -> dict[str, int]:
    return {name: len(split) for name, split in session.data.splits.items()}


@dataclass
class Rehearsal:
    """All ranks must call it together."""

    session: Session
    chooser: Chooser
    seconds: float  # for which each kind of step is timed
    _for_all_sizes: Compute | None = None  # on a card, choosing one takes longer than the timing

    def with_config(self, config: Config) -> "Rehearsal":
        return replace(self, session=self.session.with_config(config))

    def step_of(self, config: Config, genotype: AnyGenotype | None) -> float:
        """The seconds of a training step, the same on all ranks."""
        ranks = self.session.ranks
        self._for_all_sizes = self._for_all_sizes or self.chooser.compute(Job("train", config, genotype, ranks.size))
        with self.with_config(config)._on_stage(_TRAINING, self._for_all_sizes) as (staged, compute):
            seconds, _ = self._step(TrainStage(staged, genotype, compute), 0)
        return ranks.from_leader(lambda: seconds)

    def training(self, genotype: AnyGenotype | None) -> Training:
        log.info("Timing the steps of the training.")
        config, paces = self.session.config, [self._training(genotype)]
        if config.train.baseline:
            paces.append(
                self.with_config(baseline_config(config, self.session.space.cost(genotype).macs))._training(None)
            )
        return Training(config.train, split_sizes(self.session), paces)

    def search(self, typical: AnyGenotype, candidate: TrainPace) -> SearchPace:
        log.info("Timing the steps of the search.")
        session, setup = self.session, SearchSetup(self.session.config.search)
        estimator, proxies = Estimator(session, setup.pool(session.space), setup.proxies, Ledger()), 0.0
        for name in setup.computed:
            estimator.measure(name, typical)
            proxies += self._timed(partial(estimator.measure, name, typical))
        supernet = self._supernet(stage) if (stage := setup.strategy.supernet_stage) else None
        return SearchPace(supernet, candidate, proxies, setup.trains_trials, session.ranks.size)

    def _training(self, genotype: AnyGenotype | None) -> TrainPace:
        session, settings = self.session, self.session.config.train
        compute = self.chooser.compute(Job("train", session.config, genotype, session.ranks.size))
        splits = session.data.splits
        some = replace(splits["train"], indices=splits["train"].indices[: _SCORED_BATCHES * settings.batch_size])
        data = replace(session.data, splits={"train": splits["train"], "validation": some})  # no test image is seen
        with self._on_stage(_TRAINING, compute) as (staged, compute):
            started = time.perf_counter()
            stage = TrainStage(replace(staged, data=data), genotype, compute)
            building = time.perf_counter() - started
            step, excess = self._step(stage, 0)
            self._ending(stage, staged)
            scoring = self._ending(stage, staged) / len(some)
            return TrainPace(building + excess + self._timed(gc.collect), step, scoring, self._saving(stage, staged))

    def _supernet(self, stage_of: Callable[[Session, Compute], StageWork]) -> SupernetPace:
        session = self.session
        chosen = self.chooser.compute(Job("search", session.config, ranks=session.ranks.size))
        with self._on_stage({"search.epochs": ENDLESS, "search.warmup_epochs": 0}, chosen) as (staged, compute):
            started = time.perf_counter()
            stage = stage_of(staged, compute)
            building = time.perf_counter() - started
            first, excess = self._step(stage, 0)
            ending = self._ending(stage, staged) + self._saving(stage, staged)
            later = stage.spans[1:] if isinstance(stage, SearchStage) else []
            steps = [first, *(self._step(stage, span.start * stage.steps_per_epoch)[0] for span in later)]
            has_alpha, warm_up = isinstance(stage, SearchStage), first
            del stage
        if has_alpha and session.config.search.warmup_epochs:
            with self._on_stage({"search.epochs": ENDLESS, "search.warmup_epochs": ENDLESS // 100}, chosen) as warming:
                warm_up, _ = self._step(stage_of(*warming), 0)
        setting_up = len(steps) * (building + excess)
        return SupernetPace(setting_up, mean(steps), mean(steps) * warm_up / first, ending, len(steps), has_alpha)

    @contextmanager
    def _on_stage(self, changes: dict[str, Any], compute: Compute) -> Iterator[tuple[Session, Compute]]:
        """With a folder and graphs of its own, and without the warnings that the real stage will give."""
        config, level = self.session.config.updated(changes), log.level
        compute = replace(compute, replayer=compute.replayer and Replayer(compute.device))
        gc.collect()  # an earlier rehearsal's network lies in reference cycles
        log.setLevel(logging.ERROR)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                yield replace(self.session.with_config(config), folder=RunFolder(Path(scratch))), compute
        finally:
            log.setLevel(level)
            if compute.replayer:
                compute.replayer.release()

    def _step(self, stage: StageWork, first: int) -> tuple[float, float]:
        """The seconds of a step, and what the first few took beyond that."""
        return time_steps(stage, self.session, self.seconds, first)

    def _ending(self, stage: StageWork, session: Session) -> float:
        logbook = Logbook(session, stage.name, 0)
        logbook.curves({}, 0)  # its imports are slow, and happen once
        return self._timed(lambda: stage.end_epoch(0, [], logbook))

    def _saving(self, stage: StageWork, session: Session) -> float:
        checkpoints = Checkpointer(session, stage.name, stage.steps_per_epoch, stage.state)
        try:
            return self._timed(lambda: checkpoints.save(Position(step=1)))
        except Diverged:  # the real stage has another schedule, and reports its own divergence
            return 0.0

    def _timed(self, work: Callable[[], object]) -> float:
        return seconds_of(work, self.session.device)
