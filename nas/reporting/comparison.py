"""Several runs and studies, side by side."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from nas.common.significance import mean_and_deviation
from nas.config import STAGES
from nas.reporting.charts import Chart, line_chart
from nas.reporting.tables import Table, study_groups
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger

_KEYS = (
    *("top1", "top1_std", "top5", "val_top1", "parameters", "macs", "search_seconds", "train_seconds"),
    *("balanced_top1", "table_score", "table_score_std"),
)
_CURVES = {"loss": "Training loss", "val_top1": "Validation top-1 (%)", "test_top1": "Test top-1 (%)"}


def results_table(folders: Sequence[RunFolder]) -> Table:
    rows = []
    for name, folder in zip(distinct_names(folders), folders, strict=True):
        config = folder.config()
        for group, result in _results(folder):
            title = f"{name}: {group}" if group else name
            rows.append((title, config.data.name, config.seed, status(folder), *map(result.get, _KEYS)))
    return Table(("run", "data", "seed", "progress", *_KEYS), rows)


def training_curves(folders: Sequence[RunFolder]) -> list[Chart | None]:
    metrics = dict(zip(distinct_names(folders), (folder.metrics("train") for folder in folders), strict=True))
    return [
        line_chart(title, {name: [(m["epoch"], m[key]) for m in lines if key in m] for name, lines in metrics.items()})
        for key, title in _CURVES.items()
    ]


def distinct_names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]


def status(folder: RunFolder) -> str:
    if study := folder.read("study.json"):
        return "study, finished" if study["finished"] else "study, under way"
    config, parts = folder.config(), []
    for stage in STAGES:
        if lines := folder.metrics(stage):
            stopped = ", stopped early" if lines[-1].get("stopped") else ""
            parts.append(f"{stage}: {len(lines)} of {config.settings_of(stage).length} epochs{stopped}")
        if stage == "search" and ((ledger := Ledger.read(folder)).candidates or ledger.measurements or ledger.finished):
            scored = sum(bool(candidate.outcomes) for candidate in ledger.candidates)
            parts.append(f"{config.search.strategy}: {scored} candidate(s) tried{', so far' * (not ledger.finished)}")
    return "; ".join(parts) or (
        "imported" if "imported_from" in folder.read("result.json") else "no epoch has ended yet"
    )


def _results(folder: RunFolder) -> Iterator[tuple[str, dict[str, Any]]]:
    """A study that compares groups has no one result, so each group gets a row."""
    result, study = folder.read("result.json"), folder.read("study.json")
    if "top1" in result or not study.get("groups"):
        yield "", result
        return
    for group in study_groups(study):
        found = {key: group.get(key) for key in ("parameters", "macs", "search_seconds")}
        if trials := group["trials"]:
            key = "table_score" if group["epochs"] is None else "top1" if group["split"] == "test" else "val_top1"
            found[key], found[f"{key}_std"] = mean_and_deviation([trial["top1"] for trial in trials])
            found["train_seconds"] = round(fmean(trial["train_seconds"] for trial in trials), 2)
            if key == "top1" and all("balanced_top1" in trial for trial in trials):
                found["balanced_top1"] = fmean(trial["balanced_top1"] for trial in trials)
        yield group["name"], found
