"""Line charts as inline SVG. They need no script: each point's figures are its tooltip."""

import math
from collections.abc import Callable, Sequence
from html import escape

from msgspec import Struct

from rollbox.lab.stats import Estimate

# Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("none", "6 3", "2 3")
_WIDTH, _HEIGHT = 520, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 500, 14, 228
_LABEL_GAP = 34


class Line(Struct, frozen=True):
    name: str
    pen: tuple[str, str]
    """Its colour and dashes."""
    points: list[tuple[float, Estimate]]
    marked: float | None = None
    """The x of a point to ring."""


class Axis(Struct, frozen=True):
    ticks: Sequence[tuple[float, str]]
    low: float
    high: float
    log: bool = True

    def share(self, value: float) -> float:
        """How far along it lies. What is beyond an end is drawn at that end."""
        scale: Callable[[float], float] = math.log if self.log else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def _round_numbers(low: float, high: float, digits: Sequence[float]) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    return [digit * 10.0**power for power in powers for digit in digits]


def log_axis(values: Sequence[float], show: Callable[[float], str]) -> Axis:
    low, high = max(min(values), 1e-6) / 1.15, max(*values, 1e-6) * 1.15
    span = high / low
    marks = _round_numbers(low, high, (1,) if span > 3000 else (1, 3) if span > 100 else (1, 2, 5))
    low, high = max(each for each in marks if each <= low), min(each for each in marks if each >= high)
    return Axis([(each, show(each)) for each in marks if low <= each <= high], low, high)


def linear_axis(values: Sequence[float], show: Callable[[float], str]) -> Axis:
    high = max(values) * 1.1 or 1
    step = min(each for each in _round_numbers(high / 6, high, (1, 2, 5)) if each >= high / 6)
    marks = [step * number for number in range(math.ceil(high / step) + 1)]
    return Axis([(each, show(each)) for each in marks], 0, marks[-1], log=False)


def density_axis(densities: Sequence[int]) -> Axis:
    return Axis(
        [(each, f"{each:,}") for each in sorted(densities)], min(densities) / 1.2, max(densities) * 1.2
    )


def series_pen(number: int) -> tuple[str, str]:
    return _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]


def ramp_pen(number: int, count: int) -> tuple[str, str]:
    """From light to dark, for what has an order."""
    along = number / max(count - 1, 1)
    return f"hsl({405 - 150 * along:.0f} 70% {62 - 36 * along:.0f}%)", "none"


def _stroke(line: Line) -> str:
    return f'stroke="{line.pen[0]}" stroke-dasharray="{line.pen[1]}"'


def legend(lines: Sequence[Line]) -> str:
    keys = (
        f'<span><svg width="24" height="10"><path d="M0 5H24" stroke-width="3" {_stroke(line)}/></svg> '
        f"{escape(line.name)}</span>"
        for line in lines
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def _x(axis: Axis, value: float) -> float:
    return round(_LEFT + axis.share(value) * (_RIGHT - _LEFT), 1)


def _y(axis: Axis, value: float) -> float:
    return round(_BOTTOM - axis.share(value) * (_BOTTOM - _TOP), 1)


def _frame(across: Axis, up: Axis, caption: str) -> list[str]:
    parts, last = [], -math.inf
    for value, text in up.ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {_y(up, value)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 7}" y="{_y(up, value) + 4}" text-anchor="end">{escape(text)}</text>')
    for value, text in across.ticks:
        if (x := _x(across, value)) - last >= _LABEL_GAP:
            last = x
            parts.append(f'<path class="grid" d="M{x} {_TOP}V{_BOTTOM + 4}"/>')
            parts.append(f'<text x="{x}" y="{_BOTTOM + 18}" text-anchor="middle">{escape(text)}</text>')
    middle = (_LEFT + _RIGHT) / 2
    return [*parts, f'<text x="{middle}" y="{_HEIGHT - 5}" text-anchor="middle">{escape(caption)}</text>']


def _points(line: Line, across: Axis, up: Axis, shift: float, show: Callable[[float], str]) -> list[str]:
    parts, colour = [], line.pen[0]
    for place, point in line.points:
        x, y, tip = (
            _x(across, place) + shift,
            _y(up, point.value),
            f"{line.name} at {place:g}: {show(point.value)}",
        )
        if point.low is not None and point.high is not None:
            tip += f" ({show(point.low)} to {show(point.high)})"
            # A bar that runs off the chart has no cap there.
            caps = "".join(
                f"M{x - 3} {_y(up, end)}h6" for end in (point.low, point.high) if up.low <= end <= up.high
            )
            bar = f"M{x} {_y(up, point.low)}V{_y(up, point.high)}{caps}"
            parts.append(f'<path d="{bar}" stroke="{colour}" opacity=".6"/>')
        if place == line.marked:
            parts.append(
                f'<circle cx="{x}" cy="{y}" r="8" fill="none" stroke="{colour}" stroke-width="1.5"/>'
            )
        parts.append(
            f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"><title>{escape(tip)}</title></circle>'
        )
    return parts


def chart(
    title: str,
    lines: Sequence[Line],
    across: Axis,
    up: Axis,
    caption: str,
    *,
    show: Callable[[float], str] | None = None,
    limit: float | None = None,
) -> str:
    """With `show`, which words a value, each point is drawn with its interval. `limit` is the objective."""
    parts = _frame(across, up, caption)
    if limit:
        parts.append(f'<path class="limit" d="M{_LEFT} {_y(up, limit)}H{_RIGHT}"/>')
        parts.append(f'<text class="limit" x="{_LEFT + 5}" y="{_y(up, limit) - 5}">objective</text>')
    for number, line in enumerate(lines):
        # Set a little apart, so that one line's bars do not hide another's.
        shift = round((number - (len(lines) - 1) / 2) * min(5, 24 / len(lines)), 1) if show else 0
        path = " ".join(f"{_x(across, x) + shift:.1f},{_y(up, point.value)}" for x, point in line.points)
        parts.append(f'<polyline points="{path}" fill="none" stroke-width="2" {_stroke(line)}/>')
        parts += _points(line, across, up, shift, show) if show else []
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
