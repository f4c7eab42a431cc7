"""What the parts of a run's page show. The templates lay it out, and escape it."""

import base64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nas.errors import DrawingFailed
from nas.genotype import AnyGenotype
from nas.reporting.candidates import progress_chart
from nas.reporting.diagram import draw_cell
from nas.reporting.tables import Table, metric_of, score_title, study_groups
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
    return {"verdicts": record["verdicts"], "trials": trials, "progress": progress}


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


def setup_table(folder: RunFolder) -> Table:
    data, environment = folder.read("data.json"), folder.read("environment.json")
    rows = [
        *((f"{split} images", count) for split, count in data.get("images", {}).items()),
        *(("note", note) for note in data.get("notes", ())),
        ("classes", ", ".join(data.get("classes", ()))),
        *((key, value) for key, value in environment.items() if key != "version"),
    ]
    return Table(("", ""), rows)
