"""What is settled, or refused, before a run begins."""

import logging
import os
from pathlib import Path

import numpy as np
import torch

from nas.common.plugins import load_plugins
from nas.config import Config, ConfigSource, Overrides, load_config
from nas.data.catalog import NAMED_SETS, with_facts
from nas.data.opening import open_data
from nas.data.readers.python import Datasets, given_splits
from nas.errors import InputError
from nas.genotype import Genotype, GenotypeSource, load_genotype
from nas.ops import check_ops
from nas.runtime.checkpoints import is_finished
from nas.searching.budget import Budget
from nas.searching.derivation import derive_genotype
from nas.searching.oneshot.searcher import candidate_ops
from nas.spaces.darts.supernet import cell_edges
from nas.store.run_folder import RunFolder
from nas.training.stored import trained_setup

log = logging.getLogger("nas")


def prepare_config(source: ConfigSource, overrides: Overrides) -> Config:
    config = load_config(source, overrides)
    load_plugins(config.plugins)
    if ignored := config.model.ignored_keys():
        keys = ", ".join(f"model.{key}" for key in ignored)
        log.warning(f"{keys}: ignored by model.family={config.model.family} with model.kernel={config.model.kernel}.")
    return config


def for_datasets(config: Config, datasets: Datasets) -> Config:
    given_splits(datasets)  # refuses what is none
    return config.updated({"data.name": "custom", "data.root": None})


def with_data_facts(config: Config) -> Config:
    """Fills in what is left to the data, which is opened only if nothing else tells."""
    data = config.data
    if data.name in NAMED_SETS or (data.image_size and data.channels and data.classes):
        return with_facts(config, NAMED_SETS.get(data.name, {}))
    return open_data(config, torch.device("cpu"))[0]


def recipe_name(source: ConfigSource) -> str:
    return Path(source).stem if isinstance(source, str | os.PathLike) else "run"


def check_searchable(config: Config) -> None:
    if config.model.family != "cells":
        raise InputError(f"model.family is {config.model.family}, which has no cells to search. Use `nas train`.")
    candidate_ops(config.search)


def check_limits(config: Config) -> None:
    """Refuses a cap or a budget that no cell can meet. `config` has nothing left to the data."""
    ops, nodes = candidate_ops(config.search), config.search.nodes
    scores = np.zeros((2, len(cell_edges(nodes)), len(ops)))
    derive_genotype(scores, ops, nodes, config.search.max_skips, Budget.of(config, ops))


def choose_genotype(config: Config, given: GenotypeSource | None, folder: RunFolder | None = None) -> Genotype | None:
    """The one given, or else the run's own, or else the config's."""
    if config.model.family != "cells":
        if given is not None:
            raise InputError(f"model.family is {config.model.family}, which takes no genotype. Remove --genotype.")
        return None
    own = folder.genotype_file if folder and folder.stages_begun() and folder.genotype_file.exists() else None
    source = given if given is not None else own or config.model.genotype
    if source is None:
        raise InputError(
            "There is no genotype to build. Pass --genotype with a file, a search's run folder or a name from "
            "`nas list`; or use `nas run`, which searches first."
        )
    genotype = load_genotype(source)
    check_ops(sorted(genotype.ops), "the genotype", config.model.channels)
    return genotype


def with_source_model(config: Config, folder: RunFolder | None, genotype_given: GenotypeSource | None) -> Config:
    """Fine-tuning takes the network, and by default its input, from the run that it starts from."""
    if not config.train.init_from:
        return config
    if folder and folder.checkpoint("train").exists():
        source = folder.config()  # the other run is no longer needed
    else:
        source, genotype = trained_setup(RunFolder.existing(config.train.init_from))
        if genotype_given is not None and load_genotype(genotype_given) != genotype:
            raise InputError(f"{config.train.init_from} was trained with another genotype. Remove --genotype.")
        log.info(f"The network's `model` settings are those of {config.train.init_from}.")
    current, stored = config.flat(), source.flat()
    # Other moments are on a scale that belongs to that run's own data.
    moments = ("data.mean", "data.std") if source.data.range == "bytes" else ()
    inputs = [key for key in ("data.image_size", "data.channels", *moments) if current[key] is None]
    return config.updated({key: value for key, value in stored.items() if key in inputs or key.startswith("model.")})


def check_folder(folder: RunFolder, searching: bool, genotype: Genotype | None) -> None:
    """Refuses a command that would overwrite or orphan what the folder holds."""
    begun = folder.stages_begun()
    elsewhere = "Choose another --out."
    if "study" in begun:
        raise InputError(f"{folder.path} holds a study. {elsewhere}")
    if searching and begun == ["train"]:
        raise InputError(f"{folder.path} holds a training whose genotype a search would replace. {elsewhere}")
    if searching or not begun:
        return
    if "search" in begun and not is_finished(folder.checkpoint("search")):
        raise InputError(
            f"The search in {folder.path} has not finished. Continue it, or retrain its latest cell with "
            f"--genotype {folder.path} and another --out."
        )
    if genotype != (load_genotype(folder.genotype_file) if folder.genotype_file.exists() else None):
        raise InputError(f"{folder.path} holds a run with another genotype or model.family. {elsewhere}")
