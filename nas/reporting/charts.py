"""Line charts as inline SVG. A page has some thirty, which matplotlib would take seconds to draw."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

Series = Mapping[str, Sequence[tuple[float, float]]]

_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#d62728", "#e377c2"),
    *("#7f7f7f", "#bcbd22", "#17becf", "#0b2a5b", "#f2c14e", "#006d5b", "#b0a0ff"),
)
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 12, 8, 22


def legend(names: Iterable[str]) -> str:
    entries = (f'<span><i style="background:{_colour(i)}"></i>{escape(name)}</span>' for i, name in enumerate(names))
    return f'<div class="legend">{"".join(entries)}</div>'


def line_chart(title: str, series: Series, small: bool = False, span: tuple[float, float] | None = None) -> str:
    """Values against epochs. Small charts share one legend, and may share the `span` of their values."""
    lines = {name: [point for point in points if math.isfinite(point[1])] for name, points in series.items() if points}
    if not any(lines.values()):
        return ""
    width, height = (250, 130) if small else (340, 200)
    epochs, values = zip(*(point for points in lines.values() for point in points), strict=True)
    last_epoch, ticks = max(*epochs, 1), _ticks(*(span or (min(values), max(values))))

    def x(epoch: float) -> str:
        return f"{_LEFT + (width - _LEFT - _RIGHT) * epoch / last_epoch:.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (height - _TOP - _BOTTOM) * (ticks[-1] - value) / (ticks[-1] - ticks[0]):.1f}"

    parts = [
        f'<path class="grid" d="M{x(0)} {y(tick)}H{x(last_epoch)}"/>'
        f'<text x="{_LEFT - 5}" y="{y(tick)}" dy="3" text-anchor="end">{tick:.5g}</text>'
        for tick in ticks
    ]
    parts += [
        f'<text x="{x(epoch)}" y="{height - 6}" text-anchor="middle">{epoch:g}</text>'
        for epoch in _ticks(0, last_epoch)
        if epoch <= last_epoch and epoch % 1 == 0
    ]
    for index, (name, points) in enumerate(lines.items()):
        # A repeated first point makes a lone value show as a dot.
        path = " ".join(f"{x(epoch)},{y(value)}" for epoch, value in [*points[:1], *points])
        style = f'stroke="{_colour(index)}" stroke-width="{5 if len(points) == 1 else 1.8}"'
        parts.append(f'<polyline points="{path}" {style}><title>{escape(name)}</title></polyline>')
    key = legend(lines) if len(lines) > 1 and not small else ""
    picture = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}{key}</figure>"


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _ticks(low: float, high: float) -> list[float]:
    """A few round values that enclose the range."""
    if high - low < 1e-9 * max(abs(high), 1):
        low, high = low - 0.5 * (low != 0), high + 0.5
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 4)
    return [round(i * step, 12) for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
