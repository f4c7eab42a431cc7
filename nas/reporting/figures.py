"""Charts as PDFs for a paper: of one column's width or of a page's, with real text in embedded fonts."""

import math
import re
from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nas.common.files import write_atomically
from nas.errors import printable
from nas.reporting.charts import Chart, Panels
from nas.store.outputs import check_replaceable

_COLUMN, _PAGE = 3.4, 7.0  # inches
_PANELS_IN_A_ROW = 5
_MARKERS, _DASHES = "osD^vP<>X", ("-", "--", "-.", ":")  # for print without colour
_STYLE = {
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.titlesize": 8,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,  # a name may hold dollar signs
}


def figure_files(charts: Sequence[Chart | Panels], folder: Path) -> dict[Path, Chart | Panels]:
    """Refuses if any would replace a file of the user's."""
    files: dict[Path, Chart | Panels] = {}
    for chart in charts:
        stem = re.sub(r"[^\w-]+", "_", chart.name).lower()[:100]
        paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.pdf" for number in count(1))
        files[path := next(path for path in paths if path not in files)] = chart
        check_replaceable(path, "figure", "--figures")
    return files


def write_figure(chart: Chart | Panels, path: Path) -> None:
    with style.context(["default", _STYLE]):
        figure, buffer = _panels_figure(chart) if isinstance(chart, Panels) else _chart_figure(chart), BytesIO()
        metadata = {"Creator": "nas report", "CreationDate": None}
        figure.savefig(buffer, format="pdf", bbox_inches="tight", pad_inches=0.02, metadata=metadata)
    write_atomically(path, buffer.getvalue())


def _chart_figure(chart: Chart) -> Figure:
    figure = Figure(figsize=(_COLUMN, 2.3), layout="constrained")
    axes = figure.subplots()
    drawn = _draw(axes, chart, chart.colours)
    axes.set(xlabel=printable(chart.across), ylabel=printable(chart.up))
    if chart.legend:
        columns = max(1, min(3, 48 // (6 + max(map(len, drawn)))))
        _legend(figure, drawn, loc="upper center", bbox_to_anchor=(0.55, 0), ncols=columns)
    return figure


def _panels_figure(panels: Panels) -> Figure:
    """Each row of α's panels is as long as fits. Those of β follow in a row of their own."""
    columns = min(_PANELS_IN_A_ROW, max(len(panels.charts), len(panels.beside)))
    rows, more = (math.ceil(len(charts) / columns) for charts in (panels.charts, panels.beside))
    figure = Figure(figsize=(_PAGE, 1.35 * rows + 1.9 * more), layout="constrained")
    grid, ops = figure.add_gridspec(rows + more, columns), dict[str, Artist]()
    for place, chart in [*enumerate(panels.charts), *enumerate(panels.beside, rows * columns)]:
        axes, is_beside = figure.add_subplot(grid[place]), place >= rows * columns
        drawn = _draw(axes, chart, chart.colours if is_beside else panels.colours)
        axes.set(title=printable(chart.name), ylabel=chart.up * (place % columns == 0))
        axes.set_xlabel(chart.across * (is_beside or place + columns >= len(panels.charts)))
        axes.tick_params(labelsize=6, labelleft=is_beside or place % columns == 0)
        if is_beside:
            _legend(axes, drawn, loc="upper center", bbox_to_anchor=(0.5, -0.45), fontsize=6, labelspacing=0.2)
        else:
            ops |= drawn
    _legend(figure, ops, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
    return figure


def _draw(axes: Axes, chart: Chart, colours: Mapping[str, str]) -> dict[str, Artist]:
    drawn: dict[str, Artist] = {}
    dashes, markers = (dict(zip(colours, cycle(kinds))) for kinds in (_DASHES, _MARKERS))
    for name, points in chart.dots.items():
        (drawn[name],) = axes.plot(*zip(*points, strict=True), markers[name], color=colours[name], ms=4, zorder=3)
        for place, low, high in chart.ranges(name):
            axes.plot([place, place], [low, high], color=colours[name], marker="_", markersize=4, linewidth=0.8)
    for name, points in chart.lines.items():
        look: dict[str, Any] = {"color": colours[name], "linestyle": dashes[name], "marker": "." * (len(points) == 1)}
        (drawn[name],) = axes.plot(*zip(*points, strict=True), **look)
        if chart.ranges(name):
            (places, means), deviations = np.array(points).T, np.array(chart.deviations[name])
            axes.fill_between(
                places, means - deviations, means + deviations, color=colours[name], alpha=0.15, linewidth=0
            )
    if chart.span:
        axes.update_datalim([(0, value) for value in chart.span])
    if not chart.dots:
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    return drawn


def _legend(owner: Figure | Axes, drawn: Mapping[str, Artist], **placement: Any) -> None:
    """The names are set afterwards, since some releases of matplotlib drop one that starts with an underscore."""
    legend = owner.legend(list(drawn.values()), ["-"] * len(drawn), **placement)
    for text, name in zip(legend.get_texts(), drawn, strict=True):
        text.set_text(printable(name))
