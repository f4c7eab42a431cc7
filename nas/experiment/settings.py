"""Settling a config: against its plugins, its family, the run that it continues and the run that it starts from."""

import logging
import os
from dataclasses import replace
from typing import Any

import torch
from pydantic import ValidationError

from nas.common.plugins import load_plugins
from nas.config import Config, ConfigSource, Overrides, load_config
from nas.config.changes import STANDING_KEYS, changes, refused_changes
from nas.config.unused import refuse_unused, unused_keys
from nas.data.catalog import NAMED_SETS, with_facts, with_stored_choices
from nas.data.opening import open_data
from nas.data.readers.python import Datasets, given_splits
from nas.errors import InputError
from nas.experiment.fine_tuning import with_fine_tuning, with_pretrained_input
from nas.experiment.going_on import way_to_go_on
from nas.experiment.shared_weights import heir_settings, supernet_source
from nas.genotype import AnyGenotype
from nas.searching.search_space import SearchSpace
from nas.spaces.base import Space
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.run_folder import RunFolder
from nas.training.stored import trained_setup

log = logging.getLogger("nas")

_OF_THE_LIMIT = ("time_limit_chooses", "train.step_plan")


def prepare_config(source: ConfigSource, overrides: Overrides, searching: bool = False) -> Config:
    """For a command that has no run folder."""
    return checked(with_fine_tuning(with_whole_paths(load_config(source, overrides))), searching)


def with_whole_paths(config: Config) -> Config:
    paths = {"search.table": config.search.table, "search.latency_table": config.search.latency_table}
    paths["train.teacher"] = config.train.teacher
    return config.updated({key: os.path.abspath(os.path.expanduser(path)) for key, path in paths.items() if path})


def checked(config: Config, searching: bool, is_new: bool = True) -> Config:
    """A run that has begun goes on even with keys that have no effect."""
    load_plugins(config.plugins)
    (space := space_of(config)).check()
    if is_new:
        _refuse_ignored(config, space, searching)
    return config


def _refuse_ignored(config: Config, space: Space, searching: bool) -> None:
    if config.data.name == "fashion_mnist" and config.data.root and "data.root" in config.written:
        raise InputError(
            f"data.root is {config.data.root}, but data.name is fashion_mnist, which lies in the package. To read "
            "those images, add data.name=folder or take the `folder` recipe. Or remove data.root."
        )
    kernel = "" if space.takes_genotypes else f" with model.kernel={config.model.kernel}"
    searches = searching and space.takes_genotypes  # one file may serve a search and a training of another family
    unread = [key for key in space.unread_keys() if searches or not key.startswith("search.")]
    reasons = dict.fromkeys(unread, f"by model.family={space.family}{kernel}")
    is_named = "model.genotype" in config.written and config.model.genotype and not config.train.init_from
    if is_named and not configured_genotype(space):
        reasons["model.genotype"] = f"by model.family={space.family}, as it is of another family"
    refuse_unused(config, reasons | unused_keys(config))


def continued(config: Config, folder: RunFolder, command: str = "") -> Config:
    """What a recipe or a default gives yields to the run's stored settings. What the user wrote must match them."""
    if not (begun := folder.stages_begun()):
        return config
    stored, origin = folder.config(), config.origin
    config = folder.with_own_timings(folder.with_planned_sizes(with_stored_choices(config, stored)))
    for key, given, kept in changes(config, stored):
        if key in ("data.mean", "data.std") and len(given) == 1 and {*given} == {*kept}:  # stored for each channel
            config = config.updated({key: kept})
    unsaid = [
        change for change in changes(stored, config) if not origin.is_listing and change.key not in origin.written
    ]
    if unsaid and (recipe := folder.read("environment.json").get("recipe")) not in (None, origin.recipe):
        raise InputError(f"{folder.path} holds a run of the recipe {recipe}. Give that, or choose another --out.")
    kept = {key: before for key, before, _ in unsaid} | _standing(stored, config)
    if refused := [change for change in refused_changes(stored, config, begun) if change.key not in kept]:
        raise InputError(
            f"{folder.path} holds a run with other settings: {'; '.join(map(str, refused))}. "
            f"Restore them to continue it, or choose another --out.{way_to_go_on(folder, refused, command)}"
        )
    if listed := [f"{key}={value}" for key, value in kept.items() if key not in (*stored.open_keys, *_OF_THE_LIMIT)]:
        log.warning(f"The run's stored settings stand where this command says nothing: {', '.join(listed)}.")
    try:
        return config.updated(kept)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"With the settings that {folder.path} has stored, {reason}.") from None


