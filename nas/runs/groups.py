"""The groups of networks that a study compares, and its verdicts on them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from nas.common.significance import mean_and_deviation, welch_p_value
from nas.reporting.tables import metric_of

Group = dict[str, Any]
Curve = list[tuple[float, float]]

_SIGNIFICANCE = 0.05
_CURVE_POINTS = 100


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


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Of the best scores so far, from when every search has one."""
    if not curves or not all(curves):
        return []
    first = max(curve[0][0] for curve in curves)
    places = np.unique([place for curve in curves for place, _ in curve if place >= first])
    places = places[np.unique(np.linspace(0, len(places) - 1, _CURVE_POINTS).round().astype(int))]
    reached = [own[np.searchsorted(own[:, 0], places, "right") - 1, 1] for own in map(np.array, curves)]
    return list(zip(places.round(2).tolist(), np.mean(reached, axis=0).round(3).tolist(), strict=True))
