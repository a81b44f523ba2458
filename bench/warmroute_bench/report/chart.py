"""Lays out a line chart, which chart.svg draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmroute_bench.report.curves import Curves, Figure

# Mid tones, which show on white and on near black. Dashes tell the lines apart without colour.
_OURS = "#e8590c", ""
_COLOURS = "#3b82d6", "#2a9d68", "#a566d9", "#b08900", "#d6558f", "#1c9aa8", "#868e96", "#a9744f"
_DASHES = "7 3", "2 3", "", "9 3 2 3"
_LEFT, _TOP, _BOTTOM, _LINE = 56, 34, 44, 16
_CHARACTER_WIDTH = 7.5


class Mark(NamedTuple):
    x: float
    y: float
    text: str


class Line(NamedTuple):
    name: Mark  # At the line's end, in place of a legend.
    colour: str
    dashes: str
    width: float
    points: list[Mark]


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    axis: str
    width: int
    height: int
    left: int
    right: float
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    lines: list[Line]
    target: Mark | None


def lay_out(
    curves: Curves,
    title: str,
    figure: Figure,
    *,
    log: bool = False,
    target: float | None = None,
    size: tuple[int, int] = (560, 320),
) -> Chart | None:
    """None if no run has the figure."""
    series = {policy: curves.points(policy, figure) for policy in curves.policies}
    series = {policy: points for policy, points in series.items() if points}
    if not series:
        return None
    width, height = size[0], max(size[1], _TOP + _BOTTOM + _LINE * len(series))
    right = width - min(34 + _CHARACTER_WIDTH * max(map(len, series)), width / 2)
    bottom, loads = height - _BOTTOM, curves.loads
    values = [y for points in series.values() for _, y in points] + ([target] if target else [])
    ticks = _log_ticks(values) if log else _ticks(max(values))
    warp: Callable[[float], float] = (lambda y: math.log(max(y, ticks[0]))) if log else float

    def x_of(load: float) -> float:
        return _between(load, loads[0], loads[-1], _LEFT + 12, right - 4)

    def y_of(value: float) -> float:
        return _between(warp(value), warp(ticks[0]), warp(ticks[-1]), bottom, _TOP)

    ends = _spread([y_of(points[-1][1]) for points in series.values()], bottom)
    others = [policy for policy in curves.policies if policy != "warmroute"]
    lines: list[Line] = []
    for (policy, points), end in zip(series.items(), ends, strict=True):
        marks = [Mark(x_of(x), y_of(y), f"{policy} at {x:g}: {_number(y)}") for x, y in points]
        name = Mark(right + 24, end, policy)
        if policy in others:
            at = others.index(policy)
            style = _COLOURS[at % len(_COLOURS)], _DASHES[at % len(_DASHES)]
            lines.insert(0, Line(name, *style, 1.6, marks))
        else:
            lines.append(Line(name, *_OURS, 3, marks))
    return Chart(
        title,
        curves.axis if loads[-1] else "Recorded arrivals",
        width,
        height,
        _LEFT,
        right,
        _thin([Mark(x_of(load), bottom, f"{load:g}") for load in loads if load]),
        [Mark(_LEFT, y_of(tick), _number(tick)) for tick in ticks],
        lines,
        Mark(_LEFT, y_of(target), "target") if target else None,
    )


def _between(value: float, low: float, high: float, start: float, end: float) -> float:
    share = (value - low) / (high - low) if high > low else 0.5
    return round(start + share * (end - start), 1)


def _ticks(highest: float) -> list[float]:
    highest = highest if highest > 0 else 1
    unit = 10 ** math.floor(math.log10(highest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= highest)
    return [step * at for at in range(math.ceil(highest / step) + 1)]


def _log_ticks(values: Sequence[float]) -> list[float]:
    powers = [math.log10(max(value, 1e-3)) for value in values]
    low = math.floor(min(powers))
    return [10.0**power for power in range(low, max(math.ceil(max(powers)), low + 1) + 1)]


def _spread(heights: list[float], lowest: float) -> list[float]:
    """Move labels apart, keeping their order."""
    order = sorted(range(len(heights)), key=heights.__getitem__)
    free = -math.inf
    for at in order:
        heights[at] = max(heights[at], free)
        free = heights[at] + _LINE
    for at in reversed(order):
        heights[at] = min(heights[at], lowest)
        lowest = heights[at] - _LINE
    return heights


def _thin(ticks: list[Mark]) -> list[Mark]:
    """Drop labels that would run into the one before."""
    kept = ticks[:1]
    for tick in ticks[1:]:
        if tick.x - kept[-1].x > _CHARACTER_WIDTH * (len(tick.text) + 1):
            kept.append(tick)
    return kept


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
