"""The geometry of charts: data in, positions out. The templates draw them as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from qatforge.rendering import units
from qatforge.report import Point

WIDTH, HEIGHT = 480, 220
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 20, 12, HEIGHT - 28
MAX_POINTS = 240
"""A longer curve is averaged in runs, since no more can be seen."""

Label = Callable[[float], str]


@dataclass(frozen=True)
class Axis:
    """Maps values onto the pixels from `start` to `end`. The outer ticks are its limits."""

    ticks: Sequence[float]
    start: float
    end: float
    label: Label
    logarithmic: bool = False

    def position(self, value: float) -> float:
        scale = math.log10 if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(self.start + (self.end - self.start) * (scale(value) - low) / (high - low), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    points: Sequence[tuple[float, float]]

    @property
    def positions(self) -> list[tuple[float, float]]:
        return [(self.x.position(x), self.y.position(y)) for x, y in self.points]


def _plain(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def _linear_ticks(values: Sequence[float], smallest_gap: float = 0) -> list[float]:
    """About five round numbers that span the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5, smallest_gap, abs(high) / 500) or 1
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def _value_axis(values: Sequence[float], label: Label = _plain, *, zero: bool = True) -> Axis:
    """Logarithmic where a linear axis would flatten most of the values."""
    if min(values) <= 0 or max(values) < 30 * min(values):
        return Axis(_linear_ticks([0, *values] if zero else values), BOTTOM, TOP, label)
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    stride = math.ceil((high - low) / 5)
    ticks = [10.0**power for power in range(low, high + stride, stride)]
    return Axis(ticks, BOTTOM, TOP, label, logarithmic=True)


def _count_axis(values: Sequence[float], label: Label = _plain) -> Axis:
    return Axis(_linear_ticks([0, *values], smallest_gap=1), LEFT, RIGHT, label)


def size_chart(title: str, points: Sequence[tuple[float, float]], *, shares: bool) -> Chart:
    """Quality against bytes. With `shares`, quality is written in per cent."""
    sizes, values = zip(*points, strict=True)
    label = (lambda share: f"{100 * share:.4g}%") if shares else _plain
    return Chart(
        title, _count_axis(sizes, units.size), _value_axis(values, label, zero=False), points
    )


def training_charts(curve: Sequence[Point]) -> list[Chart]:
    series = {
        "Training loss": _averaged([(point.step, point.loss) for point in curve]),
        "KL from float, at each checkpoint": _averaged([(point.step, point.kl) for point in curve]),
    }
    steps = _count_axis([point.step for point in curve])
    return [
        Chart(title, steps, _value_axis([value for _, value in points]), points)
        for title, points in series.items()
        if points
    ]


def _averaged(points: Sequence[tuple[int, float | None]]) -> list[tuple[float, float]]:
    finite = [(step, value) for step, value in points if value is not None and math.isfinite(value)]
    length = max(1, math.ceil(len(finite) / MAX_POINTS))
    runs = (finite[start : start + length] for start in range(0, len(finite), length))
    return [(run[-1][0], fmean(value for _, value in run)) for run in runs]
