"""The sweep's page: a plot along each axis, and the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from autoreorder.report import markup
from autoreorder.report.chart import COLOURS, Dot, Line, line_chart
from autoreorder.report.text import counted, format_time
from autoreorder.sweep.curves import FLAT_SHARE, Curve, curves, findings_table, is_numeric
from autoreorder.sweep.rows import SCOPE, Row, failures, place, rows_table, spelled, varying, warnings

KIND = "autoreorder sweep"
_MOST_CHARTS, _MOST_TICKS, _TICK_LETTERS = 24, 10, 80
_KEY = (
    "Solid lines are the optimized order, and dashed ones the input. A ring marks where a key stops mattering: "
    f"beyond it, the step gains less than {FLAT_SHARE:.0%}."
)


def sweep_page(rows: Sequence[Row]) -> str:
    modules = list(dict.fromkeys(spelled(row.coordinates["module"]) for row in rows))
    title = f"{modules[0] if len(modules) == 1 else counted(len(modules), 'module')}: {counted(len(rows), 'point')}"
    charts = list(islice(_charts(rows), _MOST_CHARTS + 1))
    left_out = f" Only the first {_MOST_CHARTS} plots are drawn." * (len(charts) > _MOST_CHARTS)
    findings, messages = findings_table(rows), {"Failed points": failures(rows), "Warnings": warnings(rows)}
    return markup.document(
        KIND,
        f"{title} · autoreorder",
        markup.header(title, SCOPE),
        markup.tag("p", _KEY + left_out, "verdict") if charts else "",
        markup.box("columns", *charts[:_MOST_CHARTS]),
        markup.section("Where a key stops mattering", markup.table(findings)) if findings.rows else "",
        markup.section("Points", markup.table(rows_table(rows))),
        *(
            markup.section(name, *(markup.tag("p", line) for line in lines))
            for name, lines in messages.items()
            if lines
        ),
    )


def _charts(rows: Sequence[Row]) -> Iterator[str]:
    """Numeric axes come first, since they can show a knee."""
    for axis in sorted(varying(rows), key=lambda key: not is_numeric(rows, key)):
        found = curves(rows, axis)
        for first in range(0, len(found), len(COLOURS)):
            chart = _chart(rows, axis, found[first : first + len(COLOURS)])
            yield markup.box("column", markup.tag("h3", f"Step time against {axis}"), chart)


def _chart(rows: Sequence[Row], axis: str, shown: Sequence[Curve]) -> str:
    values = list(dict.fromkeys(row.coordinates[axis] for row in rows))
    places = {value: float(at) for at, value in enumerate(values)}
    if is_numeric(rows, axis):
        numbers = sorted(map(float, values))
        is_logarithmic = numbers[0] > 0 and numbers[-1] >= 8 * numbers[0]
        places = {number: math.log(number) if is_logarithmic else number for number in numbers}
    lines = []
    for curve, colour in zip(shown, COLOURS, strict=False):
        for side in ("input", "output"):
            knee, dots = curve.knee if side == "output" else None, []
            for row in curve.rows:
                us = getattr(row.outcome, side).step_us
                hint = f"{place(row, varying(curve.rows))}: {side} {format_time(us)}"
                dots.append(Dot(places[row.coordinates[axis]], us / 1000, hint, row is knee))
            lines.append(Line(curve.label if side == "output" else "", colour, dots, side == "input"))
    stride, letters = math.ceil(len(places) / _MOST_TICKS), _TICK_LETTERS // min(len(places), _MOST_TICKS)
    names = (spelled(value)[:letters] if at % stride == 0 else "" for at, value in enumerate(places))
    return line_chart(lines, axis, "Step time, ms", dict(zip(places.values(), names, strict=True)))
