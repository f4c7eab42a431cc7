"""From a command's arguments to the experiment that it asks for. Whatever needs no data is settled or refused here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nas.config import Config, StageConfig
from nas.config.unused import refuse_unused, supernet_keys
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.experiment import settings
from nas.experiment.fine_tuning import with_fine_tuning
from nas.experiment.going_on import with_source_supernet
from nas.experiment.planning.reading import may_shrink_images
from nas.genotype import AnyGenotype
from nas.runtime.ranks import launched_ranks
from nas.searching.search_space import SearchSpace
from nas.searching.setup import SearchSetup
from nas.searching.strategies.base import strategy_named
from nas.spaces.base import Space
from nas.spaces.families import space_of
from nas.spaces.genotypes import GenotypeSource
from nas.store.checkpoints import is_finished
from nas.store.outputs import check_run_apart_from_data
from nas.store.run_folder import RunFolder
from nas.training.building import check_stage
from nas.training.losses import smooths_labels

log = logging.getLogger("nas")

Command = Literal["run", "search", "train", "study"]


@dataclass(frozen=True)
class Experiment:
    command: Command
    config: Config  # with only the data's facts left open
    folder: RunFolder
    datasets: Datasets | None
    genotypes: list[AnyGenotype | None]  # to train as they are
    searches: list[SearchSetup]  # a study may have several
    is_remote: bool = False  # its work is for a cluster's nodes, so this machine's device and memory say nothing

    @property
    def genotype(self) -> AnyGenotype | None:
        return self.genotypes[0] if self.genotypes else None

    @property
    def trains(self) -> bool:
        """In full. A study does not, if a table judges its searches."""
        return self.command != "search" and not (self.command == "study" and self.searches and self.config.search.table)

    @property
    def needs_images(self) -> bool:
        return self.trains or self.datasets is not None or any(setup.needs_images for setup in self.searches)

    @property
    def stages(self) -> list[StageConfig]:
        """The settings of those in which it takes steps."""
        has_supernet = any(setup.strategy.supernet_stage for setup in self.searches)
        has_training = self.trains or any(setup.trains_trials for setup in self.searches)
        return [*[self.config.search] * has_supernet, *[self.config.train] * has_training]

    @property
    def unportable(self) -> str | None:
        """What no other process can be given, if there is such a thing."""
        if self.datasets is not None:
            return "`datasets`"
        return None if space_of(self.config).is_portable else "a network that is in no plugin"

    @property
    def needs_teacher(self) -> bool:
        """One that has done its work may be gone."""
        is_done = is_finished(self.folder.checkpoint("train")) and not self.config.train.baseline
        return self.config.train in self.stages and not is_done

    def times_ops_later(self, config: Config) -> bool:
        """A latency budget's timings are of one network and image size, which the time limit may have yet to choose."""
        if not (config.search.max_latency_ms and self.command == "run") or self.folder.stages_begun():
            return False
        space = space_of(config)
        return may_shrink_images(config) or (bool(space.open_sizes(config.open_keys)) and space.costs_add_up)

    def searches_in(self, space: Space) -> list[SearchSetup]:
        """A user's network shows only on the data whether it has choices."""
        if not self.searches or (self.command == "study" and not space.has_decisions):
            return []
        return self.searches if space.wants_search(only_searching=self.command == "search") else []


