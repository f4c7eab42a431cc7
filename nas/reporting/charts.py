"""The geometry of charts, for inline SVG. A page has some thirty, which matplotlib would take seconds to draw."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

Series = Mapping[str, Sequence[tuple[float, float]]]

_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#d62728", "#e377c2"),
    *("#7f7f7f", "#bcbd22", "#17becf", "#0b2a5b", "#f2c14e", "#006d5b", "#b0a0ff"),
)
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 12, 8, 22


class Tick(NamedTuple):
    place: float
    label: str


class Line(NamedTuple):
    name: str
    colour: str
    points: str
    thickness: float


class Dot(NamedTuple):
    name: str
    colour: str
    x: float
    y: float


class Chart(NamedTuple):
    title: str
    width: int
    height: int
    left: int
    right: int
    value_ticks: list[Tick]
    bottom_ticks: list[Tick]
    lines: list[Line]
    dots: list[Dot]
    legend: Mapping[str, str]


def colours_of(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(_COLOURS)))


def line_chart(
    title: str, series: Series, shared_colours: Mapping[str, str] | None = None, span: tuple[float, float] | None = None
) -> Chart | None:
    """Values against a count from 0. Charts that share their colours are small, and may share their `span`."""
    lines = {name: [point for point in points if math.isfinite(point[1])] for name, points in series.items() if points}
    if not any(lines.values()):
        return None
    counts, values = zip(*(point for points in lines.values() for point in points), strict=True)
    last = max(*counts, 1)
    across = _Axis(0, last, [tick for tick in _ticks(0, last) if tick <= last and tick % 1 == 0])
    return _chart(title, lines, {}, across, _Axis.around(span or values), shared_colours)


def scatter_chart(title: str, dots: Series, lines: Series) -> Chart | None:
    if not (points := [point for points in dots.values() for point in points]):
        return None
    across, up = map(_Axis.around, zip(*points, strict=True))
    return _chart(title, lines, {name: points for name, points in dots.items() if points}, across, up)


class _Axis(NamedTuple):
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def around(cls, values: Sequence[float]) -> "_Axis":
        ticks = _ticks(min(values), max(values))
        return cls(ticks[0], ticks[-1], ticks)

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def _chart(
    title: str, lines: Series, dots: Series, across: _Axis, up: _Axis, shared_colours: Mapping[str, str] | None = None
) -> Chart:
    width, height = (250, 130) if shared_colours else (340, 200)
    colours = shared_colours or colours_of([*dots, *lines])

    def x(value: float) -> float:
        return round(_LEFT + (width - _LEFT - _RIGHT) * across.share(value), 1)

    def y(value: float) -> float:
        return round(_TOP + (height - _TOP - _BOTTOM) * (1 - up.share(value)), 1)

    def line(name: str, points: Sequence[tuple[float, float]]) -> Line:
        # A repeated first point makes a lone value show as a dot.
        path = " ".join(f"{x(place)},{y(value)}" for place, value in [*points[:1], *points])
        return Line(name, colours[name], path, 5 if len(points) == 1 else 1.8)

    return Chart(
        *(title, width, height, _LEFT, width - _RIGHT),
        value_ticks=[Tick(y(tick), f"{tick:.5g}") for tick in up.ticks],
        bottom_ticks=[Tick(x(tick), f"{tick:g}") for tick in across.ticks],
        lines=[line(name, points) for name, points in lines.items()],
        dots=[Dot(name, colours[name], x(place), y(value)) for name, points in dots.items() for place, value in points],
        legend=colours if len(colours) > 1 and not shared_colours else {},
    )


def _ticks(low: float, high: float) -> list[float]:
    """A few round values that enclose the range."""
    if high - low < 1e-9 * max(abs(high), 1):
        low, high = low - 0.5 * (low != 0), high + 0.5
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 4)
    return [round(i * step, 12) for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
