"""`study.json`: the groups of networks that a study compares, and its verdicts on them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from nas.common.significance import mean_and_deviation, welch_p_value
from nas.config import Config
from nas.genotype import AnyGenotype
from nas.reporting.page import write_report
from nas.reporting.tables import metric_of
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger
from nas.trials.metric import metric_for
from nas.trials.trial import Trial

Group = dict[str, Any]
Curve = list[tuple[float, float]]

_SIGNIFICANCE = 0.05
_CURVE_POINTS = 100


class StudyRecord:
    def __init__(self, folder: RunFolder, config: Config, compared: Sequence[AnyGenotype | None]) -> None:
        self.folder, self.stored = folder, folder.read("study.json")
        self.compared = [genotype.to_dict() for genotype in compared if genotype]
        begun_with = self.stored.get("groups")
        self.metric = metric_of(begun_with[0]) if begun_with else metric_for(config.train)
        self.groups: list[Group] = []
        self.verdicts: list[str] = []
        self.searches: list[Trial] = []
        self.winner: str | None = None
        self.baseline: Group | None = None

    def group(self, name: str, trials: list[Trial], split: str) -> Group:
        """Scored on "val" or on "test"."""
        rows = []
        for trial in (trial for trial in trials if not trial.has_diverged()):
            row = {"run": f"trials/{trial.folder.path.name}", "seed": trial.config.seed, **trial.scores(split)}
            result = trial.folder.read("result.json")
            rows.append(row | {key: result[key] for key in ("parameters", "macs", "train_seconds")})
        return group_of(name, {"val": "validation"}.get(split, split), trials[0].config.train.length, rows, self.metric)

    def compare(self, groups: list[Group]) -> None:
        self.groups, self.verdicts = groups, [verdict(groups[0], other) for other in groups[1:]]

    def finish(self, headline: Group | None, diverged: list[str]) -> None:
        seconds = sum(row["train_seconds"] for group in self.groups for row in group["trials"])
        result = {"train_seconds": round(seconds, 2), "search_seconds": round(_search_seconds(self.searches), 2)}
        if headline:
            for key in dict.fromkeys(("top1", self.metric)):
                result[key], result[f"{key}_std"] = mean_and_deviation([row[key] for row in headline["trials"]])
            result |= {key: headline[key] for key in ("parameters", "macs")}
        self.folder.write("result.json", result)
        if diverged:
            self.verdicts.append(f"These trials diverged, and are in no mean: {', '.join(diverged)}.")
        self.save(finished=True, diverged=diverged)

    def save(self, finished: bool = False, diverged: Sequence[str] = ()) -> None:
        """What an earlier command found stays until there is something to put in its place."""
        record = {"groups": self.groups, "verdicts": self.verdicts, "compared": self.compared}
        more = {"search_seconds": round(_search_seconds(self.searches), 2), "diverged": diverged}
        more |= {"winner": self.winner, "baseline": self.baseline}
        record |= {key: value for key, value in more.items() if value}
        record = self.stored if self.stored.get("groups") and not self.groups else record
        self.folder.write("study.json", record | {"finished": finished})
        write_report(self.folder, self.folder.path / "report.html")


def group_of(name: str, split: str, epochs: int | None, rows: list[dict[str, Any]], metric: str = "top1") -> Group:
    """`metric` is the key of the rows by which it is judged."""
    mean, deviation = mean_and_deviation([row[metric] for row in rows]) if rows else (None, None)
    costs = {key: round(fmean(row[key] for row in rows)) if rows else None for key in ("parameters", "macs")}
    about = {"name": name, "split": split, "epochs": epochs, "metric": metric}
    return about | {"mean": mean, "std": deviation, **costs, "trials": rows}


def verdict(first: Group, second: Group) -> str:
    if lost := [group["name"] for group in (first, second) if not group["trials"]]:
        return f"{first['name']} against {second['name']}: every trial of {' and of '.join(lost)} diverged."
    scores = [[trial[metric_of(group)] for trial in group["trials"]] for group in (first, second)]
    gap, p = first["mean"] - second["mean"], welch_p_value(*scores)
    difference = f"{first['name']} against {second['name']}: {gap:+.2f} points"
    if p is None:
        return f"{difference}. The runs are too few, or too alike, to tell whether that is noise."
    judgement = "exceeds the noise" if p < _SIGNIFICANCE else "does not exceed the noise"
    return f"{difference}, which {judgement} (Welch's t-test, p = {p:.2g})."


def effort(searches: list[Trial]) -> Group:
    """The mean time of one, and their mean best score as it went by."""
    if not searches:
        return {}
    curve = mean_curve([Ledger.read(search.folder).best_so_far() for search in searches])
    return {"search_seconds": round(_search_seconds(searches) / len(searches), 2), "curve": curve}


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Of the best scores so far, from when every search has one."""
    if not curves or not all(curves):
        return []
    first = max(curve[0][0] for curve in curves)
    places = np.unique([place for curve in curves for place, _ in curve if place >= first])
    places = places[np.unique(np.linspace(0, len(places) - 1, _CURVE_POINTS).round().astype(int))]
    reached = [curve[np.searchsorted(curve[:, 0], places, "right") - 1, 1] for curve in map(np.array, curves)]
    return list(zip(places.round(2).tolist(), np.mean(reached, axis=0).round(3).tolist(), strict=True))


def _search_seconds(searches: list[Trial]) -> float:
    return sum(search.folder.read("result.json")["search_seconds"] for search in searches)
