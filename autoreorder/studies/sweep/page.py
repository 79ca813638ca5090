"""The sweep's page: its answer first, then a chart along each axis, and the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from autoreorder.report import markup
from autoreorder.report.chart import COLOURS, ChartBar, Dot, Polyline, Titles, bar_chart, line_charts
from autoreorder.report.text import counted, format_time
from autoreorder.studies.rows import Row, failures, is_numeric, place, spelled, varying
from autoreorder.studies.sweep.curves import FLAT_SHARE, Curve, curves, fastest, findings_table
from autoreorder.studies.sweep.rows import SCOPE, rows_table, warnings

KIND = "autoreorder sweep"
_MOST_CHARTS, _MOST_BARS = 24, 40
_MOST_LINES = _MOST_CHARTS * len(COLOURS)


def sweep_page(rows: Sequence[Row]) -> str:
    modules = list(dict.fromkeys(spelled(row.coordinates["module"]) for row in rows))
    title = f"{modules[0] if len(modules) == 1 else counted(len(modules), 'module')}: {counted(len(rows), 'point')}"
    charts, findings = list(islice(_charts(rows), _MOST_CHARTS + 1)), findings_table(rows)
    more = (
        [markup.tag("p", f"Only the first {_MOST_CHARTS} charts are drawn.", "muted")] if charts[_MOST_CHARTS:] else []
    )
    knees = markup.box("fitted", markup.table(findings))
    return markup.document(
        KIND,
        f"{title} · autoreorder",
        markup.header(title, SCOPE),
        markup.verdict(*fastest(rows)),
        markup.notices("Failures", failures(rows)),
        markup.notices("Warnings", warnings(rows)),
        markup.section("Where a key stops mattering", knees) if findings.rows else "",
        markup.section("Charts", *more, markup.box("columns", *charts[:_MOST_CHARTS])) if charts else "",
        markup.section("Points", markup.table(rows_table(rows))),
    )


def _charts(rows: Sequence[Row]) -> Iterator[str]:
    """Numeric axes come first, since they can show a knee. Modules are no axis: they need not do the same work."""
    for axis in sorted(varying(rows), key=lambda key: not is_numeric(rows, key)):
        found, values = curves(rows, axis), {row.coordinates[axis] for row in rows}
        if is_numeric(rows, axis):
            ring = f"beyond this, the step gains less than {FLAT_SHARE:.0%}"
            titles, lines = Titles(axis, "Step time in ms", "optimized", "input", ring), found[: _MOST_LINES + 1]
            yield from line_charts(list(map(_line, lines)), titles, list(map(float, values)))
        elif axis != "module" or len(varying(rows)) == 1:
            count = max(_MOST_BARS // len(values), 1)
            for first in range(0, len(found), count):
                bars = [_bar(curve, row) for curve in found[first : first + count] for row in curve.rows]
                yield bar_chart(f"Step time by {axis}", bars, "optimized", "input")


def _bar(curve: Curve, row: Row) -> ChartBar:
    name = ": ".join(filter(None, (curve.label, spelled(row.coordinates[curve.axis]))))
    before, after = (getattr(row.priced, side).step_us for side in ("input", "output"))
    return ChartBar(name, after, before, format_time(after))


def _line(curve: Curve) -> Polyline:
    def dot(row: Row, side: str, name: str) -> Dot:
        us, is_knee = getattr(row.priced, side).step_us, row is curve.knee and side == "output"
        hint = f"{place(row, [curve.axis])}, {name} {format_time(us)}"
        return Dot(float(row.coordinates[curve.axis]), us / 1000, hint, is_knee)

    sides = ("output", "optimized"), ("input", "input")
    return Polyline(curve.label, *([dot(row, *side) for row in curve.rows] for side in sides))
