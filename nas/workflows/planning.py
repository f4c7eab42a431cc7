"""`nas plan`."""

import tempfile
import time
from pathlib import Path
from typing import Any

from nas.choosing import Chooser
from nas.config import STAGES, ConfigSource, Overrides, RuntimeConfig
from nas.data import summary
from nas.data.opening import open_data
from nas.data.readers.python import Datasets
from nas.experiment.memory import check_supernet_fits, check_training_fits
from nas.experiment.planning.deadline import AROUND_SECONDS, Deadline, split_sizes
from nas.experiment.planning.fitting import fit_search, fit_training, rounded_up
from nas.experiment.planning.rehearsing import Rehearsal
from nas.experiment.settings import choose_genotype, prepare_config, with_datasets, with_source_model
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
    started, is_training_only = time.monotonic(), genotype is not None
    settings = prepare_config(config, overrides, searching=not is_training_only)
    settings = with_datasets(settings, datasets)
    settings = with_source_model(settings, None, genotype)
    is_training_only |= bool(settings.train.init_from)
    given = choose_genotype(space_of(settings), genotype) if is_training_only else None
    device = choose_device(settings.device)
    # One card stands for all: it takes its share of each batch, and so as many times the steps.
    cards = local_ranks(settings.runtime, settings.device) if device.type == "cuda" else 1
    shares = {f"{stage}.batch_size": max(settings.settings_of(stage).batch_size // cards, 2) for stage in STAGES}
    with tuned_for(settings.runtime, device), memory_advice(), tempfile.TemporaryDirectory() as scratch:
        workers = workers_for(settings)
        settings, data = open_data(settings.updated(shares), device, workers, None, False, datasets)
        summary.announce(settings, data)
        data.hold_in_memory(list(data.splits))
        stopper = Stopper(RuntimeConfig(), Ranks())
        session = Session(settings, space_of(settings), RunFolder(Path(scratch)), data, device, Ranks(), stopper)
        searches = not is_training_only and session.space.has_decisions
        found = _estimates(session, given, searches, cards, started)
    return found | {"peak_mb": round(peak_bytes(device) / 2**20), "device": describe_device(device)}


def _estimates(
    session: Session, genotype: AnyGenotype | None, searches: bool, cards: int, started: float
) -> dict[str, Any]:
    config, loading = session.config, time.monotonic() - started
    sizes = {name: -(-size // cards) for name, size in split_sizes(session).items()}
    rehearsal = Rehearsal(session, Chooser(session.device), _TIMED_SECONDS)
    genotype = rehearsal.typical_genotype() if searches else genotype
    check_genotype(session.space, genotype)
    if searches and SearchSetup(config.search).strategy.supernet_stage:
        check_supernet_fits(config, session.device)
    check_training_fits(config, genotype, session.device)
    training = rehearsal.training(genotype)
    search = rehearsal.search(genotype, training[0]) if searches and genotype else None

    chosen: dict[str, Any] = {}
    if config.time_limit_minutes:
        deadline = Deadline(config.time_limit_minutes, started)
        offered = deadline.offered
        if search:
            fit = fit_search(config, sizes, search, training, offered)
            deadline.check(fit, offered, config, ("search", "train"))
            chosen, offered = fit.chosen, offered - search.whole(config.updated(fit.chosen), sizes["train"])
        fit = fit_training(config, sizes, training, offered)
        if not search:
            deadline.check(fit, offered, config, ("train",))
        fit = rounded_up(fit, config, sizes, training, offered)
        config, loading = config.updated(chosen := chosen | fit.chosen), time.monotonic() - started

    epochs, images = config.train.epochs, sizes["train"]
    stages = sum(pace.whole(config.train, sizes, epochs) for pace in training)
    seconds = {
        "search_seconds": search.counted(config, images) if search else 0,
        "train_seconds": training[0].stepping(config.train, images, epochs),
        "total_seconds": AROUND_SECONDS + loading + stages + (search.whole(config, images) if search else 0),
    }
    return {key: round(value, 1) for key, value in seconds.items()} | {"chosen": chosen}
