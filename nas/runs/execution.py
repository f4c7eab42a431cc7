"""Running a search, a training or both, in this process or on its ranks."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from nas.common.files import PathLike
from nas.common.hooks import Hook, Hooks
from nas.config import Config, ConfigSource, Overrides, Stage
from nas.data.readers.python import Datasets
from nas.errors import Diverged, DrawingFailed, InputError, Paused
from nas.genotype import AnyGenotype
from nas.reporting.baseline import baseline_section
from nas.reporting.diagram import draw_cell, try_to_render_cells
from nas.reporting.flattery import flattery_warning
from nas.reporting.page import write_report
from nas.runs import preparing
from nas.runs.baseline import baseline_config
from nas.runs.children import local_ranks, run_on_ranks
from nas.runs.latency import accepted_genotype, keeping_timings, latency_result
from nas.runs.memory import check_supernet_fits, check_training_fits
from nas.runs.planning.deadline import Deadline
from nas.runs.searching import checked_pool, finish, search_with_images
from nas.runs.stopping import continuable
from nas.runs.unused_keys import refuse_unused_keys
from nas.runtime.compute import Compute
from nas.runtime.hardware import choose_device
from nas.runtime.logbook import Logbook
from nas.runtime.loop import run_stage
from nas.runtime.precision import choose_precision, precision_name
from nas.runtime.ranks import launched_ranks
from nas.runtime.session import Session, continued, open_session, record_settings
from nas.searching.problem import Problem
from nas.searching.trials.lookups import Lookups
from nas.searching.trials.search import Search
from nas.selfcheck import Chooser, Job
from nas.selfcheck.choosing import check_named_backend
from nas.spaces.base import Space
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource
from nas.store.checkpoints import is_finished, read_position, stage_is_finished
from nas.store.outputs import check_run_apart_from_data
from nas.store.run_folder import RunFolder
from nas.training.stage import TrainStage

log = logging.getLogger("nas")

_COMMANDS: dict[tuple[Stage, ...], str] = {("search", "train"): "run", ("search",): "search", ("train",): "train"}
_TEST_SCORES = ("top1", "top5", "balanced_top1", "macro_f1", "largest_class")


def execute(
    stages: tuple[Stage, ...],
    source: ConfigSource,
    overrides: Overrides,
    out: PathLike | None,
    datasets: Datasets | None,
    given: GenotypeSource | None = None,
    given_hooks: Hook | Iterable[Hook] = (),
) -> dict[str, Any]:
    folder = RunFolder.named(out, preparing.recipe_name(source))
    with continuable(folder):
        return _execute(stages, source, overrides, folder, datasets, given, Hooks(given_hooks))


def _execute(
    stages: tuple[Stage, ...],
    source: ConfigSource,
    overrides: Overrides,
    folder: RunFolder,
    datasets: Datasets | None,
    given: GenotypeSource | None,
    hooks: Hooks,
) -> dict[str, Any]:
    started = time.monotonic()
    config = preparing.prepare_config(source, overrides, "search" in stages, folder)
    if datasets is not None:
        config = preparing.for_datasets(config, datasets)
    check_run_apart_from_data(folder, config.data)
    genotype = None

    def searches(space: Space) -> bool:
        return "search" in stages and space.wants_search(only_searching="train" not in stages)

    if "search" in stages:
        if (space := space_of(config)).is_settled and searches(space):
            Problem(space)  # refuses unknown ops and methods before the data is opened
        if "train" in stages and config.train.init_from:
            raise InputError("train.init_from needs its own run's genotype, not a searched one. Use `nas train`.")
        lookups = Lookups(config.search)
        refuse_unused_keys(config, folder, [lookups])
        for warning in lookups.warnings():
            log.warning(warning)
    else:
        refuse_unused_keys(config, folder, [])
        config = preparing.with_source_model(config, folder, given)
        genotype = preparing.choose_genotype(space_of(config), given, folder)
        if genotype and given is None and not folder.stages_begun():
            log.info(f"The genotype is that of {config.model.genotype}.")

    def check(resolved: Config, folder: RunFolder) -> None:
        space = space_of(resolved)
        preparing.check_folder(folder, searches(space), genotype)
        if searches(space):
            checked_pool(space, lookups)
            if lookups.strategy.supernet_stage and not folder.checkpoint("search").exists():
                check_supernet_fits(resolved, device)
        else:
            check_genotype(space, genotype)
            space.cost(genotype)  # building it refuses an impossible depth or width
        if "train" in stages:
            _check_tested(resolved, folder)
        if ("train" in stages or lookups.trains_trials) and not folder.checkpoint("train").exists():
            is_found = searches(space) and stage_is_finished(folder, "search")
            check_training_fits(resolved, folder.genotype() if is_found else genotype, device)

    if stages == ("search",) and not lookups.need_images and datasets is None and launched_ranks() == 1:
        return _search_without_images(config, folder, lookups, hooks)
    if (processes := local_ranks(config.runtime, config.device)) > 1:
        if datasets is not None or not space_of(config).is_portable:
            what = "Datasets" if datasets is not None else "a network that is in no plugin"
            raise InputError(f"runtime.ranks cannot pass {what} to new processes. Start your script with torchrun.")
        if hooks.given:
            raise InputError("runtime.ranks cannot pass `hooks` to new processes. Register them in a plugin.")
        signal = run_on_ranks(_COMMANDS[stages], config, genotype, folder, processes)
        if signal or not _is_complete(folder, stages[-1], config):
            raise Paused("All ranks have stopped.", signal)
        return folder.read("result.json") | {"run": str(folder.path)}

    device = choose_device(config.device)
    check_named_backend(config.runtime.backend, device, choose_precision(config.runtime.precision, device))
    with open_session(config, folder, check, datasets) as session, _divergence_marked(session), ExitStack() as stack:
        ranks, folder, is_searched = session.ranks, session.folder, searches(session.space)
        session = session.with_config(ranks.from_leader(lambda: keeping_timings(session.config, folder)))
        session, chooser = replace(session, hooks=hooks), Chooser(session.device, ranks)
        deadline = ranks.from_leader(lambda: Deadline.of(session.config, folder, started, is_searched))
        if deadline and ranks.leads:
            stack.enter_context(deadline.clocked_in(folder))
        if deadline and is_searched:
            session = deadline.before_search(session, chooser, then_training="train" in stages)
        elif deadline:
            session = deadline.before_training(session, chooser, genotype, searched=False)
        if ranks.leads:
            hooks.start(folder.path, session.config.flat())
        if is_searched:
            genotype = _search(session, chooser)
        if "train" in stages:
            if deadline and is_searched:
                session = deadline.before_training(session, chooser, genotype, searched=True)
            _train(session, chooser, genotype)
            if session.config.train.baseline:
                _train_baseline(session, chooser, session.space.cost(genotype).macs)
        return ranks.from_leader(lambda: _conclude(folder, session.space, genotype, hooks))


def _check_tested(config: Config, folder: RunFolder) -> None:
    last = (folder.metrics("train") or [{}])[-1]
    is_untested = last.get("epoch") == config.train.epochs - 1 and "test_top1" not in last
    if is_untested and config.train.test_every is not None:
        raise InputError(
            f"The training in {folder.path} has ended with train.test_every=null, so it is too late to change that. "
            "Score it with `nas evaluate`."
        )


def _search_without_images(config: Config, folder: RunFolder, lookups: Lookups, hooks: Hooks) -> dict[str, Any]:
    config = preparing.with_data_facts(continued(config, folder))
    space = space_of(config)
    space.wants_search(only_searching=True)
    pool = checked_pool(space, lookups)
    with preparing.without_images(config, folder, lambda _, folder: preparing.check_folder(folder, True, None)):
        space = space_of(config := keeping_timings(config, folder))
        hooks.start(folder.path, config.flat())
        if not folder.ledger().finished:
            search = Search(pool, lookups, config.seed, folder.ledger())
            finish(search, search.run(), folder)
        genotype = accepted_genotype(space, folder)
        try_to_render_cells(genotype, folder.path / "cells")
        return _conclude(folder, space, genotype, hooks)


@contextmanager
def _divergence_marked(session: Session) -> Iterator[None]:
    """So that a study can tell a trial that diverged from one that failed, whichever process ran it."""
    if session.ranks.leads:
        (session.folder.path / "diverged.json").unlink(missing_ok=True)
    try:
        yield
    except Diverged as error:
        if session.ranks.leads:
            session.folder.write("diverged.json", {"message": str(error)})
        raise


def _search(session: Session, chooser: Chooser) -> AnyGenotype:
    if not session.ranks.from_leader(lambda: stage_is_finished(session.folder, "search")):
        search_with_images(session, partial(_choose, session, chooser))
    genotype = session.ranks.from_leader(lambda: accepted_genotype(session.space, session.folder))
    if session.ranks.leads:
        log.info(f"Retrained as `model` describes it, this {session.space.noun} has {session.space.cost(genotype)}.")
        _draw(session, genotype)
    return genotype


def _train(session: Session, chooser: Chooser, genotype: AnyGenotype | None) -> None:
    if genotype and session.ranks.leads and not session.folder.stages_begun():
        genotype.save(session.folder.genotype_file)
        _draw(session, genotype)
    if not session.ranks.from_leader(lambda: is_finished(session.folder.checkpoint("train"))):
        session.data.hold_in_memory(list(session.data.splits))
        in_study = (session.folder.path.parent.parent / "study.json").exists()
        compute = _choose(
            session, chooser, "train", Job("train", session.config, genotype, session.ranks.size, in_study)
        )
        run_stage(TrainStage(session, genotype, compute), session)


def _train_baseline(session: Session, chooser: Chooser, macs: int) -> None:
    """A run of its own, on the data that is loaded. If it diverges, the report says so."""
    config, folder = baseline_config(session.config, macs), session.folder.baseline
    own = replace(session.with_config(config), folder=folder, hooks=Hooks())
    if session.ranks.leads:
        log.info(f"The baseline is a ResNet-{config.model.depth} with {own.space.cost(None)}.")
        record_settings(folder, config, session.device, session.ranks)
        folder.write("data.json", session.folder.read("data.json"))
        session.folder.share_index_with(folder)
    try:
        with suppress(Diverged), _divergence_marked(own):
            _train(own, chooser, None)
            session.ranks.from_leader(lambda: _conclude(folder, own.space, None, own.hooks, "The baseline: "))
    except Paused as pause:
        raise Paused("Paused in the baseline's training.", pause.signal) from None


def _is_complete(folder: RunFolder, last: Stage, config: Config) -> bool:
    has_baseline = folder.baseline.read("result.json") or folder.baseline.read("diverged.json")
    return stage_is_finished(folder, last) and bool(has_baseline or last == "search" or not config.train.baseline)


def _choose(session: Session, chooser: Chooser, purpose: str, job: Job) -> Compute:
    compute = chooser.compute(job)
    if session.ranks.leads:
        how: dict[str, Any] = {"backend": compute.backend, f"{purpose}_backend": compute.backend}
        how |= {"precision": precision_name(compute.precision), "cuda_graphs": compute.replayer is not None}
        session.folder.write("environment.json", session.folder.read("environment.json") | how)
    return compute


def _draw(session: Session, genotype: AnyGenotype) -> None:
    if not try_to_render_cells(genotype, session.folder.path / "cells"):
        return
    logbook = Logbook(session, "cells", first_epoch=0)
    with suppress(DrawingFailed):  # only TensorBoard wants a PNG
        for kind in genotype.graphs():
            logbook.picture(f"cells/{kind}", draw_cell(genotype, kind, "png"), epoch=0)


def _conclude(
    folder: RunFolder, space: Space, genotype: AnyGenotype | None, hooks: Hooks, whose: str = ""
) -> dict[str, Any]:
    """Everything here follows from the checkpoints, so a run killed after its last one loses nothing."""
    result: dict[str, Any] = {}
    timing: dict[str, float] = {}
    skipped: set[str] = set()
    for stage in folder.checkpointed():
        at, unreadable = read_position(folder.checkpoint(stage))
        skipped.update(unreadable)
        folder.write_metrics(stage, at.history)
        timing[f"{stage}_seconds"] = round(sum(epoch["train_seconds"] for epoch in at.history), 2)
        if stage == "train" and at.finished and at.history:
            last = at.history[-1]
            result |= {key: last[f"test_{key}"] for key in _TEST_SCORES if f"test_{key}" in last}
            result |= {key: last[key] for key in ("val_top1", "val_balanced_top1") if key in last}
    if (ledger := folder.ledger()).finished:
        timing = {"search_seconds": round(timing.pop("search_seconds", 0) + ledger.seconds, 2)} | timing
    result |= asdict(space.cost(genotype)) | latency_result(space, genotype, "search_seconds" in timing)
    result |= timing | {"skipped_images": len(skipped)}
    if warning := flattery_warning(result):
        log.warning(whose + warning)
    if skipped:
        log.warning(f"{len(skipped)} unreadable image(s) were skipped; result.json names them.")
    if chosen := folder.planned():
        result["chosen"] = {key: own["chosen"] for key, own in chosen.items()}
    if resnet := folder.baseline.read("result.json"):
        result["baseline"] = {key: resnet[key] for key in ("top1", "balanced_top1", "parameters", "macs")}
    folder.write("result.json", result | ({"skipped": sorted(skipped)} if skipped else {}))
    if comparison := baseline_section(folder):
        log.info(comparison["verdict"])
    write_report(folder, folder.path / "report.html")
    result = folder.read("result.json") | {"run": str(folder.path)}
    hooks.tell("on_result", result)
    return result
