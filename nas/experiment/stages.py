"""The stages of a run. Each chooses a back end for its work, and hands that down."""

import gc
import logging
import shutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from nas.choosing import Chooser
from nas.common.files import write_atomically
from nas.common.hooks import Hooks
from nas.common.seeds import derive_seed
from nas.errors import Diverged, DrawingFailed, Paused
from nas.experiment.baseline import baseline_config
from nas.experiment.going_on import search_donor
from nas.experiment.latency import accepted_genotype
from nas.experiment.opening import record_settings
from nas.experiment.results import conclude
from nas.experiment.shared_weights import supernet_donor
from nas.genotype import AnyGenotype
from nas.jobs import Job
from nas.reporting.diagram import draw_cell, try_to_render_cells
from nas.runtime.compute import Compute
from nas.runtime.logbook import Logbook
from nas.runtime.loop import AfterStep, run_stage
from nas.runtime.precision import precision_name
from nas.runtime.session import Session
from nas.searching.ask_and_tell import find_best
from nas.searching.estimator import Estimator
from nas.searching.oneshot.single_path import SinglePathStage
from nas.searching.oneshot.stage import search_halves
from nas.searching.pool import Pool
from nas.searching.setup import SearchSetup
from nas.store.checkpoints import is_finished, read_position, stage_is_finished
from nas.store.run_folder import RunFolder
from nas.training.exposure import tell_of_trials
from nas.training.first_weights import repeated_trial
from nas.trials.executors import OnRanks
from nas.trials.halving import Halving, longest_trial
from nas.trials.horizon import Horizon
from nas.trials.ledger import Ledger
from nas.trials.trial import Trial, brief_config, marking_divergence

log = logging.getLogger("nas")


def search(session: Session, chooser: Chooser) -> AnyGenotype:
    """A supernet if the strategy has one, and then the trials."""
    folder, ranks, setup = session.folder, session.ranks, SearchSetup(session.config.search)
    if not ranks.from_leader(lambda: stage_is_finished(folder, "search")):
        if setup.needs_images:
            session.data.hold_in_memory(["train"])  # first, so that a check meets the memory that is really left
        with marking_divergence(session):
            _train_supernet(session, chooser, setup)
            if session.config.search.has_candidates:
                _try_candidates(session, chooser, setup)
    genotype = ranks.from_leader(lambda: accepted_genotype(session.space, folder))
    if ranks.leads:
        log.info(f"Retrained as `model` describes it, this {session.space.noun} has {session.space.cost(genotype)}.")
        _draw(session, genotype)
    return genotype


def train(session: Session, chooser: Chooser, genotype: AnyGenotype | None, pacer: AfterStep | None = None) -> None:
    config, folder, ranks = session.config, session.folder, session.ranks
    if genotype and ranks.leads and not folder.stages_begun():
        genotype.save(folder.genotype_file)
        _draw(session, genotype)
    if not ranks.from_leader(lambda: is_finished(folder.checkpoint("train"))):
        session.data.hold_in_memory(list(session.data.splits))
        if config.train.from_trial and genotype:
            _supply_winners_weights(session, chooser, genotype)
        job = Job("train", config, genotype, ranks.size, shared=folder.study is not None)
        donor = supernet_donor(session, genotype)
        Trial(folder, config, genotype).train(
            session, _choose(session, chooser, "train", job), donor=donor, after_step=pacer
        )


def train_baseline(session: Session, chooser: Chooser, genotype: AnyGenotype | None) -> None:
    """A run of its own, on the data that is loaded. If it diverges, the report says so."""
    if not session.config.train.baseline:
        return
    config, folder = baseline_config(session.config, session.space.cost(genotype).macs), session.folder
    session = replace(session.with_config(config), folder=folder.baseline, hooks=Hooks())
    if session.ranks.leads:
        log.info(f"The baseline is a ResNet-{config.model.depth} with {session.space.cost(None)}.")
        record_settings(folder.baseline, config, session.device, session.ranks)
        folder.baseline.write("data.json", folder.read("data.json"))
        folder.share_index_with(folder.baseline)
    try:
        with suppress(Diverged):
            train(session, chooser, None)
            conclude(session, None, "The baseline: ")
    except Paused as pause:
        raise Paused("Paused in the baseline's training.", pause.signal) from None


def _train_supernet(session: Session, chooser: Chooser, setup: SearchSetup) -> None:
    folder, ranks, checkpoint = session.folder, session.ranks, session.folder.checkpoint("search")
    if (stage := setup.strategy.supernet_stage) is None:
        return
    if ranks.from_leader(lambda: is_finished(checkpoint)):  # a kill may have come before its last metrics
        ranks.from_leader(lambda: folder.write_metrics("search", read_position(checkpoint)[0].history))
    else:
        run_stage(stage(session, _choose_for_supernet(session, chooser), search_donor(session)), session)
        gc.collect()  # the supernet and its graphs lie in reference cycles


