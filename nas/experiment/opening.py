"""Opening a run: its device, ranks, folder and data."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from nas.choosing.chooser import check_named_backend
from nas.common.hooks import Hooks
from nas.config import Config
from nas.config.schema import TORCHVISION
from nas.data import summary
from nas.data.catalog import NAMED_SETS
from nas.data.opening import open_data
from nas.data.prepared import Data
from nas.experiment.checks import check_experiment
from nas.experiment.fine_tuning import with_pretrained_input
from nas.experiment.latency import keeping_timings
from nas.experiment.reopening import check_as_recorded
from nas.experiment.resolving import Experiment
from nas.experiment.settings import with_data_facts
from nas.runtime import hardware
from nas.runtime.precision import choose_precision
from nas.runtime.ranks import Ranks, joined_ranks
from nas.runtime.session import Session
from nas.runtime.stopping import Stopper
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder
from nas.training.exposure import check_first_weights, checked_exposure

log = logging.getLogger("nas")


@contextmanager
def open_session(experiment: Experiment, hooks: Hooks) -> Iterator[Session]:
    """The leader claims the folder, and downloads or lists the data. The others then read what it left."""
    runtime, device, data = experiment.config.runtime, torch.device("cpu"), None
    if experiment.needs_images and not experiment.is_remote:
        device = hardware.choose_device(experiment.config.device)
        check_named_backend(
            runtime.backend, device, choose_precision(runtime.precision, device), space_of(experiment.config).is_layered
        )
    with (
        joined_ranks(device) as ranks,
        hardware.tuned_for(runtime, device),
        hardware.memory_advice(),
        ExitStack() as stack,
    ):
        stopper = Stopper(runtime, ranks, hooks)

        def set_up() -> tuple[Config, RunFolder]:
            nonlocal data
            stack.enter_context(experiment.folder.claimed())
            config, data = _set_up(experiment, device, ranks)
            if not experiment.times_ops_later(config):
                config = keeping_timings(config, experiment.folder)
            return config, experiment.folder

        config, folder = ranks.from_leader(set_up)
        if not experiment.needs_images:
            data = Data(config.data, [], {}, device)
        workers, index = hardware.workers_for(config), folder.index_file
        data = data or open_data(config, device, workers, index, True, experiment.datasets, is_checked=True)[1]
        data.workers = workers
        if config.train.teacher:
            data.known_to_teacher = ranks.from_leader(lambda: data.known_to_teacher)
        yield Session(config, space_of(config), folder, data, device, ranks, stopper, hooks)


def record_settings(folder: RunFolder, config: Config, device: torch.device | None, ranks: Ranks) -> None:
    """`device` is None for a study that does not know where its runs will be."""
    root = config.data.root or ("data" if config.data.name.startswith(("cifar", TORCHVISION)) else None)
    stored = config.updated({"data.root": root and os.path.abspath(os.path.expanduser(root))})
    folder.write_config(stored, space_of(config).has_decisions)
    machine = {"device": hardware.describe_device(device), "ranks": ranks.size} if device else {}
    facts = {**hardware.software_versions(device or torch.device("cpu")), **machine}
    recipe = {} if folder.stages_begun() else {"recipe": config.origin.recipe}
    folder.write("environment.json", folder.read("environment.json") | facts | recipe)


def _set_up(experiment: Experiment, device: torch.device, ranks: Ranks) -> tuple[Config, Data | None]:
    """Nothing is stored until all has been checked."""
    config, folder = experiment.config, experiment.folder
    if not experiment.needs_images:
        check_experiment(experiment, config := with_data_facts(config), device)
        record_settings(folder, config, device, ranks)
        return config, None
    has_begun = bool(folder.stages_begun())
    fixed = has_begun or _takes_a_studys_data(folder)
    config, data = open_data(
        config, device, hardware.workers_for(config), folder.index_file, fixed, experiment.datasets
    )
    config = with_pretrained_input(config, experiment.config)
    data.config = config.data
    if has_begun:
        check_as_recorded(data, folder)
    check_experiment(experiment, config, device)
    if config.train.teacher and experiment.needs_teacher:
        data.known_to_teacher = checked_exposure(config, data)
    if not has_begun and config.search in experiment.stages:
        check_first_weights(config, "search", data)
    if experiment.trains and not folder.checkpoint("train").exists():
        check_first_weights(config, "train", data)
    if not fixed:
        replace(data, skipped=set()).check_training_images()
    if not fixed and config.train.test_every is not None:
        replace(data, skipped=set()).check_test_images()  # a search counts only those that it meets
    record_settings(folder, config, None if experiment.is_remote else device, ranks)
    data.inventory.write(folder.index_file)
    folder.write("data.json", summary.record(data))
    log.info(f"Run folder {folder.path}, on {device}" + (f" with {ranks.size} ranks" if ranks.size > 1 else ""))
    summary.announce(config, data)
    _announce_stems(config)
    return config, data


def _announce_stems(config: Config) -> None:
    """Those that follow from a user's own images. A time limit tells its own choices."""
    space, chosen = space_of(config), config.open_keys if config.time_limit_minutes else ()
    if config.data.name in NAMED_SETS or "model.stem" in (*space.unread_keys(), *chosen):
        return
    searched = f"the {config.search.stem} stem to search and " if space.takes_genotypes else ""
    log.info(f"Using {searched}the {config.model.stem} stem to retrain")


def _takes_a_studys_data(folder: RunFolder) -> bool:
    """All of a study's trials must split the same images, or one would be tested on what another chose by."""
    if not ((study := folder.study) and folder.index_file.exists()):
        return False
    if not study.index_file.exists():  # each combination of `study.vary` has data of its own
        return "combinations" in study.read("study.json")
    folder.index_file.unlink()  # it may be from before the study began
    study.share_index_with(folder)
    return True
