"""One self-contained HTML page for a run or a study, or for a comparison of several."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nas.common.files import write_atomically
from nas.reporting import candidates, sections
from nas.reporting.baseline import baseline_section
from nas.reporting.charts import Chart, Panels
from nas.reporting.classes import classes_section, worst_mistakes
from nas.reporting.comparison import Comparison, compare
from nas.reporting.comparison_charts import cost_charts, curve_charts
from nas.reporting.flattery import flattery_warning
from nas.reporting.run_charts import search_charts, training_charts, weight_panels
from nas.reporting.summaries import status
from nas.reporting.svg import lay_out
from nas.spaces.genotypes import stored_genotype
from nas.store.run_folder import RunFolder

_TEMPLATES = Environment(
    loader=PackageLoader("nas.reporting"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.globals["lay_out"] = lay_out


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
        study=(study := sections.study(folder.read("study.json"))),
        comparison=_comparison_content(compare([folder])) if study else None,
        baseline=baseline_section(folder),
        classes=classes_section(folder),
        mistakes_page=beside.name if mistakes else None,
        trials=candidates.trials(folder),
        cells=sections.cells(folder.genotype(), genotypes),
        training=training_charts(folder.metrics("train")),
        search=search_charts(folder.metrics("search"), genotypes),
        weights=weight_panels(epochs, genotypes[0]) if epochs else (),
        setup=sections.setup_table(folder),
        config=folder.config_file.read_text(encoding="utf-8"),
    )


def mistakes_page(report: Path) -> Path:
    return report.with_name("mistakes.html" if report.name == "report.html" else f"{report.stem}-mistakes.html")


def write_comparison(comparison: Comparison, path: Path) -> None:
    runs = f"{sum(len(row.runs) for row in comparison.rows)} runs"
    _write_page(path, "comparison.html", title="Comparison", status=runs, comparison=_comparison_content(comparison))


def charts_of(folders: list[RunFolder], comparison: Comparison) -> list[Chart | Panels]:
    """Those of their page. A run's own cost and score are among them, though one dot makes no chart on a page."""
    content, folder = _comparison_content(comparison), folders[0]
    if len(folders) > 1 or folder.read("study.json"):
        study = sections.study(folder.read("study.json")) if len(folders) == 1 else None
        return [*content["costs"], *content["training"], *content["search"], *(study["progress"] if study else ())]
    genotypes = list(map(stored_genotype, epochs := folder.epochs()))
    return [
        *content["costs"],
        *(candidates.trials(folder) or {}).get("charts", ()),
        *training_charts(folder.metrics("train")),
        *search_charts(folder.metrics("search"), genotypes),
        *(weight_panels(epochs, genotypes[0]) if epochs else ()),
    ]


def _comparison_content(comparison: Comparison) -> dict[str, Any]:
    curves = {"training": list(curve_charts(comparison, "train")), "search": list(curve_charts(comparison, "search"))}
    return {"table": comparison.table(), "costs": list(cost_charts(comparison)), **curves}


def _write_page(path: Path, template: str, **content: Any) -> None:
    write_atomically(path, _TEMPLATES.get_template(template).render(content).encode(errors="replace"))
