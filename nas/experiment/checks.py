"""What is refused once the data is known, and before anything in the folder changes."""

import torch

from nas.config import Config
from nas.errors import InputError
from nas.experiment.going_on import check_source_supernet
from nas.experiment.memory import check_supernet_fits, check_training_fits
from nas.experiment.redrawing import check_nothing_is_redrawn
from nas.experiment.resolving import Experiment
from nas.spaces.families import check_genotype, space_of
from nas.store.checkpoints import stage_is_finished
from nas.training.first_weights import repeated_trial
from nas.trials.ledger import Ledger


def check_experiment(experiment: Experiment, config: Config, device: torch.device) -> None:
    if experiment.times_ops_later(config):
        config = config.updated({"search.max_latency_ms": None})
    folder, space = experiment.folder, space_of(config)
    searches, begun = experiment.searches_in(space), folder.stages_begun()
    if conflict := _conflict(experiment, begun, is_searching=bool(searches)):
        raise InputError(conflict)
    for setup in searches:
        setup.pool(space)
    genotypes = experiment.genotypes or [folder.genotype() if stage_is_finished(folder, "search") else None]
    for genotype in () if searches else genotypes:
        check_genotype(space, genotype)
        space.cost(genotype)  # building it refuses an impossible depth or width
    if {"train", "study"} & {*begun}:
        _check_tested(experiment)
        return
    needs_trial = config.train.from_trial and experiment.trains and not searches
    if needs_trial and not (Ledger.read(folder).candidates or repeated_trial(config, experiment.genotype)):
        raise InputError(f"{folder.path} holds no trial of this network to start from. Set train.from_trial=false.")
    if config.train.init_from and experiment.trains:
        check_nothing_is_redrawn(config, genotypes[0])
    if "search" not in begun and any(setup.strategy.supernet_stage for setup in searches):
        if not experiment.is_remote:
            check_supernet_fits(config, device)
        if config.search.init_from:
            check_source_supernet(config)
    if not experiment.is_remote and (experiment.trains or any(setup.trains_trials for setup in searches)):
        for genotype in genotypes:
            check_training_fits(config, genotype, device)
    if experiment.trains and not config.train.init_from:
        space.pretrained_weights()  # any download fails here, and comes before a time limit is shared out


def _conflict(experiment: Experiment, begun: list[str], is_searching: bool) -> str | None:
    """Why the command would overwrite or orphan what the folder holds, if it would."""
    folder, elsewhere = experiment.folder, "Choose another --out."
    if experiment.command == "study":
        return f"{folder.path} holds a run, not a study. {elsewhere}" if {*begun} - {"study"} else None
    if "study" in begun:
        return f"{folder.path} holds a study. {elsewhere}"
    if is_searching and begun == ["train"]:
        return f"{folder.path} holds a training whose genotype a search would replace. {elsewhere}"
    if is_searching or not begun:
        return None
    if "search" in begun and not stage_is_finished(folder, "search"):
        return (
            f"The search in {folder.path} has not finished. Continue it, or retrain its latest cell with "
            f"--genotype {folder.path} and another --out."
        )
    is_same = experiment.genotype == folder.genotype()
    return None if is_same else f"{folder.path} holds a run with another genotype or model.family. {elsewhere}"


def _check_tested(experiment: Experiment) -> None:
    settings, last = experiment.config.train, (experiment.folder.metrics("train") or [{}])[-1]
    is_untested = last.get("epoch") == settings.length - 1 and "test_top1" not in last
    if is_untested and experiment.trains and settings.test_every is not None:
        raise InputError(
            f"The training in {experiment.folder.path} has ended with train.test_every=null, so it is too late to "
            "change that. Score it with `nas evaluate`."
        )
