"""Charts: lines along numbers, which Matplotlib draws as inline SVG, and bars for names.

Only numbers go to Matplotlib. Titles and keys are the page's own text, so that they wrap and a user's names stay text.
"""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple
from xml.etree import ElementTree

from autoreorder.report import markup
from autoreorder.report.text import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#2f6fde", "#e08a00", "#12936a", "#c2379b", "#6b4fd8", "#8a6a3b")
_INK, _MUTED, _PALE, _GRID, _OVER = "#1c2430", "#5b6779", "#c3cddc", "#e2e6ec", "#e5383b"
_INCHES = 4.6, 2.8  # on a phone, its text still has 11 pixels
_WIDE_RATIO = 8  # over a wider range of values, a linear axis hides where a curve flattens
_MOST_TICKS = 7
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "autoreorder",  # so that equal charts have equal bytes
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _PALE,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
}


class Dot(NamedTuple):
    x: float
    y: float
    hint: str  # shown on hover, after the label of its line
    is_ringed: bool = False


class Polyline(NamedTuple):
    label: str
    dots: Sequence[Dot]
    dashed: Sequence[Dot] = ()  # what it is compared with


class Titles(NamedTuple):
    x: str
    y: str
    solid: str = ""  # what the marks mean, for the key
    dashed: str = ""
    ring: str = ""


class ChartBar(NamedTuple):
    name: str
    value: float
    reference: float  # drawn pale, above it
    text: str
    limit: float | None = None


def line_charts(lines: Sequence[Polyline], titles: Titles, x_ticks: Sequence[float] = ()) -> list[str]:
    """As many as it takes for each line of a chart to have a colour of its own."""
    parts = [lines[first : first + len(COLOURS)] for first in range(0, len(lines), len(COLOURS))]
    charts = []
    for number, part in enumerate(parts, 1):
        title = f"{titles.y} against {titles.x}"
        heading = markup.tag("h3", title + (f" ({number} of {len(parts)})" if parts[1:] else ""))
        drawn = _svg(part, title, x_ticks)
        charts.append(markup.box("column", heading, drawn, markup.tag("p", titles.x, "axis"), _key(part, titles)))
    return charts


def bar_chart(title: str, bars: Sequence[ChartBar], meaning: str, reference: str, limit: str = "") -> str:
    """Names have no order and nothing lies between them, so no line may join them."""
    longest, rows = max(max(bar.value, bar.reference, bar.limit or 0) for bar in bars) or 1, []
    for bar in bars:
        own = _OVER if bar.limit is not None and bar.value > bar.limit else COLOURS[0]
        lengths = ((bar.reference, _PALE), (bar.value, own))
        drawn = [f'<i style="width:{value / longest:.2%};background:{colour}"></i>' for value, colour in lengths]
        drawn += [] if bar.limit is None else [f'<i class="limit" style="left:{bar.limit / longest:.2%}"></i>']
        rows += [markup.tag("div", bar.name), markup.box("lengths", *drawn), markup.tag("div", bar.text, "number")]
    keys = _swatch(meaning, COLOURS[0]), _swatch(reference, _PALE), _swatch(limit, _INK, "upright")
    return markup.box("column", markup.tag("h3", title), markup.box("legend", *keys), markup.box("bars", *rows))


def _key(lines: Sequence[Polyline], titles: Titles) -> str:
    keys = [_swatch(line.label, colour) for line, colour in zip(lines, COLOURS, strict=False)]
    if any(line.dashed for line in lines):
        keys += [_swatch(titles.solid, _INK, "line"), _swatch(titles.dashed, "none", "line dashed")]
    if any(dot.is_ringed for line in lines for dot in line.dots):
        keys.append(_swatch(titles.ring, "none", "ring"))
    return markup.box("legend", *keys)


def _swatch(name: str, colour: str, style: str = "") -> str:
    return f'<span><i class="{style}" style="background:{colour}"></i>{markup.text(name)}</span>' if name else ""


def _svg(lines: Sequence[Polyline], title: str, x_ticks: Sequence[float]) -> str:
    from matplotlib import figure, style

    hints, drawn = {}, io.StringIO()
    with style.context(_STYLE, after_reset=True):
        sheet = figure.Figure(_INCHES, layout="constrained")
        axes = sheet.subplots()
        for at, (line, colour) in enumerate(zip(lines, COLOURS, strict=False)):
            for name, dots, look in (
                (f"dashed-{at}", line.dashed, {"ls": "--", "lw": 1, "ms": 4, "mfc": "white", "alpha": 0.7}),
                (f"solid-{at}", line.dots, {"ms": 5}),
                (f"rings-{at}", [dot for dot in line.dots if dot.is_ringed], {"ls": "", "ms": 12, "mfc": "none"}),
            ):
                hints[name] = [": ".join(filter(None, (line.label, dot.hint))) for dot in dots]
                axes.plot([dot.x for dot in dots], [dot.y for dot in dots], marker="o", color=colour, gid=name, **look)
        every = [dot for line in lines for dot in (*line.dots, *line.dashed)]
        _scale(axes, "x", [*x_ticks, *(dot.x for dot in every)], x_ticks)
        _scale(axes, "y", [dot.y for dot in every], ())
        axes.grid(axis="y", color=_GRID)
        sheet.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return _inline(drawn.getvalue(), title, hints)


def _scale(axes: Axes, side: Literal["x", "y"], values: Sequence[float], ticks: Sequence[float]) -> None:
    """The span is at least a twentieth of the values, so that noise stays flat."""
    from matplotlib import ticker

    low, high, axis = min(values), max(values), axes.xaxis if side == "x" else axes.yaxis
    if 0 < _WIDE_RATIO * low <= high:
        axes.set(**{f"{side}scale": "log"})
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        pad = max(abs(high) / 20 - (high - low), 0) / 2 + 0.07 * (high - low) or 0.5
        axes.set(**{f"{side}lim": (low - pad, high + pad)})
        axis.set_major_locator(ticker.MaxNLocator(5))
    if ticks:  # those that would touch their neighbour go
        warp = math.log if axis.get_scale() == "log" else float
        kept = [min(ticks)]
        for tick in sorted(ticks):
            kept += [tick] if warp(tick) - warp(kept[-1]) >= (warp(high) - warp(low)) / _MOST_TICKS > 0 else []
        axis.set_ticks(kept)
    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")


def _inline(svg: str, title: str, hints: dict[str, list[str]]) -> str:
    """It takes the width of its column. Within HTML, SVG has no namespaces."""
    root = ElementTree.fromstring(svg)
    for each in root.iter():
        each.tag = each.tag.rpartition("}")[2]
        each.attrib = {name.rpartition("}")[2]: value for name, value in each.items()}
    for group in root.iter("g"):
        if (name := group.attrib.pop("id", "")) in hints:
            group.set("class", name.partition("-")[0])
            for mark, hint in zip(list(group.iter("use")), hints[name], strict=True):
                ElementTree.SubElement(mark, "title").text = one_line(hint)
    root.attrib = {"class": "chart", "role": "img", "aria-label": one_line(title), "viewBox": root.attrib["viewBox"]}
    return ElementTree.tostring(root, encoding="unicode")