def _try_candidates(session: Session, chooser: Chooser, setup: SearchSetup) -> None:
    folder, ranks, pool = session.folder, session.ranks, setup.pool(session.space)
    ledger = replace(ranks.from_leader(lambda: Ledger.read(folder)), folder=folder if ranks.leads else None)
    compute = _choose_for_supernet(session, chooser) if setup.strategy.supernet_stage is SinglePathStage else None
    estimator = Estimator(session, pool, setup.proxies, ledger, compute)
    try:
        # One rank alone can stop anywhere, and so need not finish a proxy or a self-check first.
        with session.stopper.listening() if ranks.size > 1 else nullcontext():
            halving = _halving(session, chooser, pool, ledger, setup) if setup.trains_trials else None
            genotype = find_best(setup, estimator, session.config.seed, halving)
    except Paused as pause:
        ledger.save()
        done = sum(len(candidate.outcomes) for candidate in ledger.candidates)
        raise Paused(f"The search has paused after {done} trial(s).", pause.signal) from None
    except KeyboardInterrupt:
        ledger.save()
        raise
    ranks.from_leader(lambda: _announce_winner(session, ledger, genotype))


def _announce_winner(session: Session, ledger: Ledger, genotype: AnyGenotype) -> None:
    candidates = ledger.candidates
    if len(candidates) > 1 and len({candidate.outcomes[0].score for candidate in candidates}) == 1:
        log.warning("All candidates scored the same, so the choice is arbitrary. Raise search.trial_epochs.")
    for winner in ledger.best_first()[:1]:
        number, score = candidates.index(winner) + 1, winner.outcomes[-1].score
        log.info(f"Candidate {number} of {len(candidates)} wins, with a score of {score:.2f}.")
    genotype.save(session.folder.genotype_file, **session.folder.supernet_record())
    ledger.finished = True
    ledger.save()


def _supply_winners_weights(session: Session, chooser: Chooser, genotype: AnyGenotype) -> None:
    """A network that stands in for a winner that was too slow, or that failed, has none. It gets a trial now."""
    folder, ranks = session.folder, session.ranks
    if ranks.from_leader(lambda: folder.winners_weights.exists() or folder.checkpoint("train").exists()):
        return
    if source := ranks.from_leader(lambda: repeated_trial(session.config, genotype)):
        ranks.from_leader(lambda: write_atomically(folder.winners_weights, source.read_bytes()))
        return
    candidates = ranks.from_leader(lambda: Ledger.read(folder).best_first())
    passed = {candidate.genotype: candidate.outcomes[-1].epochs for candidate in candidates}
    config = brief_config(session.config, passed.get(genotype) or longest_trial(session.config))
    trial = Trial(RunFolder(folder.unfinished_trials / f"chosen-{derive_seed(genotype.text)}"), config, genotype)
    log.info(f"This {session.space.noun} has no trial's weights to start from, so it gets a trial first.")
    compute = _choose(session, chooser, "trials", Job("train", config, genotype, shared=True))
    with session.stopper.listening() if ranks.size > 1 else nullcontext():
        OnRanks(replace(session, data=search_halves(session)), compute, genotype.ops).run([trial])
    if failure := ranks.from_leader(lambda: trial.outcome().failure):
        raise Diverged(f"The trial that the retraining would start from {failure}. Set train.from_trial=false.")

    def keep() -> None:
        trial.folder.checkpoint("train").replace(folder.winners_weights)
        shutil.rmtree(folder.unfinished_trials, ignore_errors=True)

    ranks.from_leader(keep)


def _halving(session: Session, chooser: Chooser, pool: Pool, ledger: Ledger, setup: SearchSetup) -> Halving:
    executor, horizon = trial_executor(session, chooser, pool), None
    if session.config.search.horizon_epochs:
        horizon = Horizon(executor, ledger, pool.typical(bool(setup.proxies)), setup.has_guess(session.space))
    return Halving(session, ledger, executor, horizon)


def trial_executor(session: Session, chooser: Chooser, pool: Pool) -> OnRanks:
    """One check, of a network with every op, serves all candidates."""
    checked = session.space.with_every_op(pool.decisions)
    job = Job("train", brief_config(session.config, 1), checked, shared=True)
    ops = checked.ops.union(*(stand_in.ops for stand_in in job.stand_ins))
    if (halves := search_halves(session)).known_to_teacher and session.ranks.leads:
        tell_of_trials(halves.known_to_teacher["validation"])
    return OnRanks(replace(session, data=halves), _choose(session, chooser, "trials", job), ops)


def _choose_for_supernet(session: Session, chooser: Chooser) -> Compute:
    return _choose(session, chooser, "search", Job("search", session.config, ranks=session.ranks.size))


def _choose(session: Session, chooser: Chooser, purpose: str, job: Job) -> Compute:
    compute = chooser.compute(job)
    if session.ranks.leads:
        how: dict[str, Any] = {"backend": compute.backend, f"{purpose}_backend": compute.backend}
        how |= {"precision": precision_name(compute.precision), "cuda_graphs": compute.replayer is not None}
        session.folder.write("environment.json", session.folder.read("environment.json") | how)
    return compute


def _draw(session: Session, genotype: AnyGenotype) -> None:
    if try_to_render_cells(genotype, session.folder.path / "cells") and session.has_images:
        logbook = Logbook(session, "cells", first_epoch=0)
        with suppress(DrawingFailed):  # only TensorBoard wants a PNG
            for kind in genotype.graphs():
                logbook.picture(f"cells/{kind}", draw_cell(genotype, kind, "png"), epoch=0)
