"""The search stage of a run: a supernet if the strategy has one, and then the trials."""

import gc
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from random import Random

from nas.errors import InputError, Paused
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.runtime.loop import run_stage
from nas.runtime.ranks import Ranks
from nas.runtime.session import Session
from nas.searching.problem import Problem
from nas.searching.trials.lookups import Lookups
from nas.searching.trials.pool import Pool
from nas.searching.trials.search import Search
from nas.searching.trials.workshop import Workshop
from nas.selfcheck import Job
from nas.spaces.base import Space
from nas.store.checkpoints import is_finished, read_position
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")

Choose = Callable[[str, Job], Compute]  # takes the name that environment.json records it under


def checked_pool(space: Space, lookups: Lookups) -> Pool:
    """Refuses limits, or a table, that leave nothing to propose."""
    problem = Problem(space)
    problem.check_limits()
    if lookups.table:
        lookups.table.check_family(space)
    pool = Pool(problem, lookups.listed())
    if space.search.has_candidates and next(pool.draws(Random(0)), None) is None:
        where = f" in {lookups.table.path}, with all the scores that are looked up," if lookups.table else ""
        raise InputError(
            f"No {space.noun} of search.space{where} is connected and within the limits. Raise them, or add ops."
        )
    return pool


def search_with_images(session: Session, choose: Choose) -> None:
    config, folder, ranks = session.config, session.folder, session.ranks
    lookups, job = Lookups(config.search), Job("search", config, ranks=session.ranks.size)
    if lookups.need_images:
        session.data.hold_in_memory(["train"])  # first, so that a check meets the memory that is really left
    stage = lookups.strategy.supernet_stage
    if stage and not ranks.from_leader(lambda: is_finished(folder.checkpoint("search"))):
        run_stage(stage(session, choose("search", job)), session)
        gc.collect()  # the supernet and its graphs lie in reference cycles
    if not config.search.has_candidates:
        return
    if stage:  # a kill may have come between the last checkpoint and its metrics
        ranks.from_leader(lambda: folder.write_metrics("search", read_position(folder.checkpoint("search"))[0].history))
    pool = checked_pool(session.space, lookups)
    workshop = Workshop(session, lambda: choose("search", job), lambda: _compute_of_trials(session, pool, choose))
    search = Search(pool, lookups, config.seed, ranks.from_leader(folder.ledger), workshop)
    try:
        # One rank alone can stop anywhere, and so need not finish a proxy or a self-check first.
        with session.stopper.listening() if ranks.size > 1 else nullcontext():
            genotype = search.run()
    except Paused as pause:
        done = sum(len(candidate.outcomes) for candidate in search.ledger.candidates)
        raise Paused(f"The search has paused after {done} trial(s).", pause.signal) from None
    ranks.from_leader(lambda: finish(search, genotype, folder))


def finish(search: Search, genotype: AnyGenotype, folder: RunFolder) -> None:
    ledger = search.ledger
    if ledger.candidates:
        number = [candidate.genotype for candidate in ledger.candidates].index(genotype)
        score = ledger.candidates[number].outcomes[-1].score
        if len(ledger.candidates) > 1 and len({own.outcomes[0].score for own in ledger.candidates}) == 1:
            log.warning("All candidates scored the same, so the choice is arbitrary. Raise search.trial_epochs.")
        log.info(f"Candidate {number + 1} of {len(ledger.candidates)} wins, with a score of {score:.2f}.")
    genotype.save(folder.genotype_file, **folder.supernet_record())
    ledger.finished, ledger.seconds = True, search.seconds
    folder.write_ledger(ledger)


def _compute_of_trials(session: Session, pool: Pool, choose: Choose) -> Callable[[AnyGenotype], Compute]:
    """One check, of a network with every op, serves all candidates."""
    checked = session.space.with_every_op(pool.decisions)
    config = session.config.updated({"train.compile": False, "train.sync_bn": False})
    job = Job("train", config, checked, shared=True)
    chosen, ops = choose("trials", job), {op for own in job.stand_ins for op in own.ops} | checked.ops

    def for_candidate(genotype: AnyGenotype) -> Compute:
        replays = chosen.replayer is not None and genotype.ops <= ops
        return replace(chosen, ranks=Ranks(), replayer=Replayer(chosen.device) if replays else None)

    return for_candidate
