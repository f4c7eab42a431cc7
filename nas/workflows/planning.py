"""`nas plan`."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from nas.choosing import Chooser
from nas.common.progress import command_started
from nas.config import STAGES, ConfigSource, Overrides, RuntimeConfig, load_config
from nas.data import summary
from nas.data.opening import open_data
from nas.data.readers.python import Datasets
from nas.experiment.fine_tuning import with_pretrained_input
from nas.experiment.memory import check_supernet_fits, check_training_fits
from nas.experiment.planning.choices import without_stale_plan
from nas.experiment.planning.deadline import CLOSING_SECONDS, Deadline
from nas.experiment.planning.fitting import fit_training
from nas.experiment.planning.reading import reading_as
from nas.experiment.planning.rehearsing import Rehearsal, typical_genotype
from nas.experiment.resolving import with_starting_point
from nas.experiment.settings import checked, choose_genotype, with_datasets, with_whole_paths
from nas.genotype import AnyGenotype
from nas.runtime.children import local_ranks
from nas.runtime.hardware import choose_device, describe_device, memory_advice, peak_bytes, tuned_for, workers_for
from nas.runtime.ranks import Ranks
from nas.runtime.session import Session
from nas.runtime.stopping import Stopper
from nas.searching.setup import SearchSetup
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource
from nas.store.run_folder import RunFolder

_TIMED_SECONDS = 10.0


def plan(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    genotype: GenotypeSource | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """What `run` would take, from a few real steps. With `genotype`, what `train` would.

    `search_seconds` and `train_seconds` are as in a run's result, `total_seconds` is the whole command, and `peak_mb`
    the most memory of a card, or else of this process. `chosen` has the settings that a time limit would choose.
    """
    started = command_started()
    settings = with_datasets(with_whole_paths(load_config(config, overrides)), datasets)
    is_training_only = genotype is not None or bool(settings.train.init_from)
    settings = with_starting_point(
        "train" if is_training_only else "run", settings, None, [genotype] if genotype else []
    )
    settings = checked(settings, searching=not is_training_only)
    given = choose_genotype(space_of(settings), genotype) if is_training_only else None
    device = choose_device(settings.device)
    # One card stands for all: it takes its share of each batch, and so as many times the steps.
    cards = local_ranks(settings.runtime, settings.device) if device.type == "cuda" else 1
    shares = {f"{stage}.batch_size": max(settings.settings_of(stage).batch_size // cards, 2) for stage in STAGES}
    with tuned_for(settings.runtime, device), memory_advice(), tempfile.TemporaryDirectory() as scratch:
        workers = workers_for(settings)
        opened, data = open_data(settings.updated(shares), device, workers, None, False, datasets)
        settings = with_pretrained_input(opened, settings)
        summary.announce(settings, data)
        stopper = Stopper(RuntimeConfig(), Ranks())
        session = Session(settings, space_of(settings), RunFolder(Path(scratch)), data, device, Ranks(), stopper)
        searches = not is_training_only and session.space.has_decisions
        found = _estimates(session, given, searches, cards, started)
    return found | {"peak_mb": round(peak_bytes(device) / 2**20), "device": describe_device(device)}


def _estimates(
    session: Session, genotype: AnyGenotype | None, searches: bool, cards: int, started: float
) -> dict[str, Any]:
    deadline, chooser = Deadline(session.config.time_limit_minutes or 0, started), Chooser(session.device)
    chosen = deadline.plan_images(session, chooser) if deadline.minutes and searches else {}
    session = reading_as(session, session.config.updated(chosen))
    session.data.hold_in_memory(list(session.data.splits))
    loading, rehearsal = time.monotonic() - started, Rehearsal(session, chooser, _TIMED_SECONDS)
    if searches and SearchSetup(session.config.search).strategy.supernet_stage:
        check_supernet_fits(session.config, session.device)
    if not searches:
        check_genotype(session.space, genotype)
    check_training_fits(session.config, genotype, session.device)
    images = -(-len(session.data.splits["train"]) // cards)
    chosen |= deadline.plan_network(replace(rehearsal, seconds=0), images) if deadline.minutes and not genotype else {}
    rehearsal = rehearsal.with_config(config := session.config.updated(chosen))
    genotype = typical_genotype(config) if searches else genotype
    training = rehearsal.training(genotype)
    training = replace(training, sizes={name: -(-size // cards) for name, size in training.sizes.items()})
    search = rehearsal.search(genotype, training.paces[0]) if searches and genotype else None

    config = without_stale_plan(config, images)
    if deadline.minutes:
        deadline = replace(deadline, started=time.monotonic() - loading)  # a run times its steps far more briefly
        offered = deadline.offered("train.epochs" in config.open_keys)
        if search:
            chosen |= deadline.plan_search(config, search, training, then_training=True).chosen
            offered -= search.whole(config.updated(chosen), images)
        fit = fit_training(config, training, offered)
        if not search:
            deadline.check(fit, offered, config, ("train",))
        config = config.updated(chosen := chosen | fit.chosen)

    steps = config.train.steps(training.steps_per_epoch)
    seconds = {
        "search_seconds": search.counted(config, images) if search else 0,
        "train_seconds": steps * training.paces[0].step,
        "total_seconds": CLOSING_SECONDS
        + loading
        + training.whole(steps)
        + (search.whole(config, images) if search else 0),
    }
    return {key: round(value, 1) for key, value in seconds.items()} | {"chosen": chosen}
