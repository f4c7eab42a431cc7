"""`time_limit_minutes`. Each stage is sized just before it begins, so the training takes what the search left."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from nas.common.progress import clock
from nas.common.ticking import every
from nas.config import Config, Stage
from nas.config.schema import CHOOSABLE
from nas.errors import InputError, Paused
from nas.genotype import AnyGenotype
from nas.runs.planning.fitting import Fit, fit_search, fit_training, rounded_up
from nas.runs.planning.rehearsing import Rehearsal
from nas.runtime.session import Session, record_settings
from nas.selfcheck import Chooser
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")

AROUND_SECONDS = 8.0  # for starting Python, and for the drawings and the report
_CLOCK_SECONDS = 1.0
_FILLED = 0.85  # of the time that is left; the rest is for steps that turn out slower than the timed ones
# A shared machine's speed drifts over seconds. The last stage is timed longest, since no later one makes up for it.
_TIMED_SHARE, _LAST_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.005, 0.03, 20.0


@dataclass(frozen=True)
class Deadline:
    minutes: float
    started: float  # by `time.monotonic`
    first: Stage = "search"  # of its command

    @classmethod
    def of(cls, config: Config, folder: RunFolder, started: float, searching: bool) -> "Deadline | None":
        """A continued run has spent what its clock says, and at least what its search's records do."""
        if not config.time_limit_minutes:
            return None
        recorded = sum(line["train_seconds"] for line in folder.metrics("search")) + folder.ledger().seconds
        first: Stage = "search" if searching else "train"
        spent = max(folder.read("clock.json").get(first, 0), searching * recorded)
        return cls(config.time_limit_minutes, started - spent, first)

    @contextmanager
    def clocked_in(self, folder: RunFolder) -> Iterator[None]:
        """Keeps the time spent on disk, so that it still counts after a kill. A refused command has spent none."""

        def note() -> None:
            if not folder.checkpoint("train").exists():  # from then on, nothing is left to size
                with suppress(OSError):
                    folder.write("clock.json", {self.first: round(time.monotonic() - self.started, 2)})

        try:
            with every(_CLOCK_SECONDS, note):
                note()
                yield
        except InputError:
            if not folder.stages_begun():
                (folder.path / "clock.json").unlink(missing_ok=True)
            raise

    @property
    def offered(self) -> float:
        return _FILLED * (60 * self.minutes - self._spent)

    def check(self, fit: Fit, offered: float, config: Config, stages: tuple[Stage, ...]) -> None:
        """`offered` is what the fit was made for. The clock has moved on since."""
        if fit.seconds > offered:
            least = math.ceil((self._spent + fit.seconds / _FILLED) * 1.1 / 6) / 10  # the next timing will differ
            kept = ", ".join(key for key in CHOOSABLE if key.startswith(stages) and key not in config.open_keys)
            advice = f"Or leave {kept} to it, or name that in time_limit_chooses." if kept else "Or lower data.limit."
            raise InputError(
                f"time_limit_minutes is {self.minutes:g}, and the least that this run can meet is {least:g}. "
                f"Raise it. {advice}"
            )

    def before_search(self, session: Session, chooser: Chooser, then_training: bool) -> Session:
        if session.ranks.from_leader(lambda: "search" in session.folder.stages_begun()):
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

    def before_training(
        self, session: Session, chooser: Chooser, genotype: AnyGenotype | None, searched: bool
    ) -> Session:
        if session.ranks.from_leader(session.folder.checkpoint("train").exists):
            return session
        with self._rehearsal(session, chooser, last=True) as rehearsal:
            paces = rehearsal.training(genotype)

        def choose() -> Config:
            fit = fit_training(session.config, split_sizes(session), paces, offered := self.offered)
            if not searched:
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


def split_sizes(session: Session) -> dict[str, int]:
    return {name: len(split) for name, split in session.data.splits.items()}
