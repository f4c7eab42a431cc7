"""Successive halving: every candidate gets a short trial, and the best are advanced from rung to rung."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from nas.common.seeds import derive_seed
from nas.config import Config
from nas.errors import Diverged
from nas.runtime.session import Session
from nas.store.run_folder import RunFolder
from nas.trials.executors import Executor
from nas.trials.horizon import Horizon
from nas.trials.ledger import Ledger, Outcome
from nas.trials.trial import Trial, brief_config

log = logging.getLogger("nas")


def longest_trial(config: Config) -> int:
    return config.search.trial_epochs or -(-config.train.epochs // 6)


@dataclass(frozen=True)
class Rungs:
    epochs: list[int]  # that a trial has trained for when it is scored at each
    rate: int
    are_continued: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        """A rung is left out if it could drop no candidate."""
        rate, longest, count = config.search.halving, longest_trial(config), 1
        while rate > 1 and rate**count <= longest and config.search.trials // rate ** (count - 1) > 2:
            count += 1
        epochs = [round(longest / rate**rung) for rung in reversed(range(count))]
        return cls(epochs, rate, config.search.continue_trials)

    def survivors(self, candidates: int, rung: int) -> int:
        """At least two, since one alone would need no trial."""
        return min(max(candidates // self.rate**rung, 2), candidates)

    def added(self, rung: int) -> int:
        """The epochs that a trial trains in that rung."""
        return self.epochs[rung] - (self.epochs[rung - 1] if rung and self.are_continued else 0)

    def total(self, candidates: int) -> int:
        return sum(self.added(rung) * self.survivors(candidates, rung) for rung in range(len(self.epochs)))


class Halving:
    """Trains the candidates of a ledger, one for each rank at a time. All ranks call it together."""

    def __init__(self, session: Session, ledger: Ledger, executor: Executor, horizon: Horizon | None = None) -> None:
        self.session, self.ledger, self.executor, self.horizon = session, ledger, executor, horizon
        self.settings, self.rungs = session.config.search, Rungs.of(session.config)

    def room(self) -> int:
        """How many new candidates it can take now."""
        room = min(self.settings.trials - len(self.ledger.candidates), self.session.ranks.size)
        return room if self.session.ranks.from_leader(self._has_time) else 0

    def try_new(self) -> None:
        self._advance(list(range(len(self.ledger.candidates))), rung=0)

    def finish(self) -> None:
        """Runs the later rungs, and of all the weights keeps the winner's."""
        ledger, folder = self.ledger, self.session.folder
        for rung in range(1, len(self.rungs.epochs)):
            if len(promoted := self._best(rung - 1)[: self.rungs.survivors(len(ledger.candidates), rung)]) > 1:
                self._advance(promoted, rung)
        if self.session.ranks.leads:
            for winner in ledger.best_first()[:1]:
                weights = self._folder(ledger.candidates.index(winner), len(winner.outcomes) - 1).checkpoint("train")
                if weights.exists():
                    weights.replace(folder.winners_weights)
            shutil.rmtree(folder.unfinished_trials, ignore_errors=True)
        if not ledger.best_first():
            reasons = " or ".join(sorted({str(candidate.outcomes[-1].failure) for candidate in ledger.candidates}))
            Ledger(ledger.folder).save()  # so that the settings may change, and the same command tries again
            raise Diverged(f"Every trial {reasons}. Lower train.lr, or for memory, raise train.accumulation.")

    def _advance(self, numbers: list[int], rung: int) -> None:
        ledger, slots = self.ledger, self.session.ranks.size
        waiting = [number for number in numbers if len(ledger.candidates[number].outcomes) == rung]
        for start in range(0, len(waiting), slots):
            trials = {number: self._trial(number, rung) for number in waiting[start : start + slots]}
            ledger.save()  # a candidate is stored before it is tried, so that a continued run goes on with the same
            self.executor.run(trials.values())
            self._record(trials, rung)
            if self.session.ranks.leads:
                for number in self._best(rung)[self.rungs.survivors(self.settings.trials, rung + 1) :]:
                    shutil.rmtree(self._folder(number, rung).path, ignore_errors=True)  # it can no longer be promoted

    def _record(self, trials: dict[int, Trial], rung: int) -> None:
        outcomes = self.session.ranks.from_leader(lambda: [trial.outcome() for trial in trials.values()])
        ended = self.ledger.elapsed
        for number, outcome in zip(trials, outcomes, strict=True):
            outcome.epochs, outcome.seconds, outcome.ended = self.rungs.epochs[rung], ended - self.ledger.seconds, ended
            (candidate := self.ledger.candidates[number]).outcomes.append(outcome)
            if self.horizon and not outcome.failure:
                outcome.projected = self.horizon.projected(candidate.genotype, outcome.score, outcome.epochs)
            log.info(f"Trial of candidate {number + 1}: {outcome}, {candidate.macs:,} MACs")
        self.ledger.save()

    def _best(self, rung: int) -> list[int]:
        """The candidates that passed that rung, by their scores at it."""
        outcomes = [candidate.outcomes for candidate in self.ledger.candidates]
        passed = [number for number, rungs in enumerate(outcomes) if len(rungs) > rung and not rungs[rung].failure]
        return sorted(passed, key=lambda number: -outcomes[number][rung].merit)

    def _trial(self, number: int, rung: int) -> Trial:
        """Each rung has a whole schedule, so that no candidate is scored while its rate is high."""
        config = brief_config(self.session.config, self.rungs.added(rung))
        genotype = self.ledger.candidates[number].genotype
        config = self.horizon.trial_config(config, genotype) if self.horizon else config
        trial = Trial(self._folder(number, rung), config, genotype)
        if rung and self.rungs.are_continued:
            return replace(trial, start=self._folder(number, rung - 1), rung=rung)
        return trial

    def _folder(self, number: int, rung: int) -> RunFolder:
        name = f"{number}-{derive_seed(self.ledger.candidates[number].genotype.text)}-{self.rungs.epochs[rung]}"
        return RunFolder(self.session.folder.unfinished_trials / name)

    def _has_time(self) -> bool:
        """For one more turn of candidates, and for the longer trials that would follow."""
        candidates, minutes, slots = self.ledger.candidates, self.settings.trial_minutes, self.session.ranks.size
        if not (minutes and candidates):
            return True
        done = len(candidates) * self.rungs.epochs[0]
        seconds_an_epoch = sum(candidate.outcomes[0].seconds for candidate in candidates) / done / slots
        ahead = self.rungs.total(len(candidates) + slots) - done
        overrun = self.ledger.elapsed + ahead * seconds_an_epoch - 60 * minutes
        return overrun < self.rungs.epochs[0] * seconds_an_epoch / 2  # as likely to end early as late


@dataclass(frozen=True)
class LookedUp:
    """In place of `Halving`, where a table has the scores by the genotypes' texts."""

    ledger: Ledger
    scores: Mapping[str, float]
    trials: int

    def room(self) -> int:
        return int(len(self.ledger.candidates) < self.trials)

    def try_new(self) -> None:
        for candidate in self.ledger.candidates[-1:]:
            candidate.outcomes = [Outcome(0, self.scores[candidate.genotype.text])]

    def finish(self) -> None:
        """There is one rung."""
