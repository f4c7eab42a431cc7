"""`time_limit_minutes`. Each stage is sized just before it begins, so the training takes what the search left."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from nas.choosing import Chooser
from nas.common.progress import clock
from nas.common.ticking import every
from nas.config import Config, Key, Stage, keys_marked
from nas.errors import InputError, Paused
from nas.experiment.opening import record_settings
from nas.experiment.planning.fitting import Fit, fit_search, fit_training, rounded_up
from nas.experiment.planning.rehearsing import Rehearsal
from nas.experiment.resolving import Experiment
from nas.genotype import AnyGenotype
from nas.runtime.session import Session
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")

AROUND_SECONDS = 8.0  # for starting Python, and for the drawings and the report
_CLOCK_SECONDS = 1.0
_FILLED = 0.85  # of the time that is left; the rest is for steps that turn out slower than the timed ones
# A shared machine's speed drifts over seconds. The last stage is timed longest, since no later one makes up for it.
_TIMED_SHARE, _LAST_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.005, 0.03, 20.0


@dataclass(frozen=True)
class Deadline:
    minutes: float  # 0 where there is no limit
    started: float  # by `time.monotonic`
    first: Stage = "search"  # of its command

    @property
    def offered(self) -> float:
        return _FILLED * (60 * self.minutes - self._spent)

    def check(self, fit: Fit, offered: float, config: Config, stages: tuple[Stage, ...]) -> None:
        """`offered` is what the fit was made for. The clock has moved on since."""
        if fit.seconds > offered:
            least = math.ceil((self._spent + fit.seconds / _FILLED) * 1.1 / 6) / 10  # the next timing will differ
            choosable = (key for stage in stages for key in keys_marked(Key.CHOOSABLE, stage))
            kept = ", ".join(key for key in choosable if key not in config.open_keys)
            advice = f"Or leave {kept} to it, or name that in time_limit_chooses." if kept else "Or lower data.limit."
            raise InputError(
                f"time_limit_minutes is {self.minutes:g}, and the least that this run can meet is {least:g}. "
                f"Raise it. {advice}"
            )

    def size_first_stage(
        self, session: Session, chooser: Chooser, genotype: AnyGenotype | None, then_training: bool
    ) -> Session:
        if self.first == "train":
            return self._size_training(session, chooser, genotype)
        if not self.minutes or session.ranks.from_leader(lambda: "search" in session.folder.stages_begun()):
            return session
        config = session.config
        with self._rehearsal(session, chooser, last=not then_training) as rehearsal:
            training = rehearsal.training(typical := rehearsal.typical_genotype())
            pace = rehearsal.search(typical, training[0])

        def choose() -> Config:
            fit = fit_search(config, split_sizes(session), pace, training * then_training, offered := self.offered)
            self.check(fit, offered, config, ("search", "train") if then_training else ("search",))
            return self._stored(session, "search", fit)

        return session.with_config(session.ranks.from_leader(choose))

    def size_training(self, session: Session, chooser: Chooser, genotype: AnyGenotype | None) -> Session:
        """Unless that was the first stage."""
        return session if self.first == "train" else self._size_training(session, chooser, genotype)

    def _size_training(self, session: Session, chooser: Chooser, genotype: AnyGenotype | None) -> Session:
        if not self.minutes or session.ranks.from_leader(session.folder.checkpoint("train").exists):
            return session
        with self._rehearsal(session, chooser, last=True) as rehearsal:
            paces = rehearsal.training(genotype)

        def choose() -> Config:
            fit = fit_training(session.config, split_sizes(session), paces, offered := self.offered)
            if self.first == "train":
                self.check(fit, offered, session.config, ("train",))
            elif (over := fit.seconds - offered / _FILLED) > 0:
                log.warning(f"The search took longer than planned. The run will end about {clock(over)} late.")
            return self._stored(session, "train", rounded_up(fit, session.config, split_sizes(session), paces, offered))

        return session.with_config(session.ranks.from_leader(choose))

    @property
    def _spent(self) -> float:
        return time.monotonic() - self.started + AROUND_SECONDS

    @contextmanager
    def _rehearsal(self, session: Session, chooser: Chooser, last: bool) -> Iterator[Rehearsal]:
        session.data.hold_in_memory(list(session.data.splits))
        share = _LAST_TIMED_SHARE if last else _TIMED_SHARE
        try:
            yield Rehearsal(session, chooser, min(share * 60 * self.minutes, _MOST_TIMED_SECONDS))
        except Paused as pause:
            raise Paused(f"{pause} while steps were timed.", pause.signal) from None

    def _stored(self, session: Session, stage: Stage, fit: Fit) -> Config:
        folder, before = session.folder, session.config.flat()
        chosen = {key: {"chosen": value, "instead_of": before[key]} for key, value in fit.chosen.items()}
        folder.write("plan.json", folder.read("plan.json") | {stage: chosen})
        record_settings(folder, config := session.config.updated(fit.chosen), session.device, session.ranks)
        said = " ".join(f"{key}={value}" for key, value in fit.chosen.items()) or f"the {stage} settings stand"
        log.info(f"To end within {self.minutes:g} minutes: {said}. About {clock(fit.seconds)} of work is left.")
        return config


@contextmanager
def clocked_in(experiment: Experiment, session: Session, started: float) -> Iterator[Deadline]:
    """Keeps the time spent on disk, so that it still counts after a kill. A refused command has spent none."""
    folder, minutes = session.folder, session.has_images and session.config.time_limit_minutes
    first: Stage = "search" if experiment.searches_in(session.space) else "train"
    spent = session.ranks.from_leader(lambda: _spent_before(folder, first)) if minutes else 0
    deadline = Deadline(minutes or 0, started - spent, first)

    def note() -> None:
        if not folder.checkpoint("train").exists():  # from then on, nothing is left to size
            with suppress(OSError):
                folder.write("clock.json", {first: round(time.monotonic() - deadline.started, 2)})

    if not (minutes and session.ranks.leads):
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
    """What the run's clock says, and at least what its search's records do."""
    recorded = sum(line["train_seconds"] for line in folder.metrics("search")) + Ledger.read(folder).seconds
    return max(folder.read("clock.json").get(first, 0), recorded if first == "search" else 0)


def split_sizes(session: Session) -> dict[str, int]:
    return {name: len(split) for name, split in session.data.splits.items()}
