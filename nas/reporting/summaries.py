"""What a comparison needs to know of a run, or of a run within a study: its settings, its state and its figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import inf
from typing import Any, Literal

from nas.config import STAGES, Config, Key, keys_marked
from nas.config.schema import DEFAULTS, MARKS
from nas.data.catalog import NAMED_SETS
from nas.genotype import AnyGenotype
from nas.reporting.tables import study_groups
from nas.spaces.genotypes import load_genotype, shipped_genotypes
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger

State = Literal["finished", "diverged", "unfinished"]

# Rounding keys stay, since the precision and the accumulation are things that people compare.
_SETTINGS = [
    key
    for key, marks in MARKS.items()
    if not marks & (Key.LOCAL | Key.STUDY) and (Key.FREE not in marks or Key.ROUNDING in marks) and key != "seed"
]
_FIGURES = ("top1", "top5", "balanced_top1", "val_top1", "val_balanced_top1", "parameters", "macs", "latency_ms")
_TIMES = ("search_seconds", "train_seconds")


@dataclass(frozen=True)
class Chosen:
    """Stands for a setting that a time limit may have changed, and so may differ from seed to seed."""

    instead_of: Any


@dataclass(frozen=True, eq=False)
class Summary:
    name: str
    progress: str
    settings: dict[str, Any]  # without those that had no bearing on it
    state: State = "unfinished"
    seed: int | None = None
    figures: dict[str, float] = field(default_factory=dict)
    folder: RunFolder | None = None
    chance: float = 0.0  # the score of guessing
    trial: str = ""  # its name within a study


def summary_of(folder: RunFolder, name: str) -> Summary:
    config, result, begun = folder.config(), folder.read("result.json"), folder.stages_begun()
    trained, genotype = folder.metrics("train"), folder.genotype()
    settings = settings_of(config) | {key: Chosen(value) for key, value in _left_open(folder, config).items()}
    has_searched = "search" in begun or folder.metrics("search") or "search_seconds" in result
    if has_searched or (config.model.genotype and not genotype):  # the file is named before it is found
        settings["genotype"] = "searched"
    else:
        settings = {key: value for key, value in settings.items() if not key.startswith("search.")}
        settings |= {"genotype": _shipped_names().get(genotype, genotype.text)} if genotype else {}

    # A search's result is still there while its network trains.
    has_trained = result.keys() & {"top1", "val_top1", "imported_from"} or len(trained) >= config.train.length
    is_finished = bool(result) and bool(has_trained or not (trained or "train" in begun))
    state: State = "diverged" if folder.read("diverged.json") else "finished" if is_finished else "unfinished"
    figures = {key: result[key] for key in (*_FIGURES, *_TIMES) if key in result} | _search_scores(folder)
    chance = 100 / (config.data.classes or inf)
    return Summary(name, status(folder), settings, state, config.seed, figures, folder, chance)


def summaries_in_study(folder: RunFolder, name: str) -> Iterator[list[Summary]]:
    """Those of each of its groups."""
    study, shared, progress = folder.read("study.json"), settings_of(folder.config()), status(folder)
    if "combinations" in study:  # it leaves these to each run's data
        left_open = [key for key in keys_marked(Key.FROM_DATA) if shared.get(key) == DEFAULTS[key]]
        shared = {key: value for key, value in shared.items() if key not in left_open}
    if not study["groups"]:
        yield [Summary(name, progress, shared)]
    for group in study_groups(study):
        title = name if group.get("settings") else f"{name}: {group['name']}"
        settings = shared | group.get("settings", {})
        if group is study.get("baseline") and group.get("settings"):  # it was not searched, and has sizes of its own
            is_others = ("search.", "genotype", "model.")
            settings = {k: value for k, value in settings.items() if k == "model.family" or not k.startswith(is_others)}
        summary = partial(Summary, title, progress, settings)
        yield [
            *(summary("finished", run["seed"], _figures(run, group), _run(folder, run)) for run in group["trials"]),
            *(summary("diverged", chance=group["chance"], trial=run) for run in group.get("diverged", ())),
            *(summary("unfinished", trial=run) for run in group.get("unfinished", ())),
        ] or [summary("diverged")]


def settings_of(config: Config) -> dict[str, Any]:
    dumped = config.model_dump(mode="json")
    values = {key: dumped[section][name] if section else dumped[name] for key, section, name in map(_split, _SETTINGS)}
    root = {} if config.data.name in NAMED_SETS else {"data.root": config.data.root}  # else only a download's place
    return {"data.name": config.data.name} | root | values | {"time_limit_minutes": config.time_limit_minutes}


def distinct_names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]


def status(folder: RunFolder) -> str:
    if study := folder.read("study.json"):
        lost = f", {len(study['diverged'])} run(s) diverged" if study.get("diverged") else ""
        return ("study, finished" if study["finished"] else "study, under way") + lost
    config, parts = folder.config(), []
    for stage in STAGES:
        if lines := folder.metrics(stage):
            stopped = ", stopped early" if lines[-1].get("stopped") else ""
            parts.append(f"{stage}: {len(lines)} of {config.settings_of(stage).length} epochs{stopped}")
        if stage == "search" and ((ledger := Ledger.read(folder)).candidates or ledger.measurements or ledger.finished):
            scored = sum(bool(candidate.outcomes) for candidate in ledger.candidates)
            parts.append(f"{config.search.strategy}: {scored} candidate(s) tried{', so far' * (not ledger.finished)}")
    parts += ["diverged"] * bool(folder.read("diverged.json"))
    return "; ".join(parts) or (
        "imported" if "imported_from" in folder.read("result.json") else "no epoch has ended yet"
    )


def _left_open(folder: RunFolder, config: Config) -> dict[str, Any]:
    """With the values that they had before the time limit chose."""
    if not config.time_limit_minutes:
        return {}
    before, values = folder.before_planning(), config.flat()
    return {key: before.get(key, values[key]) for key in (*config.open_keys, "train.step_plan")}


def _split(key: str) -> tuple[str, str, str]:
    section, _, name = key.rpartition(".")
    return key, section, name


@cache
def _shipped_names() -> dict[AnyGenotype, str]:
    return {load_genotype(name): name for name in shipped_genotypes()}


def _search_scores(folder: RunFolder) -> dict[str, float]:
    ranked = Ledger.read(folder).best_first()
    scores = {"trial_score": ranked[0].outcomes[-1].score} if ranked else {}
    if lines := folder.metrics("search"):
        chosen = lines[int(lines[-1].get("chosen_epoch", -1))]
        scores |= {"supernet_top1": chosen["val_top1"]} if "val_top1" in chosen else {}
    return scores


def _figures(trial: dict[str, Any], group: dict[str, Any]) -> dict[str, float]:
    figures = {key: own[key] for own in (group, trial) for key in ("parameters", "macs", *_TIMES) if key in own}
    if group["epochs"] is None:
        return figures | {"table_score": trial["top1"]}
    split = "" if group["split"] == "test" else "val_"
    return figures | {split + key: trial[key] for key in ("top1", "balanced_top1") if key in trial}


def _run(study: RunFolder, trial: dict[str, Any]) -> RunFolder | None:
    return RunFolder(study.path / trial["run"]) if "run" in trial else None
