"""What the parts of a run's page show. The templates lay it out, and escape it."""

import base64
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nas.errors import DrawingFailed
from nas.genotype import AnyGenotype
from nas.reporting.candidates import progress_chart
from nas.reporting.charts import Chart, Series, colours_of, line_chart
from nas.reporting.diagram import draw_cell
from nas.reporting.tables import Table, metric_of, score_title, study_groups, study_table
from nas.store.run_folder import RunFolder

Record = dict[str, Any]

_FIGURES = {
    "top1": ("test top-1", "{:.2f}%"),
    "top5": ("test top-5", "{:.2f}%"),
    "balanced_top1": ("balanced accuracy", "{:.2f}%"),
    "macro_f1": ("macro F1", "{:.2f}%"),
    "val_top1": ("validation top-1", "{:.2f}%"),
    "parameters": ("parameters", "{:,}"),
    "macs": ("MACs", "{:,}"),
    "latency_ms": ("latency", "{:.3f} ms"),
    "search_seconds": ("searching", "{:,.0f} s"),
    "train_seconds": ("training", "{:,.0f} s"),
    "skipped_images": ("unreadable images", "{:,}"),
}


class Picture(NamedTuple):
    kind: str
    title: str
    content: str  # an SVG in base 64


@dataclass
class Cells:
    text: str = ""
    failure: str = ""
    final: list[Picture] = field(default_factory=list)
    latest: list[Picture] = field(default_factory=list)  # of the search
    distinct: list[str] = field(default_factory=list)
    frames: list[list[int]] = field(default_factory=list)  # each epoch's places in `distinct`


class Weights(NamedTuple):
    title: str
    legend: dict[str, str]
    charts: list[Chart | None]


def headline(result: Record) -> dict[str, str]:
    return {label: form.format(result[key]) for key, (label, form) in _FIGURES.items() if result.get(key)}


def study(record: Record) -> Record | None:
    if not record.get("groups"):
        return None
    keys = metric_of(record["groups"][0]), "parameters", "macs"
    rows = [
        (group["name"], trial.get("run") or trial["text"], trial["seed"], group["split"], *map(trial.get, keys))
        for group in study_groups(record)
        for trial in group["trials"]
    ]
    trials = Table(("cells", "run", "seed", "scored on", score_title(record), "parameters", "MACs"), rows)
    curves = {group["name"]: group.get("curve", []) for group in record["groups"]}
    progress = progress_chart(curves, in_seconds=record["groups"][0]["epochs"] is not None)
    return {"groups": study_table(record), "verdicts": record["verdicts"], "trials": trials, "progress": progress}


def cells(final: AnyGenotype | None, by_epoch: list[AnyGenotype]) -> Cells:
    text = final.text if final else ""
    try:
        drawn, last = [_pictures(genotype) for genotype in by_epoch], _pictures(final) if final else []
    except DrawingFailed as error:
        return Cells(text, str(error))
    distinct = list(dict.fromkeys(picture.content for pictures in drawn for picture in pictures))
    frames = [[distinct.index(picture.content) for picture in pictures] for pictures in drawn]
    return Cells(text, "", last, drawn[-1] if drawn else [], distinct, frames)


def _pictures(genotype: AnyGenotype) -> list[Picture]:
    return [
        Picture(kind, graph.title, base64.b64encode(draw_cell(genotype, kind, "svg")).decode())
        for kind, graph in genotype.graphs().items()
    ]


def search_charts(metrics: list[Record], genotypes: list[AnyGenotype]) -> list[Chart | None]:
    return [
        line_chart("Loss", _curves(metrics, training="loss", held_out="val_loss")),
        line_chart("Top-1 (%)", _curves(metrics, training="train_top1", held_out="val_top1")),
        line_chart("Share of each op family", _group_shares(genotypes)),
        line_chart("Skip connections", _curves(metrics, skips="skips")),
        line_chart("Mean entropy of softmax(α), in nats", _curves(metrics, entropy="entropy")),
        line_chart("Largest Hessian eigenvalue", _curves(metrics, reading="eigenvalue", average="eigenvalue_average")),
    ]


def training_charts(metrics: list[Record]) -> list[Chart | None]:
    return [
        line_chart("Loss", _curves(metrics, training="loss", validation="val_loss", test="test_loss")),
        line_chart("Top-1 (%)", _curves(metrics, training="train_top1", validation="val_top1", test="test_top1")),
        line_chart("Learning rate", _curves(metrics, rate="lr")),
    ]


def weight_charts(epochs: list[Record], genotype: AnyGenotype) -> Iterator[Weights]:
    """softmax(α) of each decision, by epoch."""
    names, colours = genotype.decision_names(), colours_of(epochs[0]["ops"])
    options = epochs[0].get("options") or [epochs[0]["ops"]] * len(names)
    for kind, graph in genotype.graphs().items():
        weights = [[_softmax(row) for row in epoch["alpha"][kind]] for epoch in epochs]
        rows: list[Series] = [
            {op: [(i, epoch[row][column]) for i, epoch in enumerate(weights)] for column, op in enumerate(ops)}
            for row, ops in enumerate(options)
        ]
        values = [value for row in rows for points in row.values() for _, value in points]
        span = min(values), max(values)
        yield Weights(
            graph.title, colours, [line_chart(*chart, colours, span) for chart in zip(names, rows, strict=True)]
        )


def setup_table(folder: RunFolder) -> Table:
    data, environment = folder.read("data.json"), folder.read("environment.json")
    rows = [
        *((f"{split} images", count) for split, count in data.get("images", {}).items()),
        *(("note", note) for note in data.get("notes", ())),
        ("classes", ", ".join(data.get("classes", ()))),
        *((key, value) for key, value in environment.items() if key != "version"),
    ]
    return Table(("", ""), rows)


def _curves(metrics: list[Record], **keys: str) -> Series:
    return {name.replace("_", "-"): [(m["epoch"], m[key]) for m in metrics if key in m] for name, key in keys.items()}


def _group_shares(genotypes: list[AnyGenotype]) -> Series:
    counts = [
        Counter(genotype.op_group(op) for ops in genotype.ops_by_kind().values() for op in ops)
        for genotype in genotypes
    ]
    groups = sorted({group for count in counts for group in count})
    return {group: [(i, count[group] / count.total()) for i, count in enumerate(counts)] for group in groups}


def _softmax(row: list[float]) -> list[float]:
    powers = [math.exp(value - max(row)) for value in row]
    return [power / sum(powers) for power in powers]
