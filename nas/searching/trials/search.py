"""A search by trials: the strategy proposes, the candidates are scored, and the best go on to longer trials."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import islice
from random import Random

import numpy as np

from nas.common.progress import progress_bar
from nas.common.seeds import derive_seed
from nas.errors import Diverged, InputError, Paused
from nas.genotype import AnyGenotype
from nas.runtime.ranks import Ranks
from nas.searching.proxies import combined, rank_ensemble
from nas.searching.trials.halving import longest_trial, rung_epochs, survivors, total_epochs
from nas.searching.trials.lookups import Lookups
from nas.searching.trials.pool import Pool
from nas.searching.trials.strategy import Strategy, Trial
from nas.searching.trials.workshop import Workshop
from nas.spaces.genotypes import load_genotype
from nas.store.ledger import Candidate, Ledger, Outcome

log = logging.getLogger("nas")

_REFUSALS = 1000  # of a strategy's proposals in a row
_SECONDS_BETWEEN_SAVES = 5  # while a shortlist is scored


class Search:
    """All ranks make the same proposals, and share out the work of scoring them."""

    def __init__(
        self, pool: Pool, lookups: Lookups, seed: int, ledger: Ledger, workshop: Workshop | None = None
    ) -> None:
        self.pool, self.lookups, self.seed, self.ledger, self._workshop = pool, lookups, seed, ledger, workshop
        self.problem, self.space, self.settings = pool.problem, pool.space, lookups.settings
        self.proxies, self.ranks = lookups.proxies, workshop.session.ranks if workshop else Ranks()
        self.is_trained = lookups.scores is None
        self.rungs = rung_epochs(self.settings, longest_trial(workshop.config)) if workshop and self.is_trained else [0]
        self._cost = cache(pool.cost)
        self._began = time.monotonic() - ledger.seconds

    @property
    def workshop(self) -> Workshop:
        assert self._workshop is not None, "a search that needs images is given them"
        return self._workshop

    @property
    def seconds(self) -> float:
        """Spent so far, over all the commands that it took."""
        return time.monotonic() - self._began

    def run(self) -> AnyGenotype:
        strategy = self.lookups.strategy(self)
        try:
            if not self.settings.trials:
                return self._first(self._proposal(strategy, self._made(strategy)))
            self._first_rung(strategy)
            for rung in range(1, len(self.rungs)):
                self._later_rung(rung)
        except (Paused, KeyboardInterrupt):
            self.save()
            raise
        winner = max(self.ledger.candidates, key=Candidate.standing)
        if winner.outcomes[-1].failure:
            reasons = " or ".join(sorted({str(own.outcomes[-1].failure) for own in self.ledger.candidates}))
            self.ledger = Ledger()  # so that the settings may change, and the same command tries again
            self.save()
            raise Diverged(f"Every trial {reasons}. Lower train.lr, or for memory, raise train.accumulation.")
        return winner.genotype

    def save(self) -> None:
        self.ledger.seconds = self.seconds
        if self._workshop and self.ranks.leads:
            self._workshop.session.folder.write_ledger(self.ledger)

    # What strategies ask for

    def shortlisted(self, drawn: Iterable[AnyGenotype], count: int) -> list[AnyGenotype]:
        """The first `count`. Under a tight budget, drawing them takes long."""
        if self._workshop is None:
            return list(islice(drawn, count))
        listed = []
        with progress_bar("drawing the shortlist", count) as advance:
            for genotype in islice(drawn, count):
                self.workshop.session.stopper.check()
                self._cost(genotype)  # which the ranking needs, and a user's network is slow to give
                listed.append(genotype)
                advance(1)
        return listed

    def proxy_ranks(self, genotypes: Sequence[AnyGenotype], *other_scores: np.ndarray) -> np.ndarray:
        """Size has a vote, since it foretells a long training's result about as well as any proxy."""
        from scipy.stats import rankdata

        scores = [*(self._proxy(name, genotypes) for name in self.proxies), *other_scores]
        scores.append(np.array([self._cost(genotype).macs for genotype in genotypes], float))
        return rankdata(rank_ensemble(np.stack(scores, axis=1))) / len(genotypes)

    def measured(
        self, name: str, genotypes: Sequence[AnyGenotype], measure: Callable[[AnyGenotype], list[float]]
    ) -> np.ndarray:
        """A row for each. Each is measured once in a run, however often that is continued."""
        known, ranks = self.ledger.measurements.setdefault(name, {}), self.ranks
        if missing := [genotype for genotype in genotypes if genotype.text not in known]:
            with progress_bar(f"scoring by {name}", len(missing)) as advance:
                for start in range(0, len(missing), ranks.size):
                    self.workshop.session.stopper.check()
                    part = missing[start : start + ranks.size]
                    for values in ranks.gather({own.text: measure(own) for own in part[ranks.rank :: ranks.size]}):
                        known |= values
                    if self.seconds > self.ledger.seconds + _SECONDS_BETWEEN_SAVES:
                        self.save()
                    advance(len(part))
            self.save()
        return np.array([known[genotype.text] for genotype in genotypes])

    def _proxy(self, name: str, genotypes: Sequence[AnyGenotype]) -> np.ndarray:
        if column := self.lookups.columns.get(name):
            return np.array([column[genotype.text] for genotype in genotypes])
        return combined(self.measured(name, genotypes, partial(self.workshop.measure, name)))

    # The rungs

    def _first_rung(self, strategy: Strategy) -> None:
        """A candidate is stored before it is scored, so that a continued run goes on with the same."""
        candidates = self.ledger.candidates
        while not self.ledger.has_all_candidates:
            self._score([number for number, own in enumerate(candidates) if not own.outcomes], rung=0)
            before, made = len(candidates), self._made(strategy)
            room = min(self.settings.trials - before, self.ranks.size if self.is_trained else 1)
            for number in range(made, made + (room if self.ranks.from_leader(self._has_time) else 0)):
                if not (genotype := self._proposal(strategy, number)):
                    self._first(candidates[0].genotype if candidates else None)
                    log.warning(f"'{self.settings.strategy}' finds no more than {len(candidates)} candidate(s).")
                    self.ledger.has_all_candidates = True
                    break
                cost = self._cost(genotype)
                candidates.append(Candidate(genotype, cost.parameters, cost.macs))
            self.ledger.has_all_candidates |= len(candidates) == before
        self._score([number for number, own in enumerate(candidates) if not own.outcomes], rung=0)

    def _later_rung(self, rung: int) -> None:
        candidates = self.ledger.candidates
        sound = [
            n for n, own in enumerate(candidates) if len(own.outcomes) >= rung and not own.outcomes[rung - 1].failure
        ]
        best = sorted(sound, key=lambda number: -candidates[number].outcomes[rung - 1].score)
        best = best[: survivors(self.settings, len(candidates), rung)]
        if len(best) > 1:
            self._score([number for number in best if len(candidates[number].outcomes) == rung], rung)

    def _score(self, numbers: list[int], rung: int) -> None:
        candidates = self.ledger.candidates
        if self.lookups.scores is not None:
            for number in numbers:
                candidates[number].outcomes.append(Outcome(0, self.lookups.scores[candidates[number].genotype.text]))
            return
        for start in range(0, len(numbers), self.ranks.size):
            group = [(number, candidates[number].genotype) for number in numbers[start : start + self.ranks.size]]
            self.save()
            for (number, _), outcome in zip(group, self.workshop.train(group, self.rungs[rung]), strict=True):
                outcome.ended = self.seconds
                candidates[number].outcomes.append(outcome)
                log.info(f"Trial of candidate {number + 1}: {outcome}, {candidates[number].macs:,} MACs")
            self.save()
            self.ranks.from_leader(self.workshop.tidy)

    def _has_time(self) -> bool:
        """For one more candidate, and for the longer trials that would follow."""
        candidates, minutes = self.ledger.candidates, self.settings.trial_minutes
        if not (minutes and candidates and self.is_trained):
            return True
        first = len(candidates) * self.rungs[0]
        seconds_an_epoch = sum(own.outcomes[0].seconds for own in candidates) / first / self.ranks.size
        ahead = total_epochs(self.settings, len(candidates) + self.ranks.size, self.rungs) - first
        overrun = self.seconds + ahead * seconds_an_epoch - 60 * minutes
        return overrun < self.rungs[0] * seconds_an_epoch / 2  # as likely to end early as late

    # Proposals

    def _made(self, strategy: Strategy) -> int:
        """Tells the strategy of the candidates that it has not heard of. Returns how many there are."""
        for own in self.ledger.candidates[len(strategy.trials) :]:
            strategy.trials.append(Trial(own.genotype, -np.inf if own.outcomes[0].failure else own.outcomes[0].score))
            strategy._proposed.add(self.space.identity(own.genotype))
        return len(self.ledger.candidates)

    def _proposal(self, strategy: Strategy, number: int) -> AnyGenotype | None:
        strategy.rng = Random(derive_seed(self.seed, "proposal", number))
        for _ in range(_REFUSALS):
            if (proposed := strategy.propose()) is None:
                break
            if strategy.is_new(genotype := load_genotype(proposed)):
                strategy._proposed.add(self.space.identity(genotype))
                return genotype
        return None

    def _first(self, genotype: AnyGenotype | None) -> AnyGenotype:
        if genotype is None:
            raise InputError(
                f"'{self.settings.strategy}' proposed no {self.space.noun} of search.space that is connected and "
                "within the limits."
            )
        return genotype
