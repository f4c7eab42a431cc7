"""`nas render`, `nas report` and `nas kernels`."""

from pathlib import Path

from nas.common.files import PathLike, Paths, as_paths, writing_output
from nas.errors import InputError
from nas.reporting.diagram import render_cells
from nas.reporting.page import write_comparison, write_report
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.run_folder import RunFolder, output_file


def render(genotype: GenotypeSource, out: PathLike, format: str = "svg") -> list[Path]:
    """Draw the cells, blocks or choices into the folder `out`, as svg, png, pdf or dot."""
    return render_cells(load_genotype(genotype), Path(out).expanduser(), format)


def report(runs: Paths, *, out: PathLike | None = None) -> list[Path]:
    """Write one run's page; or for several, a comparison with a CSV beside it. Returns what it wrote."""
    folders = [RunFolder.existing(run) for run in as_paths(runs)]
    if not folders:
        raise InputError("Give at least one run folder to report on.")
    path = (
        output_file(out or folders[0].path, "report.html")
        if len(folders) == 1
        else output_file(out or ".", "comparison.html")
    )
    page, table = path.with_suffix(".html"), path.with_suffix(".csv")
    with writing_output():
        if len(folders) == 1:
            write_report(folders[0], page)
            return [page]
        if table != path and table.is_file() and not table.read_bytes().startswith(b"run,data,seed,"):
            raise InputError(
                f"The comparison's table would replace {table}, which nas did not write. Choose another --out."
            )
        write_comparison(folders, page, table)
        return [page, table]


def draw_kernels(out: PathLike, layout: str = "even") -> Path:
    """Draw the sample points of circular kernels of size 3, 5 and 7, as png, svg or pdf."""
    from nas.reporting.kernel_points import draw_kernel_points  # this one does need torch

    with writing_output():
        return draw_kernel_points(output_file(out, "kernel-points.png"), layout)
