"""A picture of where circular kernels sample, drawn from the points that the layer uses."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from nas.common.files import write_atomically
from nas.errors import InputError
from nas.layers import sample_points

SUFFIXES = (".png", ".svg", ".pdf")
CIRCULAR_COLOUR, SQUARE_COLOUR = "#c62828", "#78838c"


def draw_kernel_points(path: Path, layout: str = "even", sizes: Sequence[int] = (3, 5, 7)) -> Path:
    """Write the picture to `path`, in the format that its suffix names."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell a picture format from {path}. End it with one of {', '.join(SUFFIXES)}.")
    picture = io.BytesIO()
    kernel_points_figure(layout, sizes).savefig(
        picture, format=suffix[1:], dpi=130, metadata={"Creator": "nas kernels"}
    )
    write_atomically(path, picture.getvalue())
    return path


def kernel_points_figure(layout: str, sizes: Sequence[int]) -> Figure:
    """One panel per size, all at one scale."""
    if not sizes:
        raise InputError("Give at least one kernel size to draw, such as 3.")
    points = [sample_points(size, layout).tolist() for size in sizes]
    figure = Figure(figsize=(max(5, 3 * len(sizes)), 3.7), layout="constrained")
    panels = figure.subplots(1, len(sizes), squeeze=False)[0]
    reach = max(sizes) / 2 + 0.1
    for panel, size, kernel in zip(panels, sizes, points, strict=True):
        _draw_kernel(panel, size, kernel, layout)
        panel.set(xlim=(-reach, reach), ylim=(reach, -reach), aspect="equal", title=f"{size}×{size}")
        panel.set_axis_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_kernel(panel: Axes, size: int, points: list[list[float]], layout: str) -> None:
    radius = size // 2
    borders = [line - size / 2 for line in range(size + 1)]
    panel.hlines(borders, borders[0], borders[-1], color="#dde1e4", linewidth=0.8, zorder=0)
    panel.vlines(borders, borders[0], borders[-1], color="#dde1e4", linewidth=0.8, zorder=0)
    for ring in range(1, radius + 1):
        panel.add_patch(Circle((0, 0), ring, fill=False, color=CIRCULAR_COLOUR, linewidth=0.8, alpha=0.5))
    taps = [(y, x) for y in range(-radius, radius + 1) for x in range(-radius, radius + 1)]
    for (tap_y, tap_x), (y, x) in zip(taps, points, strict=True):
        panel.plot([tap_x, x], [tap_y, y], color=SQUARE_COLOUR, linewidth=0.7, zorder=1)
    tap_ys, tap_xs = zip(*taps, strict=True)
    ys, xs = zip(*points, strict=True)
    panel.scatter(tap_xs, tap_ys, 42, "white", marker="s", edgecolors=SQUARE_COLOUR, label="square kernel")
    panel.scatter(xs, ys, 18, CIRCULAR_COLOUR, zorder=3, label=f"circular kernel ({layout} layout)")
