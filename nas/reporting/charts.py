"""What a chart shows. `svg.py` lays it out for a page, and `figures.py` draws it for a paper."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

Series = Mapping[str, Sequence[tuple[float, float]]]

_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#d62728", "#e377c2"),
    *("#7f7f7f", "#bcbd22", "#17becf", "#0b2a5b", "#f2c14e", "#006d5b", "#b0a0ff"),
)


@dataclass(frozen=True)
class Chart:
    name: str  # of its figure's file
    across: str
    up: str
    lines: Series
    dots: Series = field(default_factory=dict)  # without any, `across` is a count from 0
    deviations: Mapping[str, Sequence[float]] = field(default_factory=dict)  # of each point of a line or of dots
    span: tuple[float, float] | None = None  # of the values, if it shares that with others
    among: Sequence[str] = ()  # the names in all the charts that it goes with, so that each keeps its colour

    @property
    def colours(self) -> dict[str, str]:
        return colours_of(self.among or [*self.dots, *self.lines])

    @property
    def legend(self) -> dict[str, str]:
        names = [*self.dots, *self.lines] if len(self.colours) > 1 else []
        return {name: self.colours[name] for name in names}

    def ranges(self, name: str) -> list[tuple[float, float, float]]:
        """Each point's place, and its value less and plus its deviation."""
        points = zip({**self.lines, **self.dots}[name], self.deviations.get(name, ()), strict=False)
        return [(place, value - deviation, value + deviation) for (place, value), deviation in points if deviation]


@dataclass(frozen=True)
class Panels:
    """Small charts with one legend. Each one's `name` is its heading."""

    name: str
    title: str
    colours: Mapping[str, str]
    charts: list[Chart]
    beside: list[Chart]  # these have legends of their own


def colours_of(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(_COLOURS)))


def line_chart(name: str, up: str, series: Series, across: str = "epoch") -> list[Chart]:
    """One chart, or none if there is nothing to draw."""
    lines = {label: [point for point in points if math.isfinite(point[1])] for label, points in series.items()}
    lines = {label: points for label, points in lines.items() if points}
    return [Chart(name, across, up, lines)] if lines else []
