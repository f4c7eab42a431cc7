"""A search by trials: ask the strategy, try its candidates, and tell it how they did."""

import logging
from itertools import islice

from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.searching.estimator import Estimator
from nas.searching.pool import Pool
from nas.searching.setup import SearchSetup
from nas.searching.strategies import Strategy
from nas.trials.halving import Halving, LookedUp
from nas.trials.ledger import Candidate

log = logging.getLogger("nas")


def find_best(setup: SearchSetup, estimator: Estimator, seed: int, halving: Halving | None = None) -> AnyGenotype:
    """Goes on from whatever the ledger holds. Without `halving` or a table's scores, the first proposal is taken."""
    pool, ledger, settings = estimator.pool, estimator.ledger, setup.settings
    strategy = setup.strategy(pool, estimator, seed)
    if trials := LookedUp(ledger, setup.scores, settings.trials) if setup.scores else halving:
        _fill_first_rung(strategy, trials, pool)
        if ledger.candidates:
            trials.finish()
            return ledger.best_first()[0].genotype
    elif genotype := strategy.ask():
        return genotype
    raise InputError(
        f"'{settings.strategy}' proposed no {pool.space.noun} of search.space that is connected and within the limits."
    )


def _fill_first_rung(strategy: Strategy, trials: Halving | LookedUp, pool: Pool) -> None:
    """All ranks make the same proposals."""
    ledger = trials.ledger
    while True:
        trials.try_new()
        for candidate in ledger.candidates[len(strategy.trials) :]:
            strategy.tell(candidate.genotype, candidate.outcomes[0].merit)
        if ledger.has_all_candidates:
            return
        asked = list(islice(iter(strategy.ask, None), room := trials.room()))
        ledger.candidates += [Candidate(genotype, **vars(pool.cost(genotype))) for genotype in asked]
        ledger.has_all_candidates = not room or len(asked) < room
        if ledger.candidates and len(asked) < room:
            log.warning(f"'{strategy.settings.strategy}' finds no more than {len(ledger.candidates)} candidate(s).")
