"""What a strategy can learn of a candidate without a trial: its proxies, and what a supernet makes of it."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice

import numpy as np

from nas.common.progress import progress_bar
from nas.errors import RunError
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.session import Session
from nas.searching.oneshot.single_path import PathScorer
from nas.searching.oneshot.stage import search_halves
from nas.searching.oneshot.stored_scores import stored_scores
from nas.searching.pool import Pool
from nas.searching.proxies import NoRelu, ProxyScorer, combined, rank_ensemble, registered_proxies
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")

_SECONDS_BETWEEN_SAVES = 5


@dataclass
class Estimator:
    """All ranks call it together, and share out the work."""

    session: Session
    pool: Pool
    proxies: Mapping[str, Mapping[str, float] | None]  # each with its column of a table, unless it is computed
    ledger: Ledger
    compute: Compute | None = None  # for a supernet's paths
    failed: set[str] = field(default_factory=set)  # proxies

    def shortlist(self, drawn: Iterable[AnyGenotype], count: int) -> list[AnyGenotype]:
        """The first `count`. Under a tight budget, drawing them takes long, unless a table lists them."""
        if self.pool.listed is not None:
            return list(islice(drawn, count))
        listed = []
        with progress_bar("drawing the shortlist", count) as advance:
            for genotype in islice(drawn, count):
                self.session.stopper.check()
                self.pool.cost(genotype)  # which the ranking needs, and a user's network is slow to give
                listed.append(genotype)
                advance(1)
        return listed

    def proxy_ranks(self, genotypes: Sequence[AnyGenotype], *other_scores: np.ndarray) -> np.ndarray:
        """Size has a vote, since it foretells a long training's result about as well as any proxy."""
        from scipy.stats import rankdata

        scores = [
            np.array([column[genotype.text] for genotype in genotypes])
            if column
            else combined(self._measured(name, genotypes, partial(self.measure, name)))
            for name, column in self.proxies.items()
        ]
        macs = np.array([self.pool.cost(genotype).macs for genotype in genotypes], float)
        return rankdata(rank_ensemble(np.stack([*scores, *other_scores, macs], axis=1))) / len(genotypes)

    def measure(self, proxy: str, genotype: AnyGenotype) -> list[float]:
        """A candidate that the proxy cannot score stands last, and does not end the search."""
        try:
            return self._proxy_scorer.measure(proxy, genotype)
        except (NoRelu, MemoryError, RuntimeError) as error:  # such as a user's layer that cannot run in float64
            if isinstance(error, RunError):
                raise
            if proxy not in self.failed:
                self.failed.add(proxy)
                log.warning(f"{proxy} ranks last each candidate that it cannot score: {str(error)[:200]}")
        return [-math.inf] * registered_proxies()[proxy].parts

    def option_scores(self) -> np.ndarray:
        """By the α that the run's supernet has learnt."""
        return stored_scores(self.session.folder, self.pool.search_space)

    def path_scorer(self) -> Callable[[Sequence[AnyGenotype]], np.ndarray]:
        """Held-out top-1 on the weights of the run's supernet, which stays in memory as long as this does."""
        assert self.compute is not None
        scorer = PathScorer(self.session, self.compute)
        return lambda genotypes: self._measured("the supernet", genotypes, lambda genotype: [scorer(genotype)])[:, 0]

    @cached_property
    def _proxy_scorer(self) -> ProxyScorer:
        data = search_halves(self.session)
        return ProxyScorer(self.session.space, data, data.splits["train"], self.session.config.seed)

    def _measured(
        self, name: str, genotypes: Sequence[AnyGenotype], measure: Callable[[AnyGenotype], list[float]]
    ) -> np.ndarray:
        """A row for each. Each is measured once in a run, however often that is continued."""
        known, ranks = self.ledger.measurements.setdefault(name, {}), self.session.ranks
        if missing := [genotype for genotype in genotypes if genotype.text not in known]:
            with progress_bar(f"scoring by {name}", len(missing)) as advance:
                for start in range(0, len(missing), ranks.size):
                    self.session.stopper.check()
                    turn = missing[start : start + ranks.size]
                    share = {genotype.text: measure(genotype) for genotype in turn[ranks.rank :: ranks.size]}
                    for values in ranks.gather(share):
                        known |= values
                    if self.ledger.elapsed > self.ledger.seconds + _SECONDS_BETWEEN_SAVES:
                        self.ledger.save()
                    advance(len(turn))
            self.ledger.save()
        return np.array([known[genotype.text] for genotype in genotypes])
