"""`nas report`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nas.common.files import PathLike, Paths, as_paths, write_atomically, writing_output
from nas.errors import InputError
from nas.reporting.comparison import Comparison, compare
from nas.reporting.page import charts_of, mistakes_page, write_comparison, write_report
from nas.store.outputs import check_replaceable, output_file
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")

_TABLES: dict[str, Callable[[Comparison], str]] = {
    ".csv": lambda comparison: comparison.sheet().csv(),
    ".md": lambda comparison: comparison.table().markdown(),
    ".tex": lambda comparison: comparison.table().latex(),
}


def report(runs: Paths, *, out: PathLike | None = None, figures: PathLike | None = None) -> list[Path]:
    """Write one run's page; or for several, a comparison with a CSV beside it. Returns what it wrote.

    An `out` that ends in .csv, .md or .tex gets the table alone. The folder `figures` gets each chart as a PDF.
    """
    folders = _folders(runs)
    is_one = len(folders) == 1
    path = output_file(out or folders[0].path, "report.html") if is_one else output_file(out or ".", "comparison.html")
    if (suffix := path.suffix.lower()) not in (".html", *_TABLES):
        raise InputError(f"--out is {path}, but a report is written as .html, .csv, .md or .tex. End its name so.")
    files = [path, path.with_suffix(".csv")] if suffix == ".html" and not is_one else [path]
    if suffix == ".html":
        check_replaceable(mistakes_page(path) if is_one else files[1], "report")

    comparison = compare(folders)
    for warning in comparison.warnings if len(comparison.rows) > 1 or not is_one else ():
        log.warning(warning.removeprefix("† "))
    drawn = _write_figures(folders, comparison, Path(figures).expanduser()) if figures is not None else []
    with writing_output():
        if suffix == ".html":
            write_report(folders[0], path) if is_one else write_comparison(comparison, path)
        if table := _TABLES.get(files[-1].suffix.lower()):
            write_atomically(files[-1], table(comparison).encode(errors="replace"))
    return files + drawn


def report_rows(runs: Paths) -> list[dict[str, Any]]:
    return compare(_folders(runs)).records()


def _folders(runs: Paths) -> list[RunFolder]:
    if not (folders := [RunFolder.existing(run) for run in as_paths(runs)]):
        raise InputError("Give at least one run folder to report on.")
    return folders


def _write_figures(folders: list[RunFolder], comparison: Comparison, folder: Path) -> list[Path]:
    from nas.reporting.figures import figure_files, write_figure  # matplotlib is slow to import

    if not (files := figure_files(charts_of(folders, comparison), folder)):
        log.warning("There is no figure to draw yet, since no epoch has ended.")
    with writing_output("--figures"):
        for path, chart in files.items():
            write_figure(chart, path)
    return list(files)
