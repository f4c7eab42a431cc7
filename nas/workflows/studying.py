"""`nas study`."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from nas.common.files import PathLike
from nas.config import Config, ConfigSource, Overrides
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.runs import preparing
from nas.runs.latency import keeping_timings
from nas.runs.memory import check_supernet_fits, check_training_fits
from nas.runs.searching import checked_pool
from nas.runs.stopping import continuable
from nas.runs.study import Study, strategy_configs
from nas.runs.table_study import TableJudge
from nas.runs.unused_keys import refuse_unused_keys
from nas.runtime.hardware import choose_device
from nas.runtime.ranks import launched_ranks
from nas.runtime.session import open_session
from nas.searching.problem import Problem
from nas.searching.trials.lookups import Lookups
from nas.searching.trials.strategy import strategy_named
from nas.spaces.base import Space
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.outputs import check_run_apart_from_data
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")


def study(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    genotypes: Sequence[GenotypeSource] = (),
    names: Sequence[str] = (),
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Search with several seeds, compare the cells with random ones on held-out images, and retrain the best.

    With `study.strategies` or `search.table`, compare strategies by all that they find instead.
    With `genotypes`, train each of those with several seeds instead; likewise a hand-designed network.
    `names` picks from the first of them, when that has several. `datasets` is as in `run`. Returns `study.json`.
    """
    folder = RunFolder.named(out, f"{preparing.recipe_name(config)}-study")
    with continuable(folder):
        return _study(config, overrides, _labelled(genotypes, names), folder, datasets)


def _study(
    config: ConfigSource,
    overrides: Overrides,
    genotypes: list[tuple[str, GenotypeSource]],
    folder: RunFolder,
    datasets: Datasets | None,
) -> dict[str, Any]:
    settings = preparing.prepare_config(config, overrides, not genotypes, folder)
    settings = settings if datasets is None else preparing.for_datasets(settings, datasets)
    check_run_apart_from_data(folder, settings.data)
    if launched_ranks() > 1:
        raise InputError("A study spreads its trials over the local GPUs itself. Start it without torchrun.")
    if settings.train.init_from or settings.train.test_every is None:
        raise InputError(
            "A study trains from scratch and tests its winner. Remove train.init_from and train.test_every."
        )
    if settings.time_limit_minutes:
        raise InputError("time_limit_minutes sizes one run, and a study's must all be alike. Set its epochs instead.")
    space = space_of(settings)
    given = [(label, preparing.choose_genotype(space, source)) for label, source in genotypes]
    if not given and space.is_settled and space.has_decisions:
        Problem(space)  # refuses unknown ops and methods before the data is opened
    strategies = {} if given else strategy_configs(settings)
    for name in settings.study.strategies:
        strategy_named(name, "study.strategies")
    lookups = [Lookups(own.search) for own in strategies.values() or [settings] if not given]
    if settings.study.table_column and not settings.search.table:
        raise InputError("study.table_column needs a table. Set search.table to its CSV file.")
    judge = TableJudge(settings) if settings.search.table and not given else None
    refuse_unused_keys(settings, folder, lookups, is_study=True)
    if judge and not settings.study.table_column and not folder.stages_begun():
        raise InputError(
            f"'{judge.name}' would both steer the searches and judge them, which flatters them. Set "
            "study.table_column to another column, or to this one if that is what you want."
        )
    for warning in dict.fromkeys(warning for own in lookups for warning in own.warnings()):
        log.warning(warning)
    if judge and judge.name == settings.search.table_column:
        log.warning(f"'{judge.name}' both steers the searches and judges them. Set study.table_column to another.")

    def compared_in(space: Space) -> list[tuple[str, AnyGenotype | None]]:
        """Empty for a study that searches. A network with nothing to decide is repeated as it is."""
        return given or ([] if space.has_decisions else [(space.family, None)])

    def check(resolved: Config, folder: RunFolder) -> None:
        space = space_of(resolved)
        compared = _described(compared_in(space))
        if {"search", "train"} & set(folder.stages_begun()):
            raise InputError(f"{folder.path} holds a run, not a study. Choose another --out.")
        if folder.stages_begun() and folder.read("study.json").get("compared", compared) != compared:
            raise InputError(f"{folder.path} holds a study of other genotypes. Give the same, or choose another --out.")
        for _, genotype in given:
            check_genotype(space, genotype)
        for own in lookups * (not compared):
            checked_pool(space, own)
        if not judge and not folder.stages_begun():
            device = choose_device(resolved.device)
            if any(own.strategy.supernet_stage for own in lookups * (not compared)):
                check_supernet_fits(resolved, device)
            for _, genotype in given or [("", None)]:
                check_training_fits(resolved, genotype, device)

    def carry_out(resolved: Config) -> dict[str, Any]:
        compared = compared_in(space_of(resolved))
        work = Study(keeping_timings(resolved, folder), folder, _described(compared), datasets)
        if compared:
            work.compare(compared)
        elif strategies:
            work.compare_strategies()
        else:
            work.search_and_choose()
        return folder.read("study.json") | {"run": str(folder.path)}

    if judge and datasets is None and not any(own.need_images for own in lookups):
        with preparing.without_images(settings, folder, check) as resolved:
            return carry_out(resolved)
    with open_session(settings, folder, check, datasets) as session:
        return carry_out(session.config)


def _described(compared: list[tuple[str, AnyGenotype | None]]) -> list[dict[str, Any] | None]:
    return [genotype.to_dict() if genotype else None for _, genotype in compared]


def _labelled(genotypes: Sequence[GenotypeSource], names: Sequence[str]) -> list[tuple[str, GenotypeSource]]:
    sources = [genotypes] if isinstance(genotypes, str | os.PathLike | AnyGenotype | Mapping) else genotypes
    labelled = [(_label(source, number), source) for number, source in enumerate(sources, 1)]
    if not names:
        return labelled
    if not sources:
        raise InputError("--name chooses among the genotypes of a file. Give that file with --genotype.")
    names = [names] if isinstance(names, str) else names
    return [*((name, load_genotype(sources[0], name)) for name in names), *labelled[1:]]


def _label(source: GenotypeSource, number: int) -> str:
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    return text if text.isidentifier() or os.path.exists(os.path.expanduser(text)) else f"genotype {number}"
