"""`nas render`, `nas report` and `nas kernels`."""

from collections.abc import Sequence
from pathlib import Path

from nas.common.files import PathLike, Paths, as_paths, write_atomically, writing_output
from nas.errors import InputError
from nas.reporting.comparison import results_table
from nas.reporting.diagram import render_cells
from nas.reporting.page import mistakes_page, write_comparison, write_report
from nas.reporting.tables import Table
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.outputs import check_replaceable, output_file
from nas.store.run_folder import RunFolder

_TABLE_FORMATS = {".csv": Table.csv, ".md": Table.text, ".tex": Table.latex}


def render(
    genotype: GenotypeSource, out: PathLike, format: str = "svg", *, highlight: Sequence[str] = ()
) -> list[Path]:
    """Draw the cells, blocks or choices into the folder `out`, as svg, png, pdf or dot. `highlight` names ops."""
    ops = [highlight] if isinstance(highlight, str) else highlight
    cells, folder = load_genotype(genotype), Path(out).expanduser()
    for kind in cells.graphs():
        check_replaceable(folder / f"{kind}.{format}", "diagram")
    return render_cells(cells, folder, format, ops)


def report(runs: Paths, *, out: PathLike | None = None) -> list[Path]:
    """Write one run's page; or for several, a comparison with a CSV beside it. Returns what it wrote.

    An `out` that ends in .csv, .md or .tex gets the table of results alone, in that format.
    """
    folders = [RunFolder.existing(run) for run in as_paths(runs)]
    if not folders:
        raise InputError("Give at least one run folder to report on.")
    path = (
        output_file(out or folders[0].path, "report.html")
        if len(folders) == 1
        else output_file(out or ".", "comparison.html")
    )
    if (suffix := path.suffix.lower()) not in (".html", *_TABLE_FORMATS):
        raise InputError(f"--out is {path}, but a report is written as .html, .csv, .md or .tex. End its name so.")
    with writing_output():
        if suffix != ".html":
            return [_write_table(folders, path)]
        if len(folders) == 1:
            check_replaceable(mistakes_page(path), "report")
            write_report(folders[0], path)
            return [path]
        check_replaceable(table := path.with_suffix(".csv"), "comparison")
        write_comparison(folders, path)
        return [path, _write_table(folders, table)]


def _write_table(folders: list[RunFolder], path: Path) -> Path:
    write_atomically(path, _TABLE_FORMATS[path.suffix.lower()](results_table(folders)).encode(errors="replace"))
    return path


def draw_kernels(out: PathLike, layout: str = "even") -> Path:
    """Draw the sample points of circular kernels of size 3, 5 and 7, as png, svg or pdf."""
    from nas.reporting.kernel_points import draw_kernel_points  # this one does need torch

    with writing_output():
        return draw_kernel_points(output_file(out, "kernel-points.png"), layout)
