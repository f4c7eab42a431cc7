"""A study from top to bottom: resolve, open, and run the design that its settings ask for."""

from collections.abc import Sequence
from typing import Any

from nas.common.files import PathLike
from nas.common.hooks import Hooks
from nas.common.plugins import load_plugins
from nas.config import Config
from nas.config.unused import refuse_unused
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.experiment import settings
from nas.experiment.combinations import Combinations, Given
from nas.experiment.opening import open_session, record_settings
from nas.experiment.resolving import resolve
from nas.experiment.stopping import continuable
from nas.experiment.study import Study
from nas.experiment.study_runs import executor_for
from nas.experiment.table_study import TableJudge
from nas.reporting.comparison import compare
from nas.runtime.ranks import Ranks, launched_ranks
from nas.store.run_folder import RunFolder

_NOT_WITH_VARY = {
    "study.seeds": "by study.vary, whose seeds study.searches counts",
    "study.strategies": "by study.vary, which can take search.strategy",
    **dict.fromkeys(
        ("study.random_search", "study.table_column", "study.trial_epochs", "study.validation_fraction"),
        "by study.vary, which retrains and tests whatever each search finds",
    ),
}


def run_study(
    config: Config, out: PathLike | None, datasets: Datasets | None, given: Sequence[Given]
) -> dict[str, Any]:
    """`given` are named genotypes to train. Without any, it searches."""
    folder = RunFolder.named(out, f"{config.origin.name}-study")
    with continuable(folder):
        if launched_ranks() > 1:
            raise InputError("A study spreads its trials over the local GPUs itself. Start it without torchrun.")
        folder.check_usable()
        varies = _varies(config, folder)
        refuse_unused(config, _unused_keys(config, folder) | (_NOT_WITH_VARY if varies else {}))
        (_run_combinations if varies else _run_one_config)(config, folder, datasets, given)
        table = {"table": compare([folder]).records()} if varies else {}
        return folder.read("study.json") | table | {"run": str(folder.path)}


def _run_one_config(config: Config, folder: RunFolder, datasets: Datasets | None, given: Sequence[Given]) -> None:
    experiment = resolve("study", config, folder, datasets, [source for _, source in given])
    judge = TableJudge(experiment.config, folder) if experiment.config.search.table and not given else None
    described = [genotype.to_dict() for genotype in experiment.genotypes if genotype]
    if folder.stages_begun() and [*filter(None, folder.read("study.json").get("compared", described))] != described:
        raise InputError(f"{folder.path} holds a study of other genotypes. Give the same, or choose another --out.")
    executor = executor_for(experiment.config, folder, [experiment])

    with open_session(experiment, Hooks()) as session:
        study = Study(session.config, folder, executor, {"compared": described})
        if not experiment.searches_in(session.space):  # a network with nothing to decide is repeated as it is
            study.compare_genotypes([name for name, _ in given] or [session.space.family], experiment.genotypes)
        elif judge:
            study.judge_by_table(judge, session)
        elif session.config.study.strategies:
            study.compare_strategies()
        else:
            study.search_and_choose()


def _run_combinations(config: Config, folder: RunFolder, datasets: Datasets | None, given: Sequence[Given]) -> None:
    """The data may be what varies, so the study opens none of its own, and its config leaves the data's facts open."""
    config = settings.continued(settings.with_datasets(settings.with_whole_paths(config), datasets), folder)
    if folder.stages_begun():
        _refuse_unlike_runs(config, folder)
    load_plugins(config.plugins)
    combinations = Combinations(config, folder, datasets, given)
    executor = executor_for(config, folder, combinations.experiments)

    with folder.claimed():
        opened = combinations.opened()
        record_settings(folder, config, None, Ranks())
        Study(config, folder, executor, combinations.identity()).compare_combinations(opened)


def _refuse_unlike_runs(config: Config, folder: RunFolder) -> None:
    """A single run may change these as it continues. Here, runs of both kinds would share a mean."""
    stored = folder.config()
    if stored.time_limit_minutes != config.time_limit_minutes:
        key, value = "time_limit_minutes", stored.time_limit_minutes
    elif (stored.train.test_every is None) != (config.train.test_every is None):
        key, value = "train.test_every", stored.train.test_every
    else:
        return
    raise InputError(f"The study in {folder.path} has {key}={value}. Restore that, or give other values in study.vary.")


def _varies(config: Config, folder: RunFolder) -> bool:
    if not (begun := folder.stages_begun()):
        return bool(config.study.vary)
    if config.study.vary and begun != ["study"]:
        raise InputError(f"{folder.path} holds a run, not a study. Choose another --out.")
    did_vary = "combinations" in folder.read("study.json")
    if did_vary != bool(config.study.vary) and (config.study.vary or "study.vary" in config.written):
        raise InputError(f"{folder.path} holds a study with{'out' * (not did_vary)} study.vary. Choose another --out.")
    return did_vary


def _unused_keys(config: Config, folder: RunFolder) -> dict[str, str]:
    reasons, is_new = {}, not folder.stages_begun()
    if is_new and config.runtime.ranks != "all":
        reasons["runtime.ranks"] = "by a study, in which study.parallel says how many runs go at once"
    if is_new and not config.study.baseline:
        reasons["train.baseline"] = "by a study, which has one baseline for all its runs, and study.baseline is false"
    if config.study.slurm is not None:
        for unit in ("epochs", "minutes"):
            reasons[f"runtime.pause_after_{unit}"] = "by study.slurm, whose jobs are requeued until they have finished"
    return reasons
