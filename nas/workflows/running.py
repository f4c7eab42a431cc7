"""`nas run`, `nas search` and `nas train`."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from nas.common.files import PathLike
from nas.config import Config, ConfigSource, Overrides
from nas.data.readers.python import Datasets
from nas.errors import Diverged, DrawingFailed, InputError, Paused
from nas.genotype import Genotype, GenotypeSource, load_genotype
from nas.genotype.cells import KINDS
from nas.models.building import network_cost
from nas.reporting.diagram import draw_cell, try_to_render_cells
from nas.reporting.flattery import flattery_warning
from nas.reporting.page import write_report
from nas.runs import preparing
from nas.runs.children import local_ranks, run_on_ranks
from nas.runtime.checkpoints import is_finished, read_position
from nas.runtime.compute import Compute
from nas.runtime.hardware import choose_device
from nas.runtime.logbook import Logbook
from nas.runtime.loop import run_stage
from nas.runtime.precision import choose_precision, precision_name
from nas.runtime.session import Session, open_session
from nas.searching.oneshot.stage import SearchStage
from nas.selfcheck import Chooser, Job
from nas.selfcheck.choosing import check_named_backend
from nas.store.run_folder import RunFolder
from nas.training.stage import TrainStage

log = logging.getLogger("nas")

_STAGES = {"run": ("search", "train"), "search": ("search",), "train": ("train",)}
_TEST_SCORES = ("top1", "top5", "balanced_top1", "macro_f1", "largest_class")


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Search, then retrain the cell found. Returns `result.json`, with the folder's path as `run`.

    `datasets` replaces the config's data with your own (train, test, validation) `Dataset`s, of which only
    the first is needed. The same call again continues the run in `out`; a pause or a signal raises `Paused`.
    """
    return _execute("run", config, overrides, out, datasets)


