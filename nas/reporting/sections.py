"""The parts of a run's page. Everything that a user wrote is escaped, or sits inside an image."""

import base64
import math
from collections import Counter
from html import escape
from typing import Any

from nas.errors import DrawingFailed
from nas.genotype import Genotype, load_genotype
from nas.genotype.cells import KINDS
from nas.reporting.charts import Series, legend, line_chart
from nas.reporting.diagram import cell_dot, draw_cell, op_family
from nas.reporting.flattery import flattery_warning
from nas.reporting.tables import Table, study_table
from nas.store.run_folder import RunFolder

Record = dict[str, Any]

_TITLES = {"normal": "Normal cell", "reduce": "Reduction cell"}


def section(title: str, *parts: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{''.join(parts)}</section>" if any(parts) else ""


def headline(result: Record) -> str:
    figures = {
        "top1": ("test top-1", "{:.2f}%"),
        "top5": ("test top-5", "{:.2f}%"),
        "balanced_top1": ("balanced accuracy", "{:.2f}%"),
        "macro_f1": ("macro F1", "{:.2f}%"),
        "val_top1": ("validation top-1", "{:.2f}%"),
        "parameters": ("parameters", "{:,}"),
        "macs": ("MACs", "{:,}"),
        "search_seconds": ("searching", "{:,.0f} s"),
        "train_seconds": ("training", "{:,.0f} s"),
        "skipped_images": ("unreadable images", "{:,}"),
    }
    cards = [
        f"<div><b>{form.format(result[key])}</b>{label}</div>"
        for key, (label, form) in figures.items()
        if result.get(key)
    ]
    warning = flattery_warning(result)
    return f'<div class="cards">{"".join(cards)}</div>' + (section("Warning", escape(warning)) if warning else "")


def study_section(study: Record) -> str:
    if not study.get("groups"):
        return ""
    rows = [
        (group["name"], trial["run"], trial["seed"], group["split"], trial["top1"], trial["parameters"], trial["macs"])
        for group in study["groups"]
        for trial in group["trials"]
    ]
    verdicts = (f"<p>{escape(verdict)}</p>" for verdict in study["verdicts"])
    trials = Table(("cells", "run", "seed", "scored on", "top-1 (%)", "parameters", "MACs"), rows)
    return section("Study", study_table(study).html(), *verdicts, trials.html())


def cell_sections(folder: RunFolder, epochs: list[Record]) -> str:
    """The run's cells, and a slider through the search's."""
    try:
        return _drawn_cells(folder, epochs)
    except DrawingFailed as error:
        text = load_genotype(folder.genotype_file).to_json() if folder.genotype_file.exists() else ""
        return section("Cells", f"<p>{escape(str(error))}</p><pre>{escape(text)}</pre>")


def _drawn_cells(folder: RunFolder, epochs: list[Record]) -> str:
    """Each distinct cell is drawn once."""
    pictures: dict[str, str] = {}

    def picture(genotype: Genotype, kind: str) -> str:
        if (dot := cell_dot(genotype, kind)) not in pictures:
            pictures[dot] = base64.b64encode(draw_cell(genotype, kind, "svg")).decode()
        return pictures[dot]

    def pair(genotype: Genotype, prefix: str) -> str:
        figures = (
            f'<figure><figcaption>{title}</figcaption><img id="{prefix}-{kind}" alt="{title}" '
            f'src="data:image/svg+xml;base64,{picture(genotype, kind)}"></figure>'
            for kind, title in _TITLES.items()
        )
        return f'<div class="pair">{"".join(figures)}</div>'

    final = (
        section("Cells", pair(load_genotype(folder.genotype_file), "final")) if folder.genotype_file.exists() else ""
    )
    if not epochs:
        return final
    genotypes, last = [Genotype.from_dict(epoch) for epoch in epochs], len(epochs) - 1
    drawn = [[picture(genotype, kind) for kind in KINDS] for genotype in genotypes]
    distinct = list(pictures.values())
    frames = [[distinct.index(cell) for cell in cells] for cells in drawn]
    slider = (
        f'<label>After epoch <output id="epoch">{last}</output> <input id="slider" type="range" min="0" '
        f'max="{last}" value="{last}" data-frames="{frames}" '
        f'data-pictures="{" ".join(distinct)}"></label>'
    )
    return final + section("The cell at each epoch", slider, pair(genotypes[-1], "epoch"))


def search_sections(metrics: list[Record], epochs: list[Record]) -> str:
    charts = [
        line_chart("Loss", _curves(metrics, training="loss", held_out="val_loss")),
        line_chart("Top-1 (%)", _curves(metrics, training="train_top1", held_out="val_top1")),
        line_chart("Share of each op family in the cells", _family_shares(epochs)),
        line_chart("Skip connections in the normal cell", _curves(metrics, skips="skips")),
        line_chart("Mean entropy of softmax(α), in nats", _curves(metrics, entropy="entropy")),
        line_chart("Largest Hessian eigenvalue", _curves(metrics, reading="eigenvalue", average="eigenvalue_average")),
    ]
    by_edge = (section(f"softmax(α) by edge: {_TITLES[kind].lower()}", _edge_charts(epochs, kind)) for kind in KINDS)
    return section("Search, by epoch", grid(charts)) + "".join(by_edge)


def training_section(metrics: list[Record]) -> str:
    charts = [
        line_chart("Loss", _curves(metrics, training="loss", validation="val_loss", test="test_loss")),
        line_chart("Top-1 (%)", _curves(metrics, training="train_top1", validation="val_top1", test="test_top1")),
        line_chart("Learning rate", _curves(metrics, rate="lr")),
    ]
    return section("Training, by epoch", grid(charts))


def setup_section(folder: RunFolder) -> str:
    data, environment = folder.read("data.json"), folder.read("environment.json")
    rows = [
        *((f"{split} images", count) for split, count in data.get("images", {}).items()),
        *(("note", note) for note in data.get("notes", ())),
        ("classes", ", ".join(data.get("classes", ()))),
        *((key, value) for key, value in environment.items() if key != "version"),
    ]
    config = f"<pre>{escape(folder.config_file.read_text(encoding='utf-8'))}</pre>"
    return section(
        "Setup", Table(("", ""), rows).html(), f"<details><summary>Resolved config</summary>{config}</details>"
    )


def grid(charts: list[str], style: str = "charts") -> str:
    return f'<div class="{style}">{"".join(charts)}</div>' if any(charts) else ""


def _curves(metrics: list[Record], **keys: str) -> Series:
    return {name.replace("_", "-"): [(m["epoch"], m[key]) for m in metrics if key in m] for name, key in keys.items()}


def _family_shares(epochs: list[Record]) -> Series:
    counts = [Counter(op_family(op) for kind in KINDS for op, _ in epoch[kind]) for epoch in epochs]
    families = sorted({family for count in counts for family in count})
    return {family: [(i, count[family] / count.total()) for i, count in enumerate(counts)] for family in families}


def _edge_charts(epochs: list[Record], kind: str) -> str:
    if not epochs:
        return ""
    ops, nodes = epochs[0]["ops"], len(epochs[0][kind]) // 2
    weights = [[_softmax(row) for row in epoch["alpha"][kind]] for epoch in epochs]
    values = [value for epoch in weights for row in epoch for value in row]
    names = ["c_{k-2}", "c_{k-1}", *map(str, range(nodes))]  # as in the diagrams
    titles = [f"{names[source]} → {node}" for node in range(nodes) for source in range(node + 2)]
    charts = [
        line_chart(
            title,
            {op: [(i, epoch[edge][column]) for i, epoch in enumerate(weights)] for column, op in enumerate(ops)},
            small=True,
            span=(min(values), max(values)),
        )
        for edge, title in enumerate(titles)
    ]
    return legend(ops) + grid(charts, "edges")


def _softmax(row: list[float]) -> list[float]:
    powers = [math.exp(value - max(row)) for value in row]
    return [power / sum(powers) for power in powers]
