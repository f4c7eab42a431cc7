"""The geometry of charts, for inline SVG. A page has some thirty, which matplotlib would take seconds to draw."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nas.reporting.charts import Chart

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


class Drawing(NamedTuple):
    width: int
    height: int
    left: int
    right: int
    value_ticks: list[Tick]
    bottom_ticks: list[Tick]
    lines: list[Line]
    dots: list[Dot]
    ranges: list[Line]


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


def lay_out(chart: Chart, colours: Mapping[str, str], is_small: bool) -> Drawing:
    width, height = (250, 130) if is_small else (340, 200)
    ranges = [(name, *each) for name in chart.dots for each in chart.ranges(name)]
    places, values = zip(*(point for points in (chart.dots or chart.lines).values() for point in points), strict=True)
    up = _Axis.around(chart.span or [*values, *(end for _, _, *ends in ranges for end in ends)])
    across = _Axis.around(places) if chart.dots else _count_axis(max(*places, 1))

    def x(value: float) -> float:
        return round(_LEFT + (width - _LEFT - _RIGHT) * across.share(value), 1)

    def y(value: float) -> float:
        return round(_TOP + (height - _TOP - _BOTTOM) * (1 - up.share(value)), 1)

    def line(name: str, points: Sequence[tuple[float, float]]) -> Line:
        # A repeated first point makes a lone value show as a dot.
        path = " ".join(f"{x(place)},{y(value)}" for place, value in [*points[:1], *points])
        return Line(name, colours[name], path, 5 if len(points) == 1 else 1.8)

    return Drawing(
        *(width, height, _LEFT, width - _RIGHT),
        value_ticks=[Tick(y(tick), f"{tick:.5g}") for tick in up.ticks],
        bottom_ticks=[Tick(x(tick), f"{tick:g}") for tick in across.ticks],
        lines=[line(name, points) for name, points in chart.lines.items()],
        dots=[Dot(name, colours[name], x(at), y(value)) for name, points in chart.dots.items() for at, value in points],
        ranges=[line(name, [(place, low), (place, high)]) for name, place, low, high in ranges],
    )


def _count_axis(last: float) -> _Axis:
    return _Axis(0, last, [tick for tick in _ticks(0, last) if tick <= last and tick % 1 == 0])


def _ticks(low: float, high: float) -> list[float]:
    """A few round values that enclose the range."""
    if high - low < 1e-9 * max(abs(high), 1):
        low, high = low - 0.5 * (low != 0), high + 0.5
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 4)
    return [round(i * step, 12) for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
