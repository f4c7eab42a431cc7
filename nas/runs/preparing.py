"""What is settled, or refused, before a run begins."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from nas.common.plugins import load_plugins
from nas.config import Config, ConfigSource, Overrides, load_config
from nas.config.editions import EDITION, with_earlier_defaults
from nas.config.loading import load_in_edition, without_recipe_changes
from nas.config.unused import refuse_unused, unused_keys
from nas.data.catalog import NAMED_SETS, with_facts
from nas.data.opening import open_data
from nas.data.readers.python import Datasets, given_splits
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.runtime.ranks import Ranks
from nas.runtime.session import continued, record_settings
from nas.searching.problem import Problem
from nas.spaces.base import Space
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.checkpoints import stage_is_finished
from nas.store.run_folder import RunFolder
from nas.training.stored import trained_setup

log = logging.getLogger("nas")


def prepare_config(
    source: ConfigSource, overrides: Overrides, searching: bool = False, folder: RunFolder | None = None
) -> Config:
    config = load_config(source, overrides) if folder is None else _as_begun(source, overrides, folder)
    for key in ("table", "latency_table"):
        if path := getattr(config.search, key):
            config = config.updated({f"search.{key}": os.path.abspath(os.path.expanduser(path))})
    load_plugins(config.plugins)
    space = space_of(config)
    space.check()
    if folder is None or folder.recipe_edition() == EDITION:  # earlier releases began runs with such keys
        _refuse_ignored(config, space, searching)
    else:
        config = config.with_written(())
    return config


def _refuse_ignored(config: Config, space: Space, searching: bool) -> None:
    if config.data.name == "fashion_mnist" and config.data.root and "data.root" in config.written:
        raise InputError(
            f"data.root is {config.data.root}, but data.name is fashion_mnist, which lies in the package. To read "
            "those images, add data.name=folder or take the `folder` recipe. Or remove data.root."
        )
    kernel = "" if space.takes_genotypes else f" with model.kernel={config.model.kernel}"
    if ignored := space.ignored_keys(searching):
        log.warning(f"{', '.join(ignored)}: ignored by model.family={space.family}{kernel}.")
    reasons = {}
    if "model.genotype" in config.written and config.model.genotype and not configured_genotype(space):
        reasons["model.genotype"] = f"by model.family={space.family}, as it is of another family"
    refuse_unused(config, ({} if config.train.init_from else reasons) | unused_keys(config))


def _as_begun(source: ConfigSource, overrides: Overrides, folder: RunFolder) -> Config:
    """With the recipes that the run began with, so that only the user's own changes count as changes."""
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    edition, begun = folder.recipe_edition(), source
    if isinstance(source, Config) and edition < EDITION:
        begun = without_recipe_changes(source, folder.config(), edition)
    config = load_in_edition(begun, overrides, edition)
    if edition < EDITION:
        config = with_earlier_defaults(config, folder.config(), edition)
    with suppress(InputError):  # today's recipe need not suit these overrides
        latest = load_config(source, overrides).flat() if edition < EDITION else {}
        if changed := [key for key, value in config.flat().items() if latest.get(key, value) != value]:
            log.warning(
                f"The recipe or its defaults have changed since {folder.path} began. The run's stored settings stand: "
                f"{', '.join(changed)}."
            )
    return config


def for_datasets(config: Config, datasets: Datasets) -> Config:
    given_splits(datasets)  # refuses what is none
    refuse_unused(config, {"data.root": "beside `datasets`"})
    return config.updated({"data.name": "custom", "data.root": None})


def with_data_facts(config: Config) -> Config:
    """Fills in what is left to the data, which is opened only if nothing else tells."""
    data = config.data
    if data.name in NAMED_SETS or (data.image_size and data.channels and data.classes):
        return with_facts(config, NAMED_SETS.get(data.name, {}))
    return open_data(config, torch.device("cpu"))[0]


