"""One self-contained HTML page for a run or a study, or for a comparison of several."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template

from nas.common.files import write_atomically
from nas.reporting import sections
from nas.reporting.charts import line_chart
from nas.reporting.tables import Table
from nas.store.run_folder import STAGES, RunFolder


def write_report(folder: RunFolder, path: Path) -> None:
    """Works from whatever the run has written so far."""
    epochs = folder.epochs()
    body = [
        sections.headline(folder.read("result.json")),
        sections.study_section(folder.read("study.json")),
        sections.cell_sections(folder, epochs),
        sections.training_section(folder.metrics("train")),
        sections.search_sections(folder.metrics("search"), epochs),
        sections.setup_section(folder),
    ]
    _write_page(path, folder.path.resolve().name, f"{folder.config().data.name} · {_status(folder)}", body)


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
    body = [sections.section("Results", table.html()), sections.section("Training, by epoch", sections.grid(charts))]
    _write_page(path, "Comparison", f"{len(folders)} runs", body)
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
            parts.append(f"{stage}: {len(lines)} of {getattr(config, stage).epochs} epochs{stopped}")
    return "; ".join(parts) or (
        "imported" if "imported_from" in folder.read("result.json") else "no epoch has ended yet"
    )


def _write_page(path: Path, title: str, status: str, body: list[str]) -> None:
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.substitute(title=escape(title), status=escape(status), body="\n".join(body))
    write_atomically(path, page.encode(errors="replace"))
