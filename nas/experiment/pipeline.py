"""A run from top to bottom: resolve, open, search, train, conclude. Each step skips what the folder already holds."""

from collections.abc import Sequence
from typing import Any

from nas.choosing import Chooser
from nas.common.files import PathLike
from nas.common.hooks import Hooks
from nas.common.progress import command_started
from nas.config import Config
from nas.data.readers.python import Datasets
from nas.errors import InputError, Paused
from nas.experiment.opening import open_session
from nas.experiment.planning.deadline import clocked_in
from nas.experiment.resolving import Command, Experiment, resolve
from nas.experiment.results import conclude
from nas.experiment.stages import search, train, train_baseline
from nas.experiment.stopping import continuable
from nas.runtime.children import local_ranks, run_on_ranks
from nas.spaces.genotypes import GenotypeSource
from nas.store.checkpoints import stage_is_finished
from nas.store.run_folder import RunFolder


def run_experiment(
    command: Command,
    config: Config,
    out: PathLike | None,
    datasets: Datasets | None,
    hooks: Hooks,
    given: Sequence[GenotypeSource] = (),
) -> dict[str, Any]:
    started, folder = command_started(), RunFolder.named(out, config.origin.name)
    with continuable(folder):
        experiment = resolve(command, config, folder, datasets, given)
        if experiment.needs_images and (ranks := local_ranks(config.runtime, config.device)) > 1:
            return _run_on_ranks(experiment, ranks, hooks)

        with open_session(experiment, hooks) as session, clocked_in(experiment, session, started) as deadline:
            chooser, genotype = Chooser(session.device, session.ranks), experiment.genotype
            session = deadline.size_first_stage(session, chooser, genotype, then_training=command == "run")
            if session.ranks.leads:
                hooks.start(session.folder.path, session.config.flat())
            if experiment.searches_in(session.space):
                genotype = search(session, chooser)
            if command != "search":
                session = deadline.size_training(session, chooser, genotype)
                train(session, chooser, genotype, pacer := deadline.pacer(session))
                session = pacer.session if pacer else session
                train_baseline(session, chooser, genotype)
            return conclude(session, genotype)


def _run_on_ranks(experiment: Experiment, ranks: int, hooks: Hooks) -> dict[str, Any]:
    """Each is a process that runs the same command."""
    command, config, folder = experiment.command, experiment.config, experiment.folder
    if what := experiment.unportable:
        raise InputError(f"runtime.ranks cannot pass {what} to new processes. Start your script with torchrun.")
    if hooks.given:
        raise InputError("runtime.ranks cannot pass `hooks` to new processes. Register them in a plugin.")
    signal = run_on_ranks(command, config, experiment.genotype, folder, ranks)
    has_baseline = folder.baseline.read("result.json") or folder.baseline.read("diverged.json")
    is_trained = stage_is_finished(folder, "train") and (has_baseline or not config.train.baseline)
    if signal or not (stage_is_finished(folder, "search") if command == "search" else is_trained):
        raise Paused("All ranks have stopped.", signal)
    return folder.read("result.json") | {"run": str(folder.path)}
