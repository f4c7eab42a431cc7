"""The charts of a comparison. A line or a dot is a row's mean over its seeds."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from nas.common.significance import mean_and_deviation
from nas.config import Stage
from nas.reporting.charts import Chart
from nas.reporting.comparison import COSTS, SCORES, Comparison
from nas.reporting.run_charts import methods_metrics

_CURVES: dict[Stage, dict[str, str]] = {
    "train": {"loss": "Training loss", "val_top1": "Validation top-1 (%)", "test_top1": "Test top-1 (%)"},
    "search": {
        "val_top1": "Supernet's held-out top-1 (%)",
        "skips": "Skip connections",
        "entropy": "Mean entropy of softmax(α), in nats",
        "eigenvalue": "Largest Hessian eigenvalue",
    },
}

History = list[dict[str, Any]]


def cost_charts(comparison: Comparison) -> Iterator[Chart]:
    """Each kind of score against each kind of cost."""
    for score, title in SCORES.items():
        for cost, (across, unit) in COSTS.items():
            dots, deviations = {}, {}
            for label, row in comparison.labels.items():
                (mean, deviation), spent = row.statistics(score), row.statistics(cost)[0]
                if row.score == score and mean is not None and spent:
                    dots[label], deviations[label] = [(spent / unit, mean)], [deviation or 0]
            if dots:
                yield Chart(
                    f"{score}-{cost}",
                    across,
                    title[0].upper() + title[1:],
                    {},
                    dots,
                    deviations,
                    among=list(comparison.labels),
                )


def curve_charts(comparison: Comparison, stage: Stage) -> Iterator[Chart]:
    """A row shows its finished runs, or without any, the others."""
    histories = {
        label: [run.folder.metrics(stage) for run in row.finished or row.runs if run.folder]
        for label, row in comparison.labels.items()
    }
    for key, title in _CURVES[stage].items():
        yield from _mean_chart(f"{stage}-{key}", title, key, histories)
    lines = [line for runs in histories.values() for history in runs for line in history]
    for key in methods_metrics(lines) if stage == "search" else ():
        yield from _mean_chart(f"method-{key}", key, key, histories)


def _mean_chart(name: str, title: str, key: str, histories: Mapping[str, list[History]]) -> Iterator[Chart]:
    """Over the epochs that all of a row's runs have."""
    lines, deviations = {}, {}
    for label, runs in histories.items():
        curves = [{line["epoch"]: line[key] for line in run if math.isfinite(line.get(key, math.nan))} for run in runs]
        if epochs := [epoch for first in curves[:1] for epoch in first if all(epoch in curve for curve in curves)]:
            found = [mean_and_deviation([curve[epoch] for curve in curves]) for epoch in epochs]
            lines[label] = [(epoch, mean) for epoch, (mean, _) in zip(epochs, found, strict=True)]
            deviations[label] = [deviation or 0 for _, deviation in found]
    if lines:
        yield Chart(name, "epoch", title, lines, deviations=deviations, among=list(histories))
