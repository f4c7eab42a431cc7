"""`nas render` and `nas kernels`."""

from collections.abc import Sequence
from pathlib import Path

from nas.common.files import PathLike, writing_output
from nas.reporting.diagram import render_cells
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.outputs import check_replaceable, output_file


def render(
    genotype: GenotypeSource, out: PathLike, format: str = "svg", *, highlight: Sequence[str] = ()
) -> list[Path]:
    """Draw the cells, blocks or choices into the folder `out`, as svg, png, pdf or dot. `highlight` names ops."""
    ops = [highlight] if isinstance(highlight, str) else highlight
    cells, folder = load_genotype(genotype), Path(out).expanduser()
    for kind in cells.graphs():
        check_replaceable(folder / f"{kind}.{format}", "diagram")
    return render_cells(cells, folder, format, ops)


def draw_kernels(out: PathLike, layout: str = "even") -> Path:
    """Draw the sample points of circular kernels of size 3, 5 and 7, as png, svg or pdf."""
    from nas.reporting.kernel_points import draw_kernel_points  # this one does need torch

    with writing_output():
        return draw_kernel_points(output_file(out, "kernel-points.png"), layout)
