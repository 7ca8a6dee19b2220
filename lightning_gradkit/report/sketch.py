"""Small charts as SVG, for the live view. One takes a millisecond, where matplotlib takes hundreds."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from . import names
from .episodes import COLORS, Episode

_MOST_BINS = 200
_WIDTH = 460
_HEIGHT = 210
_LEFT = 52
_RIGHT = _WIDTH - 18
_TOP = 8
_BOTTOM = _HEIGHT - 22
_LARGEST = 1e100
_MOST_MARKERS = 25
_LINE_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31"]
MOST_TRACES = len(_LINE_COLORS)

Point = tuple[int, float]


class Trace:
    """A series in bounded memory: the lowest and the highest point of bins that widen as it grows."""

    def __init__(self) -> None:
        self.latest = math.nan
        self._bins: dict[int, tuple[Point, Point]] = {}
        self._width = 1

    def add(self, step: int, value: float) -> None:
        self.latest = value
        if math.isfinite(value):
            self._put((step, min(max(value, -_LARGEST), _LARGEST)))
        while len(self._bins) > _MOST_BINS:
            points = self.points()
            self._bins = {}
            self._width *= 2
            for point in points:
                self._put(point)

    def points(self) -> list[Point]:
        return sorted({point for pair in self._bins.values() for point in pair})

    def _put(self, point: Point) -> None:
        place = point[0] // self._width
        low, high = self._bins.get(place, (point, point))
        self._bins[place] = (point if point[1] < low[1] else low, point if point[1] > high[1] else high)


def chart(title: str, traces: Mapping[str, Trace], steps: tuple[int, int], episodes: Sequence[Episode]) -> str:
    """A titled chart over ``steps``, with each trace's latest value in its legend."""
    series = [trace.points() for trace in traces.values()]
    scale = _Scale([value for points in series for _, value in points])
    first = steps[0]
    last = max(steps[1], steps[0] + 1)

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (step - first) / (last - first)

    shapes = []
    for value in scale.ticks():
        y = scale.y(value)
        shapes.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#e1e6ea"/>')
        shapes.append(f'<text x="{_LEFT - 5}" y="{y + 4:.1f}" text-anchor="end">{value:.6g}</text>')
    for step in filter(float.is_integer, _round_numbers(first, last)):
        shapes.append(f'<text x="{x(step):.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{step:,.0f}</text>')
    for episode in episodes:
        place = f'x="{x(episode.first):.1f}" width="{max(x(episode.last) - x(episode.first), 1.5):.1f}"'
        color = COLORS.get(episode.kind, "#7f7f00")
        shapes.append(f'<rect {place} y="{_TOP}" height="{_BOTTOM - _TOP}" fill="{color}" opacity="0.4"/>')
    legend = []
    for label, trace, points, color in zip(names.labels(traces), traces.values(), series, _LINE_COLORS, strict=False):
        corners = [(f"{x(step):.1f}", f"{scale.y(value):.1f}") for step, value in points]
        path = " ".join(map(",".join, corners))
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="1.4"/>')
        if len(points) <= _MOST_MARKERS:
            shapes += [f'<circle cx="{left}" cy="{top}" r="2.2" fill="{color}"/>' for left, top in corners]
        legend.append(f'<span style="color:{color};white-space:nowrap">{escape(label)} {trace.latest:.4g}</span>')
    return (
        f'<div style="flex:1 1 320px;max-width:{_WIDTH + 100}px"><b>{escape(title)}</b>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" style="width:100%;display:block" font-size="11" fill="#5a6770">'
        f"{''.join(shapes)}</svg>{' &nbsp; '.join(legend)}</div>"
    )


class _Scale:
    """Logarithmic where the values are positive and span more than a factor of 20."""

    def __init__(self, values: Sequence[float]) -> None:
        low = min(values, default=0.0)
        high = max(values, default=1.0)
        self._is_log = low > 0 and high > 20 * low
        margin = 0.0 if high - low > abs(high) * 1e-5 + 1 / _LARGEST else abs(high) / 10 + 0.1
        self._low = self._position(low) - margin
        self._high = self._position(high) + margin

    def y(self, value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (self._position(value) - self._low) / (self._high - self._low)

    def ticks(self) -> list[float]:
        if not self._is_log:
            return _round_numbers(self._low, self._high)
        powers = range(math.ceil(self._low), math.floor(self._high) + 1)
        if len(powers) > 2:
            return [10.0**power for power in powers[:: len(powers) // 6 + 1]]
        values = [digit * 10.0**power for power in range(powers.start - 1, powers.stop) for digit in (1, 3)]
        return [value for value in values if value > 0 and self._low <= math.log10(value) <= self._high]

    def _position(self, value: float) -> float:
        return math.log10(value) if self._is_log else value


def _round_numbers(low: float, high: float) -> list[float]:
    """Two to six evenly spaced round numbers between the two."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(digit * power for digit in (1, 2, 5, 10, 20) if digit * power >= rough)
    return [multiple * gap for multiple in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