def _standing(stored: Config, config: Config) -> dict[str, Any]:
    """The stored values of the keys that the user could have changed, and did not."""
    if config.origin.is_listing:
        return {}
    before, now = stored.flat(), config.flat()
    still_open = tuple(key for key in stored.open_keys if key not in config.written)
    before["time_limit_chooses"] = still_open if stored.time_limit_minutes else config.time_limit_chooses
    return {key: before[key] for key in STANDING_KEYS if key not in config.written and before[key] != now[key]}


def check_same_genotype(asked: Config, folder: RunFolder) -> None:
    """A search's own choice comes before `model.genotype`. A training that began without one must match it."""
    named, is_users = asked.model.genotype, "model.genotype" in asked.written or asked.origin.is_listing
    if not (named and is_users and folder.stages_begun() == ["train"]) or named == folder.config().model.genotype:
        return
    if (stored := folder.genotype()) and load_genotype(named) != stored:
        raise InputError(
            f"{folder.path} holds a run with another genotype than model.genotype={named}. "
            "Remove that key to continue it, or choose another --out."
        )


def with_datasets(config: Config, datasets: Datasets | None) -> Config:
    if datasets is None:
        return config
    given_splits(datasets)  # refuses what is none
    refuse_unused(config, {"data.root": "beside `datasets`"})
    origin = replace(config.origin, written=config.written | {"data.name"})
    return config.updated({"data.name": "custom", "data.root": None}).with_origin(origin)


def with_data_facts(config: Config) -> Config:
    """Fills in what is left to the data, which is opened only if nothing else tells."""
    data = config.data
    if data.name in NAMED_SETS or (data.image_size and data.channels and data.classes):
        return with_pretrained_input(with_facts(config, NAMED_SETS.get(data.name, {})), config)
    return with_pretrained_input(open_data(config, torch.device("cpu"))[0], config)


def searchable(space: Space) -> SearchSpace:
    """Refuses a space with nothing to search, and unknown ops and methods."""
    space.wants_search(only_searching=True)
    return SearchSpace(space)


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


def with_source_model(config: Config, folder: RunFolder | None, genotype_given: GenotypeSource | None = None) -> Config:
    """Fine-tuning takes the network, and by default its input, from the run that it starts from."""
    if not config.train.init_from:
        return config
    sizes: dict[str, Any] = {}
    if folder and folder.checkpoint("train").exists():
        source = folder.config()  # the other run is no longer needed
    elif searched := supernet_source(config.train.init_from):
        source, sizes = heir_settings(config, searched, genotype_given)
    else:
        source, genotype = trained_setup(RunFolder.existing(config.train.init_from))
        named = config.model.genotype if "model.genotype" in config.written else None
        for key, given in (("--genotype", genotype_given), ("model.genotype", named)):
            if given is not None and load_genotype(given) != genotype:
                raise InputError(f"{config.train.init_from} was trained with another genotype. Remove {key}.")
        log.info(f"The network's `model` settings are those of {config.train.init_from}.")
    current, stored = config.flat(), source.flat()
    written = [key for key in sorted(config.written) if key.startswith("model.") and key != "model.genotype"]
    if others := [f"{key}={stored[key]}" for key in written if current[key] not in (stored[key], "auto")]:
        raise InputError(
            f"train.init_from takes the network of {config.train.init_from}, which has {', '.join(others)}. "
            "Remove your own value, or train.init_from."
        )
    # Other moments are on a scale that belongs to that run's own data.
    moments = ("data.mean", "data.std") if source.data.range == "bytes" else ()
    inputs = [key for key in ("data.image_size", "data.channels", *moments) if current[key] is None]
    config = config.updated({key: value for key, value in stored.items() if key in inputs or key.startswith("model.")})
    return config.with_origin(replace(config.origin, written=config.written | sizes.keys()))  # they yield to no run's
