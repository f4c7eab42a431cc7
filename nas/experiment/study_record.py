"""`study.json`: the groups of networks that a study compares, and its verdicts on them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from nas.common.significance import mean_and_deviation, welch_p_value
from nas.config import Config
from nas.reporting.page import write_report
from nas.reporting.tables import metric_of, scores_of, study_groups
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger
from nas.trials.metric import metric_for
from nas.trials.trial import Trial

Group = dict[str, Any]
Curve = list[tuple[float, float]]

_SIGNIFICANCE = 0.05
_CURVE_POINTS = 100
_COSTS = ("parameters", "macs", "train_seconds", "latency_ms")


class Round(NamedTuple):
    """The trials of one row of the table."""

    name: str
    trials: list[Trial]
    searches: Sequence[Trial] = ()  # that found their networks


class StudyRecord:
    def __init__(self, folder: RunFolder, config: Config, identity: dict[str, Any]) -> None:
        """`identity` says what its runs are, and is stored before any of them begins."""
        self.folder, self.stored, self.identity = folder, folder.read("study.json"), identity
        begun_with = self.stored.get("groups")
        self.metric = metric_of(begun_with[0]) if begun_with else metric_for(config.train)
        self.content: dict[str, Any] = {"groups": [], "verdicts": []}

    def group(self, name: str, trials: list[Trial], searches: Sequence[Trial], split: str) -> Group:
        """Scored on "val" or on "test"."""
        rows = []
        for trial in (trial for trial in trials if not trial.has_diverged()):
            row = {"run": f"trials/{trial.folder.path.name}", "seed": trial.config.seed, **trial.scores(split)}
            result = trial.folder.read("result.json")
            rows.append(row | {key: result[key] for key in (*_COSTS, "search_seconds") if key in result})
        about: Group = {"name": name, "split": {"val": "validation"}.get(split, split), "metric": self.metric}
        first = trials[0].folder
        about |= {"epochs": first.config().train.length, "chance": 100 / len(first.classes())}
        return group_of(about, rows, searches, trials)

    def compare(self, groups: list[Group]) -> None:
        self.content |= {"groups": groups, "verdicts": [verdict(groups[0], other) for other in groups[1:]]}

    def say(self, verdict: str, **facts: Any) -> None:
        self.content |= facts | {"verdicts": [*self.content["verdicts"], verdict]}

    def finish(self, headline: Group | None, searches: Sequence[Trial]) -> None:
        seconds = sum(row["train_seconds"] for group in self.content["groups"] for row in group["trials"])
        result = {"train_seconds": round(seconds, 2), "search_seconds": round(sum(_search_seconds(searches)), 2)}
        if headline:
            for key in dict.fromkeys(("top1", self.metric)):
                result[key], result[f"{key}_std"] = mean_and_deviation(scores_of(headline, key))
            result |= {key: headline[key] for key in ("parameters", "macs")}
        self.folder.write("result.json", result)
        if searches:
            self.content["search_seconds"] = result["search_seconds"]
        if diverged := [name for group in study_groups(self.content) for name in group["diverged"]]:
            self.say(f"These trials diverged, and count at chance: {', '.join(diverged)}.", diverged=diverged)
        self.save(finished=True)

    def save(self, finished: bool = False) -> None:
        """What an earlier command found stays until there is something to put in its place."""
        record = self.stored if self.stored.get("groups") and not self.content["groups"] else self.content
        self.folder.write("study.json", record | self.identity | {"finished": finished})
        write_report(self.folder, self.folder.path / "report.html")


def group_of(about: Group, rows: list[Group], searches: Sequence[Trial], trials: Sequence[Trial] = ()) -> Group:
    """A run that diverged counts at `about["chance"]`. To leave it out would flatter whatever is unstable."""
    diverged = {trial.folder.path.name: None for trial in (*searches, *trials) if trial.has_diverged()}
    group = about | {"diverged": list(diverged), "trials": rows}
    group["mean"], group["std"] = mean_and_deviation(scores_of(group)) if rows else (None, None)
    group |= {key: round(fmean(row[key] for row in rows)) if rows else None for key in ("parameters", "macs")}
    if seconds := _search_seconds(searches):
        curves = [Ledger.read(search.folder).best_so_far() for search in searches if not search.has_diverged()]
        group |= {"search_seconds": round(fmean(seconds), 2), "curve": mean_curve(curves)}
    return group


def verdict(first: Group, second: Group) -> str:
    if lost := [group["name"] for group in (first, second) if not group["trials"]]:
        return f"{first['name']} against {second['name']}: every trial of {' and of '.join(lost)} diverged."
    gap, p = first["mean"] - second["mean"], welch_p_value(scores_of(first), scores_of(second))
    difference = f"{first['name']} against {second['name']}: {gap:+.2f} points"
    if p is None:
        return f"{difference}. The runs are too few, or too alike, to tell whether that is noise."
    judgement = "exceeds the noise" if p < _SIGNIFICANCE else "does not exceed the noise"
    return f"{difference}, which {judgement} (Welch's t-test, p = {p:.2g})."


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Of the best scores so far, from when every search has one."""
    if not curves or not all(curves):
        return []
    first = max(curve[0][0] for curve in curves)
    places = np.unique([place for curve in curves for place, _ in curve if place >= first])
    places = places[np.unique(np.linspace(0, len(places) - 1, _CURVE_POINTS).round().astype(int))]
    reached = [curve[np.searchsorted(curve[:, 0], places, "right") - 1, 1] for curve in map(np.array, curves)]
    return list(zip(places.round(2).tolist(), np.mean(reached, axis=0).round(3).tolist(), strict=True))


def _search_seconds(searches: Sequence[Trial]) -> list[float]:
    results = (search.folder.read("result.json") for search in searches if not search.has_diverged())
    return [result["search_seconds"] for result in results if "search_seconds" in result]
