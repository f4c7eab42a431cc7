"""Timing real steps, on networks that are then thrown away."""

import gc
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any

from nas.choosing import Chooser
from nas.errors import Diverged
from nas.experiment.baseline import baseline_config
from nas.experiment.planning.paces import SearchPace, SupernetPace, TrainPace
from nas.genotype import AnyGenotype
from nas.jobs import Job
from nas.runtime.checkpointer import Checkpointer
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.runtime.hardware import synchronise
from nas.runtime.logbook import Logbook
from nas.runtime.loop import StageWork
from nas.runtime.session import Session
from nas.searching.estimator import Estimator
from nas.searching.oneshot.stage import SearchStage
from nas.searching.setup import SearchSetup
from nas.store.checkpoints import Position
from nas.store.run_folder import RunFolder
from nas.training.stage import TrainStage
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")

_UNTIMED_STEPS, _LEAST_STEPS = 3, 3  # the first ones allocate, plan and capture
_ENDLESS = 100_000  # epochs
_SCORED_BATCHES = 8
_DRAWS, _FAVOURED = 15, 0.85  # proxies favour large networks: this is the quantile of MACs that stands for their choice


@dataclass(frozen=True)
class Rehearsal:
    """All ranks must call it together."""

    session: Session
    chooser: Chooser
    seconds: float  # for which each kind of step is timed

    def typical_genotype(self) -> AnyGenotype:
        """It stands for the one that the search will find."""
        setup = SearchSetup(self.session.config.search)
        pool = setup.pool(self.session.space)
        drawn = list(islice(pool.draws(Random(0)), _DRAWS)) or [pool.search_space.random_genotype(0)]
        drawn.sort(key=lambda genotype: pool.cost(genotype).macs)
        return drawn[int(len(drawn) * (_FAVOURED if setup.proxies else 0.5))]

    def training(self, genotype: AnyGenotype | None) -> list[TrainPace]:
        """That of the network, and then that of its baseline if it is to have one."""
        log.info("Timing the steps of the training.")
        config, paces = self.session.config, [self._training(genotype)]
        if config.train.baseline:
            config = baseline_config(config, self.session.space.cost(genotype).macs)
            paces.append(replace(self, session=self.session.with_config(config))._training(None))
        return paces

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
        changes = {"train.epochs": _ENDLESS, "train.test_every": None, "train.baseline": False}
        with self._on_stage(changes, compute) as (staged, compute):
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
        with self._on_stage({"search.epochs": _ENDLESS, "search.warmup_epochs": 0}, chosen) as (staged, compute):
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
            with self._on_stage(
                {"search.epochs": _ENDLESS, "search.warmup_epochs": _ENDLESS // 100}, chosen
            ) as warming:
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
        with closing(stage.steps(first)) as steps:
            untimed = self._timed(lambda: list(islice(steps, _UNTIMED_STEPS)))
            count, seconds = _LEAST_STEPS, self._timed(lambda: list(islice(steps, _LEAST_STEPS)))
            more = min(int(count * self.seconds / seconds) - count, _ENDLESS // 100)
            if (more := self.session.ranks.greatest(max(more, 0))) > 0:
                count, seconds = count + more, seconds + self._timed(lambda: list(islice(steps, more)))
        return seconds / count, max(untimed - _UNTIMED_STEPS * seconds / count, 0)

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
        started = time.perf_counter()
        work()
        synchronise(self.session.device)
        return time.perf_counter() - started
