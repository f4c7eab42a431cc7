"""`time_limit_minutes`. Each stage is sized just before it begins, so the training takes what the search left."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from nas.choosing import Chooser
from nas.common.progress import clock
from nas.common.ticking import every
from nas.config import Config, Key, Stage, keys_marked
from nas.errors import InputError, Paused
from nas.experiment.latency import keeping_timings
from nas.experiment.opening import record_settings
from nas.experiment.planning.choices import store_choices, without_stale_plan
from nas.experiment.planning.fitting import SEARCH_SHARE, Fit, fit_search, fit_training
from nas.experiment.planning.paces import SearchPace, Training, TrainPace
from nas.experiment.planning.pacing import Pacer
from nas.experiment.planning.reading import fit_images, reading_as
from nas.experiment.planning.rehearsing import Rehearsal, split_sizes, typical_genotype
from nas.experiment.planning.sizing import fit_network
from nas.experiment.resolving import Experiment
from nas.genotype import AnyGenotype
from nas.runtime.session import Session
from nas.searching.setup import SearchSetup
from nas.store.checkpoints import is_finished
from nas.store.run_folder import RunFolder
from nas.training.norms import settling_steps
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")

CLOSING_SECONDS = 4.0  # for the report, and for Python's exit
_LAUNCHING_SECONDS = 5.0  # that the process which starts the ranks has spent
_CLOCK_SECONDS = 1.0
_SAVING_NO_TIME = "train.lr", "train.mixup"
_AIM = 0.97  # the share of the limit at which a run is to end
_UNPACED = 0.88  # of the time that is left, for work whose length cannot follow the machine's speed
_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.002, 5.0


@dataclass(frozen=True)
class Deadline:
    minutes: float  # 0 where there is no limit
    started: float  # by `time.monotonic`
    first: Stage = "search"  # of its command

    @property
    def ends(self) -> float:
        """When the last stage is to be over."""
        return self.started + _AIM * 60 * self.minutes - CLOSING_SECONDS

    def offered(self, is_paced: bool) -> float:
        return (self.ends - time.monotonic()) * (1 if is_paced else _UNPACED)

    def check(self, fit: Fit, offered: float, config: Config, stages: tuple[Stage, ...]) -> None:
        """`offered` is what the fit was made for. The clock has moved on since."""
        if fit.seconds > offered:
            needed = (time.monotonic() - self.started + fit.seconds / _UNPACED + CLOSING_SECONDS) / _AIM
            least = math.ceil(1.1 * needed / 6) / 10  # the next timing will differ
            choosable = (key for stage in stages for key in keys_marked(Key.CHOOSABLE, stage))
            kept = ", ".join(key for key in choosable if key not in (*config.open_keys, *_SAVING_NO_TIME))
            advice = f"Or leave {kept} to it, or name that in time_limit_chooses." if kept else "Or lower data.limit."
            raise InputError(
                f"time_limit_minutes is {self.minutes:g}, and the least that this run can meet is {least:g}. "
                f"Raise it. {advice}"
            )

    def plan_images(self, session: Session, chooser: Chooser) -> dict[str, Any]:
        seconds = session.ranks.from_leader(lambda: self.offered(is_paced=True))
        return fit_images(session, chooser, seconds / (1 + session.config.train.baseline))

    def plan_network(self, rehearsal: Rehearsal, images: int) -> dict[str, Any]:
        session, config = rehearsal.session, rehearsal.session.config
        seconds, scored = session.ranks.from_leader(lambda: self.offered("train.epochs" in config.open_keys)), 0
        if session.space.has_decisions:
            seconds *= 1 - SEARCH_SHARE * (not SearchSetup(config.search).has_guess(session.space))
        else:  # a pretrained network trains so briefly that scoring it weighs as much
            sizes = split_sizes(session)
            scored = sizes.get("validation", 0) + sizes["test"] * (config.train.test_every is not None)
            scored += settling_steps(config.train, config.train.steps_per_epoch(images)) * config.train.batch_size
        seconds /= 1 + config.train.baseline
        return fit_network(config, images, seconds, rehearsal.step_of, session.ranks, scored)

    def plan_search(self, config: Config, pace: SearchPace, training: Training, then_training: bool) -> Fit:
        offered = self.offered(is_paced=then_training and "train.epochs" in config.open_keys)
        fit = fit_search(config, training.sizes["train"], pace, training if then_training else None, offered)
        self.check(fit, offered, config, ("search", "train") if then_training else ("search",))
        return fit

    def size_first_stage(
        self, session: Session, chooser: Chooser, genotype: AnyGenotype | None, then_training: bool
    ) -> Session:
        if self.first == "train":
            return self._size_training(session, chooser, genotype)
        if not self.minutes or session.ranks.from_leader(lambda: "search" in session.folder.stages_begun()):
            return session
        ranks, images = session.ranks, self.plan_images(session, chooser) if then_training else {}
        reading = reading_as(session, session.config.updated(images))
        with self._rehearsal(reading, chooser) as rehearsal:
            size = images | (self.plan_network(rehearsal, len(reading.data.splits["train"])) if then_training else {})
            sized = session.config.updated(size)
            typical = ranks.from_leader(lambda: typical_genotype(sized))  # which also takes any timings of ops
            rehearsal = rehearsal.with_config(sized)
            training = rehearsal.training(typical)
            pace = rehearsal.search(typical, training.paces[0])

        def choose() -> Config:
            fit = self.plan_search(sized, pace, training, then_training)
            config = self._stored(session, "search", Fit(size | fit.chosen, fit.seconds))
            return keeping_timings(config, session.folder)

        return reading_as(reading, ranks.from_leader(choose))

    def size_training(self, session: Session, chooser: Chooser, genotype: AnyGenotype | None) -> Session:
        """Unless that was the first stage."""
        return session if self.first == "train" else self._size_training(session, chooser, genotype)

    def pacer(self, session: Session) -> Pacer | None:
        """For a training whose steps this limit has planned."""
        paces = session.ranks.from_leader(lambda: session.folder.read("plan.json").get("paces"))
        if not (self.minutes and paces and session.config.train.step_plan):
            return None
        if "train.epochs" not in session.config.open_keys:
            return None
        training = Training(session.config.train, split_sizes(session), [TrainPace(**pace) for pace in paces])
        return Pacer(session, training, self.ends, 60 * self.minutes)

    def _size_training(self, session: Session, chooser: Chooser, genotype: AnyGenotype | None) -> Session:
        folder, ranks = session.folder, session.ranks
        if not session.has_images or ranks.from_leader(folder.checkpoint("train").exists):
            return session
        if session.config.train.step_plan:
            session.data.hold_in_memory(list(session.data.splits))  # which may leave out unreadable images
            session = session.with_config(without_stale_plan(session.config, len(session.data.splits["train"])))
            ranks.from_leader(lambda: record_settings(folder, session.config, session.device, ranks))
        if not self.minutes:
            return session
        with self._rehearsal(session, chooser) as rehearsal:
            size = {} if genotype else self.plan_network(rehearsal, len(session.data.splits["train"]))
            training = rehearsal.with_config(config := session.config.updated(size)).training(genotype)

        def choose() -> Config:
            fit = fit_training(config, training, offered := self.offered("train.epochs" in config.open_keys))
            if self.first == "train":
                self.check(fit, offered, config, ("train",))
            elif (over := fit.seconds + time.monotonic() - self.started - 60 * self.minutes) > 0:
                log.warning(f"The search took longer than planned. The run will end about {clock(over)} late.")
            has_winner = self.first == "search" and config.search.horizon_epochs and folder.winners_weights.exists()
            if has_winner and "train.from_trial" in config.open_keys:
                fit.chosen["train.from_trial"] = True
            folder.write("plan.json", folder.read("plan.json") | {"paces": list(map(asdict, training.paces))})
            return self._stored(session, "train", Fit(size | fit.chosen, fit.seconds))

        return session.with_config(ranks.from_leader(choose))

    @contextmanager
    def _rehearsal(self, session: Session, chooser: Chooser) -> Iterator[Rehearsal]:
        session.data.hold_in_memory(list(session.data.splits))
        try:
            yield Rehearsal(session, chooser, min(_TIMED_SHARE * 60 * self.minutes, _MOST_TIMED_SECONDS))
        except Paused as pause:
            raise Paused(f"{pause} while steps were timed.", pause.signal) from None

    def _stored(self, session: Session, stage: Stage, fit: Fit) -> Config:
        session.folder.write("plan.json", session.folder.read("plan.json") | {stage: {}})
        config, before = store_choices(session, stage, fit.chosen), session.config.flat()
        changed = {key: value for key, value in fit.chosen.items() if value != before[key] or key == "train.epochs"}
        if plan := changed.pop("train.step_plan", None):
            changed["train.epochs"] = f"{changed['train.epochs']} ({plan[0][1]:,} steps)"
        said = " ".join(f"{key}={value}" for key, value in changed.items()) or f"the {stage} settings stand"
        log.info(f"To end within {self.minutes:g} minutes: {said}. About {clock(fit.seconds)} of work is left.")
        return config


@contextmanager
def clocked_in(experiment: Experiment, session: Session, started: float) -> Iterator[Deadline]:
    """Keeps the time spent on disk, so that it still counts after a kill. A refused command has spent none."""
    folder, minutes = session.folder, session.has_images and session.config.time_limit_minutes
    first: Stage = "search" if experiment.searches_in(session.space) else "train"
    spent = session.ranks.from_leader(lambda: _spent_before(folder, first)) if minutes else 0
    deadline = Deadline(minutes or 0, started - spent - _LAUNCHING_SECONDS * (session.ranks.size > 1), first)

    def note() -> None:
        with suppress(OSError):
            folder.write("clock.json", {first: round(time.monotonic() - deadline.started, 2)})

    if not (minutes and session.ranks.leads) or is_finished(folder.checkpoint("train")):
        yield deadline
        return
    try:
        with every(_CLOCK_SECONDS, note):
            note()
            yield deadline
    except InputError:
        if not folder.stages_begun():
            (folder.path / "clock.json").unlink(missing_ok=True)
        raise


def _spent_before(folder: RunFolder, first: Stage) -> float:
    """What the run's clock says, and at least what its records do. Either command may continue a training."""
    clocks, training = folder.read("clock.json"), sum(line["train_seconds"] for line in folder.metrics("train"))
    if folder.checkpoint("train").exists():
        return max(clocks.get("search", 0), clocks.get("train", 0), training)
    searching = sum(line["train_seconds"] for line in folder.metrics("search")) + Ledger.read(folder).seconds
    return max(clocks.get(first, 0), searching if first == "search" else 0)
