"""One self-contained HTML page for a run or a study, or for a comparison of several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nas.common.files import write_atomically
from nas.reporting import candidates, sections
from nas.reporting.baseline import baseline_section
from nas.reporting.classes import classes_section, worst_mistakes
from nas.reporting.comparison import results_table, status, training_curves
from nas.reporting.flattery import flattery_warning
from nas.spaces.genotypes import stored_genotype
from nas.store.run_folder import RunFolder

_TEMPLATES = Environment(
    loader=PackageLoader("nas.reporting"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def write_report(folder: RunFolder, path: Path) -> None:
    """Works from whatever the run has written so far. People pass it on, so their images go to a page beside it."""
    title, mistakes = folder.path.resolve().name, worst_mistakes(folder)
    beside = mistakes_page(path)
    if mistakes:
        _write_page(beside, "mistakes.html", title=title, status="images of the test split", mistakes=mistakes)
    epochs, result = folder.epochs(), folder.read("result.json")
    genotypes = list(map(stored_genotype, epochs))
    _write_page(
        path,
        "run.html",
        title=title,
        status=f"{folder.config().data.name} · {status(folder)}",
        headline=sections.headline(result),
        warning=flattery_warning(result),
        study=sections.study(folder.read("study.json")),
        baseline=baseline_section(folder),
        classes=classes_section(folder),
        mistakes_page=beside.name if mistakes else None,
        trials=candidates.trials(folder),
        cells=sections.cells(folder.genotype(), genotypes),
        training=sections.training_charts(folder.metrics("train")),
        search=sections.search_charts(folder.metrics("search"), genotypes),
        weights=sections.weight_charts(epochs, genotypes[0]) if epochs else (),
        setup=sections.setup_table(folder),
        config=folder.config_file.read_text(encoding="utf-8"),
    )


def mistakes_page(report: Path) -> Path:
    return report.with_name("mistakes.html" if report.name == "report.html" else f"{report.stem}-mistakes.html")


def write_comparison(folders: Sequence[RunFolder], path: Path) -> None:
    content = {"results": results_table(folders), "training": training_curves(folders)}
    _write_page(path, "comparison.html", title="Comparison", status=f"{len(folders)} runs", **content)


def _write_page(path: Path, template: str, **content: Any) -> None:
    write_atomically(path, _TEMPLATES.get_template(template).render(content).encode(errors="replace"))