@contextmanager
def without_images(config: Config, folder: RunFolder, check: Callable[[Config, RunFolder], None]) -> Iterator[Config]:
    """As `open_session`, for work that only looks scores up."""
    with folder.claimed():
        config = with_data_facts(continued(config, folder))
        check(config, folder)
        record_settings(folder, config, torch.device("cpu"), Ranks())
        yield config


def recipe_name(source: ConfigSource) -> str:
    return Path(source).stem if isinstance(source, str | os.PathLike) else "run"


def search_problem(space: Space) -> Problem:
    """Refuses a space with nothing to search, and unknown ops and methods."""
    space.wants_search(only_searching=True)
    return Problem(space)


def choose_genotype(space: Space, given: GenotypeSource | None, folder: RunFolder | None = None) -> AnyGenotype | None:
    """The one given, or else the run's own, or else the config's. It is checked if the space can tell already."""
    genotype = None
    if given is not None:
        genotype = load_genotype(given)
    elif space.takes_genotypes and folder and folder.stages_begun():
        genotype = folder.genotype() or configured_genotype(space)
    elif space.takes_genotypes:
        genotype = configured_genotype(space)
    if space.is_settled:
        check_genotype(space, genotype)
    return genotype


def configured_genotype(space: Space) -> AnyGenotype | None:
    """A borrowed recipe may name a genotype of its own family."""
    genotype = load_genotype(space.model.genotype) if space.model.genotype else None
    if genotype and genotype.family != space.family:
        return None
    return genotype


def with_source_model(config: Config, folder: RunFolder | None, genotype_given: GenotypeSource | None) -> Config:
    """Fine-tuning takes the network, and by default its input, from the run that it starts from."""
    if not config.train.init_from:
        return config
    if folder and folder.checkpoint("train").exists():
        source = folder.config()  # the other run is no longer needed
    else:
        source, genotype = trained_setup(RunFolder.existing(config.train.init_from))
        named = config.model.genotype if "model.genotype" in config.written else None
        for key, given in (("--genotype", genotype_given), ("model.genotype", named)):
            if given is not None and load_genotype(given) != genotype:
                raise InputError(f"{config.train.init_from} was trained with another genotype. Remove {key}.")
        log.info(f"The network's `model` settings are those of {config.train.init_from}.")
    current, stored = config.flat(), source.flat()
    own = [key for key in sorted(config.written) if key.startswith("model.") and key != "model.genotype"]
    if others := [f"{key}={stored[key]}" for key in own if current[key] not in (stored[key], "auto")]:
        raise InputError(
            f"train.init_from takes the network of {config.train.init_from}, which has {', '.join(others)}. "
            "Remove your own value, or train.init_from."
        )
    # Other moments are on a scale that belongs to that run's own data.
    moments = ("data.mean", "data.std") if source.data.range == "bytes" else ()
    inputs = [key for key in ("data.image_size", "data.channels", *moments) if current[key] is None]
    return config.updated({key: value for key, value in stored.items() if key in inputs or key.startswith("model.")})


def check_folder(folder: RunFolder, searching: bool, genotype: AnyGenotype | None) -> None:
    """Refuses a command that would overwrite or orphan what the folder holds."""
    begun = folder.stages_begun()
    elsewhere = "Choose another --out."
    if "study" in begun:
        raise InputError(f"{folder.path} holds a study. {elsewhere}")
    if searching and begun == ["train"]:
        raise InputError(f"{folder.path} holds a training whose genotype a search would replace. {elsewhere}")
    if searching or not begun:
        return
    if "search" in begun and not stage_is_finished(folder, "search"):
        raise InputError(
            f"The search in {folder.path} has not finished. Continue it, or retrain its latest cell with "
            f"--genotype {folder.path} and another --out."
        )
    if genotype != folder.genotype():
        raise InputError(f"{folder.path} holds a run with another genotype or model.family. {elsewhere}")
