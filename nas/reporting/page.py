"""One self-contained HTML page for a run or a study, or for a comparison of several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nas.common.files import write_atomically
from nas.config import STAGES
from nas.reporting import candidates, sections
from nas.reporting.baseline import baseline_section
from nas.reporting.charts import line_chart
from nas.reporting.classes import classes_section
from nas.reporting.flattery import flattery_warning
from nas.reporting.tables import Table
from nas.spaces.genotypes import stored_genotype
from nas.store.run_folder import RunFolder

_TEMPLATES = Environment(
    loader=PackageLoader("nas.reporting"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def write_report(folder: RunFolder, path: Path) -> None:
    """Works from whatever the run has written so far."""
    epochs, result = folder.epochs(), folder.read("result.json")
    genotypes = list(map(stored_genotype, epochs))
    _write_page(
        path,
        "run.html",
        title=folder.path.resolve().name,
        status=f"{folder.config().data.name} · {_status(folder)}",
        headline=sections.headline(result),
        warning=flattery_warning(result),
        study=sections.study(folder.read("study.json")),
        baseline=baseline_section(folder),
        classes=classes_section(folder),
        trials=candidates.trials(folder),
        cells=sections.cells(folder.genotype(), genotypes),
        training=sections.training_charts(folder.metrics("train")),
        search=sections.search_charts(folder.metrics("search"), genotypes),
        weights=sections.weight_charts(epochs, genotypes[0]) if epochs else (),
        setup=sections.setup_table(folder),
        config=folder.config_file.read_text(encoding="utf-8"),
    )


def write_comparison(folders: Sequence[RunFolder], path: Path, csv_path: Path) -> None:
    keys = ("top1", "top1_std", "top5", "val_top1", "parameters", "macs", "search_seconds", "train_seconds")
    names, rows = distinct_names(folders), []
    for name, folder in zip(names, folders, strict=True):
        config, result = folder.config(), folder.read("result.json")
        rows.append((name, config.data.name, config.seed, _status(folder), *(result.get(key) for key in keys)))
    table = Table(("run", "data", "seed", "progress", *keys), rows)
    charts = [
        line_chart(
            title,
            {
                name: [(line["epoch"], line[key]) for line in folder.metrics("train") if key in line]
                for name, folder in zip(names, folders, strict=True)
            },
        )
        for key, title in (
            ("loss", "Training loss"),
            ("val_top1", "Validation top-1 (%)"),
            ("test_top1", "Test top-1 (%)"),
        )
    ]
    status = f"{len(folders)} runs"
    _write_page(path, "comparison.html", title="Comparison", status=status, results=table, training=charts)
    write_atomically(csv_path, table.csv().encode(errors="replace"))


def distinct_names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]


def _status(folder: RunFolder) -> str:
    if study := folder.read("study.json"):
        return "study, finished" if study["finished"] else "study, under way"
    config, parts = folder.config(), []
    for stage in STAGES:
        if lines := folder.metrics(stage):
            stopped = ", stopped early" if lines[-1].get("stopped") else ""
            parts.append(f"{stage}: {len(lines)} of {config.settings_of(stage).epochs} epochs{stopped}")
        if stage == "search" and (ledger := folder.ledger()).has_begun:
            scored = sum(bool(candidate.outcomes) for candidate in ledger.candidates)
            parts.append(f"{config.search.strategy}: {scored} candidate(s) tried{', so far' * (not ledger.finished)}")
    return "; ".join(parts) or (
        "imported" if "imported_from" in folder.read("result.json") else "no epoch has ended yet"
    )


def _write_page(path: Path, template: str, **content: Any) -> None:
    write_atomically(path, _TEMPLATES.get_template(template).render(content).encode(errors="replace"))
