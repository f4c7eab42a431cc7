"""The charts of one run's epochs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from nas.genotype import AnyGenotype
from nas.reporting.charts import Chart, Panels, Series, colours_of, line_chart

Record = dict[str, Any]

# What a search logs of itself, or what has a chart of its own. The rest is from its methods.
_BUILT_IN = {
    *("version", "stage", "epoch", "steps", "train_seconds", "lr", "loss", "train_top1", "val_loss", "val_top1"),
    *("skips", "entropy", "phase", "stopped", "chosen_epoch", "eigenvalue", "eigenvalue_average"),
}


def search_charts(metrics: list[Record], genotypes: list[AnyGenotype]) -> list[Chart]:
    eigenvalues = _curves(metrics, reading="eigenvalue", average="eigenvalue_average")
    return [
        *line_chart("search-loss", "Loss", _curves(metrics, training="loss", held_out="val_loss")),
        *line_chart("search-top1", "Top-1 (%)", _curves(metrics, training="train_top1", held_out="val_top1")),
        *line_chart("search-ops", "Share of each op family", _group_shares(genotypes)),
        *line_chart("search-skips", "Skip connections", _curves(metrics, skips="skips")),
        *line_chart("search-entropy", "Mean entropy of softmax(α), in nats", _curves(metrics, entropy="entropy")),
        *line_chart("search-eigenvalue", "Largest Hessian eigenvalue", eigenvalues),
        *(
            chart
            for key in methods_metrics(metrics)
            for chart in line_chart(f"method-{key}", key, _curves(metrics, own=key))
        ),
    ]


def methods_metrics(metrics: list[Record]) -> list[str]:
    return list(dict.fromkeys(key for line in metrics for key in line if key not in _BUILT_IN))


def training_charts(metrics: list[Record]) -> list[Chart]:
    losses = _curves(metrics, training="loss", validation="val_loss", test="test_loss")
    scores = _curves(metrics, training="train_top1", validation="val_top1", test="test_top1")
    return [
        *line_chart("train-loss", "Loss", losses),
        *line_chart("train-top1", "Top-1 (%)", scores),
        *line_chart("train-lr", "Learning rate", _curves(metrics, rate="lr")),
    ]


def weight_panels(epochs: list[Record], genotype: AnyGenotype) -> Iterator[Panels]:
    """softmax(α) of each decision by epoch, and any softmax(β) of each node's edges."""
    names, colours = genotype.decision_names(), colours_of(epochs[0]["ops"])
    options = epochs[0].get("options") or [epochs[0]["ops"]] * len(names)
    for kind, graph in genotype.graphs().items():
        alpha = {
            name: _softmax_curves(ops, [epoch["alpha"][kind][row] for epoch in epochs])
            for row, (name, ops) in enumerate(zip(names, options, strict=True))
        }
        beta = {
            f"β, into {node}": _softmax_curves(
                [names[row] for row in rows], [[epoch["beta"][kind][row] for row in rows] for epoch in epochs]
            )
            for node, rows in (genotype.edges_by_node() if "beta" in epochs[0] else {}).items()
        }
        values = [value for series in alpha.values() for points in series.values() for _, value in points]
        span = min(values), max(values)
        yield Panels(
            f"alpha-{kind}",
            f"softmax(α){' and softmax(β)' * bool(beta)}: {graph.title.lower()}",
            colours,
            [Chart(name, "epoch", "softmax(α)", series, span=span) for name, series in alpha.items()],
            [Chart(name, "epoch", "softmax(β)", series) for name, series in beta.items()],
        )


def _curves(metrics: list[Record], **keys: str) -> Series:
    return {name.replace("_", "-"): [(m["epoch"], m[key]) for m in metrics if key in m] for name, key in keys.items()}


def _group_shares(genotypes: list[AnyGenotype]) -> Series:
    counts = [
        Counter(genotype.op_group(op) for ops in genotype.ops_by_kind().values() for op in ops)
        for genotype in genotypes
    ]
    groups = sorted({group for count in counts for group in count})
    return {group: [(i, count[group] / count.total()) for i, count in enumerate(counts)] for group in groups}


def _softmax_curves(names: Sequence[str], by_epoch: list[list[float]]) -> Series:
    weights = list(map(_softmax, by_epoch))
    return {name: [(epoch, row[column]) for epoch, row in enumerate(weights)] for column, name in enumerate(names)}


def _softmax(row: list[float]) -> list[float]:
    powers = [math.exp(value - max(row)) for value in row]
    return [power / sum(powers) for power in powers]