def search(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Search and derive a genotype. See `run`."""
    return _execute("search", config, overrides, out, datasets)


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    genotype: GenotypeSource | None = None,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Train a network from scratch, and test it. See `run`."""
    return _execute("train", config, overrides, out, datasets, genotype)


def _execute(
    command: str,
    source: ConfigSource,
    overrides: Overrides,
    out: PathLike | None,
    datasets: Datasets | None,
    given: GenotypeSource | None = None,
) -> dict[str, Any]:
    stages = _STAGES[command]
    config = preparing.prepare_config(source, overrides)
    folder = RunFolder.named(out, preparing.recipe_name(source))
    if datasets is not None:
        config = preparing.for_datasets(config, datasets)
    genotype = None
    if "search" in stages:
        preparing.check_searchable(config)
        if "train" in stages and config.train.init_from:
            raise InputError("train.init_from needs its own run's genotype, not a searched one. Use `nas train`.")
    else:
        config = preparing.with_source_model(config, folder, given)
        genotype = preparing.choose_genotype(config, given, folder)
        if genotype and given is None and not folder.stages_begun():
            log.info(f"The genotype is that of {config.model.genotype}.")

    def check(resolved: Config, folder: RunFolder) -> None:
        preparing.check_folder(folder, "search" in stages, genotype)
        if "search" in stages:
            preparing.check_limits(resolved)
        else:
            network_cost(resolved, genotype)  # building it refuses an impossible depth or width

    if (ranks := local_ranks(config)) > 1:
        if datasets is not None:
            raise InputError("runtime.ranks cannot pass Datasets to new processes. Start your script with torchrun.")
        signal = run_on_ranks(command, config, genotype, folder, ranks)
        if signal or not is_finished(folder.checkpoint(stages[-1])):
            raise Paused("All ranks have stopped.", signal)
        return folder.read("result.json") | {"run": str(folder.path)}

    device = choose_device(config.device)
    check_named_backend(config, device, choose_precision(config.runtime.precision, device))
    with open_session(config, folder, check, datasets) as session, _divergence_marked(session):
        chooser = Chooser(session.device, session.ranks)
        if "search" in stages:
            genotype = _search(session, chooser)
        if "train" in stages:
            _train(session, chooser, genotype)
        return session.ranks.from_leader(lambda: _conclude(session, genotype))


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


def _search(session: Session, chooser: Chooser) -> Genotype:
    if not session.ranks.from_leader(lambda: is_finished(session.folder.checkpoint("search"))):
        session.data.hold_in_memory(["train"])  # first, so that the check meets the memory that is really left
        compute = _choose(session, chooser, Job("search", session.config, ranks=session.ranks.size))
        run_stage(SearchStage(session, compute), session)
        gc.collect()  # the supernet and its graphs lie in reference cycles
    genotype = session.ranks.from_leader(lambda: load_genotype(session.folder.genotype_file))
    if session.ranks.leads:
        cost, model = network_cost(session.config, genotype), session.config.model
        log.info(
            f"Retrained at {model.cells} cells of {model.channels} channels, this cell has "
            f"{cost.parameters:,} parameters and {cost.macs:,} MACs."
        )
        _draw(session, genotype)
    return genotype


def _train(session: Session, chooser: Chooser, genotype: Genotype | None) -> None:
    if genotype and session.ranks.leads and not session.folder.stages_begun():
        genotype.save(session.folder.genotype_file)
        _draw(session, genotype)
    if not session.ranks.from_leader(lambda: is_finished(session.folder.checkpoint("train"))):
        session.data.hold_in_memory(list(session.data.splits))
        compute = _choose(session, chooser, Job("train", session.config, genotype, session.ranks.size))
        run_stage(TrainStage(session, genotype, compute), session)


def _choose(session: Session, chooser: Chooser, job: Job) -> Compute:
    compute = chooser.compute(job)
    if session.ranks.leads:
        how: dict[str, Any] = {"backend": compute.backend, f"{job.stage}_backend": compute.backend}
        how |= {"precision": precision_name(compute.precision), "cuda_graphs": compute.replayer is not None}
        session.folder.write("environment.json", session.folder.read("environment.json") | how)
    return compute


def _draw(session: Session, genotype: Genotype) -> None:
    if not try_to_render_cells(genotype, session.folder.path / "cells"):
        return
    logbook = Logbook(session, "cells", first_epoch=0)
    with suppress(DrawingFailed):  # only TensorBoard wants a PNG
        for kind in KINDS:
            logbook.picture(f"cells/{kind}", draw_cell(genotype, kind, "png"), epoch=0)
    logbook.close()


def _conclude(session: Session, genotype: Genotype | None) -> dict[str, Any]:
    """Everything here follows from the checkpoints, so a run killed after its last one loses nothing."""
    folder = session.folder
    result: dict[str, Any] = {}
    timing: dict[str, float] = {}
    skipped: set[str] = set()
    for stage in folder.stages_begun():
        at, unreadable = read_position(folder.checkpoint(stage))
        skipped.update(unreadable)
        folder.write_metrics(stage, at.history)
        timing[f"{stage}_seconds"] = round(sum(epoch["train_seconds"] for epoch in at.history), 2)
        if stage == "train" and at.finished and at.history:
            last = at.history[-1]
            result |= {key: last[f"test_{key}"] for key in _TEST_SCORES if f"test_{key}" in last}
            result |= {"val_top1": last["val_top1"]} if "val_top1" in last else {}
    result |= asdict(network_cost(session.config, genotype)) | timing | {"skipped_images": len(skipped)}
    if warning := flattery_warning(result):
        log.warning(warning)
    if skipped:
        log.warning(f"{len(skipped)} unreadable image(s) were skipped; result.json names them.")
    folder.write("result.json", result | ({"skipped": sorted(skipped)} if skipped else {}))
    write_report(folder, folder.path / "report.html")
    return folder.read("result.json") | {"run": str(folder.path)}
