"""Charts: lines along numbers as inline SVG, and bars for names."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from autoreorder.report import markup

COLOURS = ("#2f6fde", "#e08a00", "#12936a", "#c2379b", "#6b4fd8", "#8a6a3b")
_PALE = "#c3cddc"
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 620, 360, 64, 36, 24, 46
_INSET = 12
_WIDE_RATIO = 5  # over a wider range of values, a linear axis hides where a curve flattens

_Scale = Callable[[float], float]


class Dot(NamedTuple):
    x: float
    y: float
    hint: str  # shown on hover
    note: str = ""  # written beside it, which also rings it


class Line(NamedTuple):
    label: str  # empty: not in the legend
    colour: str
    dots: Sequence[Dot]
    is_dashed: bool = False


class Bar(NamedTuple):
    name: str
    value: float
    reference: float  # drawn pale, above it
    text: str


def line_chart(lines: Sequence[Line], x_title: str, y_title: str, x_ticks: Mapping[float, str] | None = None) -> str:
    dots = [dot for line in lines for dot in line.dots]
    x_ticks, heights = x_ticks or _ticks([dot.x for dot in dots]), [dot.y for dot in dots]
    is_logarithmic = 0 < _WIDE_RATIO * min(heights) < max(heights)
    y_ticks = _logarithmic_ticks(heights) if is_logarithmic else _ticks(heights)
    y_title += " (log scale)" if is_logarithmic else ""
    to_x = _scale(x_ticks, _LEFT + _INSET, _WIDTH - _RIGHT, float)
    to_y = _scale(y_ticks, _HEIGHT - _BOTTOM, _TOP, math.log if is_logarithmic else float)
    parts = [_label(x_title, (_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, "middle"), _label(y_title, 0, 11, "start")]
    for value, name in y_ticks.items():
        parts.append(f'<path class="grid" d="M{_LEFT} {to_y(value):.1f}H{_WIDTH - _RIGHT + _INSET}"/>')
        parts.append(_label(name, _LEFT - 8, to_y(value) + 4, "end"))
    parts += [_label(name, to_x(value), _HEIGHT - _BOTTOM + 18, "middle") for value, name in x_ticks.items()]
    for line in lines:
        corners = " ".join(f"{to_x(dot.x):.1f},{to_y(dot.y):.1f}" for dot in line.dots)
        style = "dashed" if line.is_dashed else "solid"
        parts.append(f'<g class="{style}" color="{line.colour}"><polyline points="{corners}"/>')
        for dot in line.dots:
            at = f'cx="{to_x(dot.x):.1f}" cy="{to_y(dot.y):.1f}"'
            if dot.note:
                side, offset = ("end", -10) if to_x(dot.x) > _WIDTH / 2 else ("start", 10)
                parts.append(f'<circle class="ring" {at} r="8"/>')
                parts.append(_label(dot.note, to_x(dot.x) + offset, to_y(dot.y) - 12, side))
            parts.append(f'<circle {at} r="3.5">{markup.tag("title", dot.hint)}</circle>')
        parts.append("</g>")
    title = markup.text(f"{y_title} against {x_title}")
    opening = f'<svg class="chart" role="img" aria-label="{title}"'
    legend = _legend({each.label: each.colour for each in lines if each.label})
    return f'{opening} viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>{legend}'


def bar_chart(bars: Sequence[Bar], title: str, reference_title: str) -> str:
    """Names have no order and nothing lies between them, so no line may join them."""
    longest, rows = max(max(bar.value, bar.reference) for bar in bars) or 1, []
    for bar in bars:
        lengths = ((bar.reference, _PALE), (bar.value, COLOURS[0]))
        drawn = (f'<i style="width:{value / longest:.2%};background:{colour}"></i>' for value, colour in lengths)
        rows += [markup.tag("div", bar.name), markup.box("lengths", *drawn), markup.tag("div", bar.text, "number")]
    return markup.box("bars", *rows) + _legend({title: COLOURS[0], reference_title: _PALE})


def _legend(colours: Mapping[str, str]) -> str:
    keys = (f'<span><i style="background:{colour}"></i>{markup.text(name)}</span>' for name, colour in colours.items())
    return markup.box("legend", *keys)


def _label(value: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{markup.text(value)}</text>'


def _scale(ticks: Mapping[float, str], first: float, last: float, warp: _Scale) -> _Scale:
    low, high = warp(min(ticks)), warp(max(ticks))
    return lambda value: first + (last - first) * ((warp(value) - low) / (high - low) if high > low else 0.5)


def _logarithmic_ticks(values: Sequence[float]) -> dict[float, str]:
    low, high = min(values), max(values)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    digits = (1, 1.5, 2, 3, 5, 7) if high < 40 * low else (1, 3) if high < 1e5 * low else (1,)
    rounds = [digit * 10.0**power for power in powers for digit in digits]
    spanning = rounds[bisect_right(rounds, low) - 1 : bisect_left(rounds, high) + 1]
    return {each: f"{each:,.10g}" for each in spanning}


def _ticks(values: Sequence[float]) -> dict[float, str]:
    """Round numbers that span the values. The span is at least a twentieth of them, so noise stays flat."""
    low, high = min(values), max(values)
    pad = max(high / 20 - (high - low), 0) / 2 if high else 0.5
    low, high = max(low - pad, 0), high + pad
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= 6)
    return {i * step: f"{i * step:,.10g}" for i in range(math.floor(low / step), math.ceil(high / step) + 1)}
