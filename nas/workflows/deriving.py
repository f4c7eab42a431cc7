"""`nas derive`."""

import logging

import numpy as np
import torch

from nas.choosing import Chooser
from nas.common.files import PathLike, writing_output
from nas.common.tensor_files import read_tensors
from nas.config import Config, Key, Overrides
from nas.data.batches import Sharing
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.experiment.reopening import stored_config, stored_data
from nas.genotype import AnyGenotype
from nas.jobs import Job
from nas.runtime.hardware import tuned_for
from nas.searching.oneshot.perturbation import PerturbedSearcher, perturbation_scores
from nas.searching.oneshot.perturbation_checkpoint import PerturbationCheckpoint
from nas.searching.oneshot.phases import stored_progression
from nas.searching.oneshot.stage import search_streams
from nas.searching.oneshot.stored_scores import stored_scores
from nas.searching.pool import Pool
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.store.checkpoints import is_finished, restore
from nas.store.outputs import output_file
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")


def derive(
    run: PathLike,
    overrides: Overrides = (),
    *,
    alpha: bool = False,
    epoch: int | None = None,
    perturb: bool = False,
    tuning_epochs: int = 5,
    max_skips: int | None = None,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> AnyGenotype:
    """A gradient search's genotype; or that of its `alpha`, of its α after `epoch`, or by perturbation.

    Overrides may set a budget, and the size of the network that it is for. The best trial that meets it is then
    taken, and without one, α decides. The run is left as it is.
    A search on data from Python needs the same `datasets` to `perturb`. An interrupted perturbation continues.
    """
    folder = RunFolder.existing(run)
    config, device = stored_config(folder, overrides, free=Key.LIMIT | Key.COST)
    if config.search.strategy != "gradient":
        raise InputError(
            f"{folder.path} has search.strategy={config.search.strategy}, which leaves no α to derive from. "
            f"What it found is in {folder.genotype_file}."
        )
    epochs = len(folder.metrics("search"))
    if not epochs:
        raise InputError(f"{folder.path} holds no epoch of a search. Give the --out of `nas search` or `nas run`.")
    if epoch is not None and (perturb or not 0 <= epoch < epochs):
        raise InputError(f"--epoch must be from 0 to {epochs - 1}, and cannot go with --perturb, which uses the last.")
    if alpha and perturb:
        raise InputError("--alpha and --perturb are two ways to derive. Give one.")
    if tuning_epochs < 0 or (max_skips or 0) < 0:
        raise InputError("--tuning-epochs and --max-skips cannot be negative.")
    path = None if out is None else output_file(out, "genotype.json")
    config = config if max_skips is None else config.updated({"search.max_skips": max_skips})
    search_space = SearchSpace(space_of(config))
    search_space.check_limits()

    if perturb:
        genotype = search_space.derive(_perturb(folder, config, search_space, device, tuning_epochs, datasets))
        rule = "perturbation"
    elif not alpha and epoch is None and (chosen := _chosen(folder, search_space)):
        genotype, rule = chosen, "trials" if Ledger.read(folder).finished else "magnitude"
    else:
        genotype, rule = search_space.derive(stored_scores(folder, search_space, epoch)), "magnitude"
    log.info(f"Retrained, this {search_space.space.noun} has {search_space.space.cost(genotype)}.")
    if Ledger.read(folder).finished and genotype != folder.genotype():
        log.info(f"The run's trials chose another, which is in {folder.genotype_file}.")
    if path:
        with writing_output():
            genotype.save(path, rule=rule)
    return genotype


def _chosen(folder: RunFolder, search_space: SearchSpace) -> AnyGenotype | None:
    """The run's own genotype. Under other limits, the best of its trials that meets them."""
    stored = folder.config()
    if (search_space.settings, search_space.space.model) == (stored.search, stored.model):
        return folder.genotype()
    best_first = (candidate.genotype for candidate in Ledger.read(folder).best_first())
    return next(filter(Pool(search_space).__contains__, best_first), None)


def _perturb(
    folder: RunFolder,
    config: Config,
    search_space: SearchSpace,
    device: torch.device,
    tuning_epochs: int,
    datasets: Datasets | None,
) -> np.ndarray:
    checkpoint = folder.checkpoint("search")
    if not is_finished(checkpoint):
        raise InputError(f"--perturb needs the supernet of a finished search, which {folder.path} lacks.")
    with tuned_for(config.runtime, device):
        data = stored_data(folder, config, device, datasets)
        data.hold_in_memory(["train"])
        config = config.updated({"search.optimizer": "sgd"})  # for which the tuning's rate is meant
        search_space = SearchSpace(space_of(config))
        compute = Chooser(device).compute(Job("search", config))
        searcher = PerturbedSearcher(search_space, config.seed, compute, stored_progression(search_space, checkpoint))
        restore(searcher.state(), read_tensors(checkpoint)[0], checkpoint)
        searcher.enter_epoch(folder.metrics("search")[-1]["epoch"])
        streams = search_streams(config.search, config.seed, data, Sharing(accumulation=config.search.accumulation))
        progress = PerturbationCheckpoint(checkpoint, config, streams, tuning_epochs)
        return perturbation_scores(searcher, *streams, tuning_epochs, progress)