def resolve(
    command: Command,
    config: Config,
    folder: RunFolder,
    datasets: Datasets | None = None,
    given: Sequence[GenotypeSource] = (),
) -> Experiment:
    folder.check_usable()
    searching, is_new = command != "train" and not given, not folder.stages_begun()
    config = asked = settings.with_datasets(settings.with_whole_paths(config), datasets)
    config = with_starting_point(command, config, folder, given, is_new)
    config = settings.checked(settings.continued(config, folder, command), searching, is_new)
    check_run_apart_from_data(folder, config.data)
    _check_command(command, config)

    space = space_of(config)
    genotypes = [settings.choose_genotype(space, source) for source in given]
    if command == "train" and not given:
        settings.check_same_genotype(asked, folder)
        genotypes = [settings.choose_genotype(space, None, folder)]
        if genotypes[0] and is_new:
            log.info(f"The genotype is that of {config.model.genotype}.")
    searched = strategy_configs(config).values() if command == "study" else [config]
    searches = [SearchSetup(each.search) for each in searched if searching]
    experiment = Experiment(command, config, folder, datasets, genotypes, searches)
    if command == "study":
        experiment = replace(experiment, is_remote=config.study.slurm is not None)
    if space.is_settled and experiment.searches_in(space):
        SearchSpace(space)  # refuses unknown ops and methods
    for stage in experiment.stages:
        check_stage(stage)
    if is_new:
        refuse_unused(config, _unused_keys(experiment))
    for warning in dict.fromkeys(warning for setup in searches for warning in setup.warnings()):
        log.warning(warning)
    return experiment


def with_starting_point(
    command: Command, config: Config, folder: RunFolder | None, given: Sequence[GenotypeSource], is_new: bool = True
) -> Config:
    """With the settings that come with its first weights, which are another run's or a pretrained model's."""
    if command == "train":
        config = settings.with_source_model(config, folder, *given)
    elif not given:
        config = with_source_supernet(config, folder)
    return with_fine_tuning(config, is_new)


def strategy_configs(config: Config) -> dict[str, Config]:
    """Those that a study searches with."""
    names = config.study.strategies or (config.search.strategy,)
    for name in config.study.strategies:
        strategy_named(name, "study.strategies")
    if config.search.table and config.study.random_search:  # a look-up takes no time, so it gets as many trials
        names = (*names, "random")
    return {name: config.updated({"search.strategy": name}) for name in names}


def _check_command(command: Command, config: Config) -> None:
    if command == "run" and config.train.init_from:
        raise InputError("train.init_from needs its own run's genotype, not a searched one. Use `nas train`.")
    if command != "study":
        return
    if config.train.init_from or config.train.from_trial or config.train.test_every is None:
        raise InputError(
            "A study trains from scratch and tests its winner. Remove train.init_from, train.from_trial and "
            "train.test_every."
        )
    if config.search.init_from:
        raise InputError("A study's searches are independent, so none can start from another. Remove search.init_from.")
    if config.time_limit_minutes:
        raise InputError(
            "time_limit_minutes sizes one run, and this study's must all be alike. Set its epochs instead, or compare "
            "whole runs with study.vary."
        )
    if config.study.table_column and not config.search.table:
        raise InputError("study.table_column needs a table. Set search.table to its CSV file.")


def _unused_keys(experiment: Experiment) -> dict[str, str]:
    """Those that this command leaves without a meaning, each with the reason."""
    config, searches, reasons = experiment.config, experiment.searches, {}
    if searches and not any(setup.proxies for setup in searches) and config.search.proxies:
        reasons["search.proxies"] = f"by the strategy '{searches[0].settings.strategy}'"
    if searches and config.search not in experiment.stages:
        for key in supernet_keys():
            reasons[key] = f"by the strategy '{searches[0].settings.strategy}', which has no supernet"
    if experiment.command == "run" and not space_of(config).takes_genotypes:
        for key in ("max_macs", "max_parameters"):
            reasons[f"search.{key}"] = f"by model.family={config.model.family}, which has nothing to search"
    for stage in (stage for stage in experiment.stages if not smooths_labels(stage)):
        reasons[f"{stage.stage}.label_smoothing"] = f"by {stage.stage}.loss, which has no parameter of that name"
    if searches and not any(setup.scores for setup in searches):
        reasons["search.table_better"] = "since no trial is looked up in a search.table"
    if not any(setup.trains_trials for setup in searches) and experiment.command != "train":
        reasons["train.from_trial"] = "since no trial is trained"
    if launched_ranks() > 1 and config.runtime.ranks not in ("all", launched_ranks()):
        reasons["runtime.ranks"] = f"since the launcher has started {launched_ranks()} ranks"
    return reasons
