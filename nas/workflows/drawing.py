"""`nas render` and `nas report`, which need no torch."""

from pathlib import Path

from nas.errors import InputError
from nas.files import PathLike, writing_output
from nas.genotype import GenotypeSource, load_genotype
from nas.reporting.diagram import render_cells
from nas.reporting.page import write_comparison, write_report
from nas.run_folder import RunFolder


def render(genotype: GenotypeSource, out: PathLike, format: str = "svg") -> list[Path]:
    """Draw the two cells into the folder `out`, as svg, png, pdf or dot."""
    return render_cells(load_genotype(genotype), Path(out).expanduser(), format)


def report(*runs: PathLike, out: PathLike | None = None) -> list[Path]:
    """Write one run's page; or for several, a comparison with a CSV beside it. Returns what it wrote."""
    folders = [RunFolder.existing(run) for run in runs]
    if not folders:
        raise InputError("Give at least one run folder to report on.")
    default = folders[0].path / "report.html" if len(folders) == 1 else "comparison.html"
    path = Path(out or default).expanduser()
    if path.is_dir() or not path.suffix:
        path /= Path(default).name
    page, table = path.with_suffix(".html"), path.with_suffix(".csv")
    with writing_output():
        if len(folders) == 1:
            write_report(folders[0], page)
            return [page]
        write_comparison(folders, page, table)
        return [page, table]
