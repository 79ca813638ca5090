"""The sweep's page: its answer first, then a chart along each axis, and the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from autoreorder.report import markup
from autoreorder.report.chart import COLOURS, Bar, Dot, Line, Titles, bar_chart, line_charts
from autoreorder.report.text import counted, format_time
from autoreorder.studies.sweep.curves import FLAT_SHARE, Curve, curves, fastest, findings_table, is_numeric
from autoreorder.studies.sweep.rows import SCOPE, Row, failures, place, rows_table, spelled, varying, warnings

KIND = "autoreorder sweep"
_MOST_CHARTS, _MOST_TICKS, _MOST_BARS = 24, 10, 40
_KEY = (
    "Solid lines are the optimized order, and dashed ones the input. A ring marks where a key stops mattering: "
    f"beyond it, the step gains less than {FLAT_SHARE:.0%}."
)


def sweep_page(rows: Sequence[Row]) -> str:
    modules = list(dict.fromkeys(spelled(row.coordinates["module"]) for row in rows))
    title = f"{modules[0] if len(modules) == 1 else counted(len(modules), 'module')}: {counted(len(rows), 'point')}"
    charts, findings = list(islice(_charts(rows), _MOST_CHARTS + 1)), findings_table(rows)
    notes = [_KEY] if any(is_numeric(rows, axis) for axis in varying(rows)) else []
    notes += [f"Only the first {_MOST_CHARTS} charts are drawn."] if len(charts) > _MOST_CHARTS else []
    drawn = [markup.box("columns", *charts[:_MOST_CHARTS]), *(markup.tag("p", each, "muted") for each in notes)]
    knees = markup.box("fitted", markup.table(findings))
    return markup.document(
        KIND,
        f"{title} · autoreorder",
        markup.header(title, SCOPE),
        markup.tag("p", fastest(rows), "verdict"),
        markup.notices("Failed points", failures(rows)),
        markup.notices("Warnings", warnings(rows)),
        markup.section("Where a key stops mattering", knees) if findings.rows else "",
        markup.section("Charts", *drawn) if charts else "",
        markup.section("Points", markup.table(rows_table(rows))),
    )


def _charts(rows: Sequence[Row]) -> Iterator[str]:
    """Numeric axes come first, since they can show a knee."""
    for axis in sorted(varying(rows), key=lambda key: not is_numeric(rows, key)):
        found = curves(rows, axis)
        has_lines, values = is_numeric(rows, axis), {row.coordinates[axis] for row in rows}
        count = len(COLOURS) if has_lines else max(_MOST_BARS // len(values), 1)
        for first in range(0, len(found), count):
            shown = found[first : first + count]
            yield _lines(shown) if has_lines else _bars(shown)


def _bars(shown: Sequence[Curve]) -> str:
    bars = []
    for curve in shown:
        for row in curve.rows:
            name = ": ".join(filter(None, (curve.label, spelled(row.coordinates[curve.axis]))))
            before, after = (getattr(row.outcome, side).step_us for side in ("input", "output"))
            bars.append(Bar(name, after, before, format_time(after)))
    return bar_chart(f"Step time by {shown[0].axis}", bars, "optimized", "input")


def _lines(shown: Sequence[Curve]) -> str:
    def dot(curve: Curve, row: Row, side: str) -> Dot:
        us, is_knee = getattr(row.outcome, side).step_us, row is curve.knee and side == "output"
        hint = f"{place(row, [curve.axis])}, {side} {format_time(us)}"
        return Dot(float(row.coordinates[curve.axis]), us / 1000, hint, is_knee)

    lines = [Line(c.label, *([dot(c, row, side) for row in c.rows] for side in ("output", "input"))) for c in shown]
    return "".join(line_charts(lines, Titles(shown[0].axis, "Step time in ms", "optimized", "input", "a knee")))
