"""A sweep's rows as its CSV file, and as a table for people."""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.report.text import Table, format_change, format_time
from autoreorder.sizes import format_size
from autoreorder.studies.rows import Priced, Row, figures_record, format_records, rate_columns, spelled, varying

SCOPE = "All figures are simulated. A dump fixes the device count and the sharding."


def format_csv(rows: Sequence[Row]) -> str:
    return format_records([row.coordinates | figures_record(row) for row in rows])


def rows_table(rows: Sequence[Row]) -> Table:
    keys, rates = varying(rows) or ["module"], rate_columns(rows)
    header = (*keys, "Input", "Optimized", "Change", "Bound", "Exposed", "Temporaries", *rates)
    cells = [(*(spelled(row.coordinates[key]) for key in keys), *_figures(row.priced)) for row in rows]
    cells = [(*each, *(column[at] for column in rates.values())) for at, each in enumerate(cells)]
    return Table(header, "<" * len(keys) + ">" * (6 + len(rates)), cells, len(keys))


def _figures(priced: Priced) -> tuple[str, ...]:
    before, after = priced.input, priced.output
    if not before or not after:
        return format_time(before.step_us) if before else "", "failed", "", "", "", ""
    return (
        format_time(before.step_us),
        format_time(after.step_us),
        format_change(before.step_us, after.step_us),
        format_time(priced.lower_bound_us or 0),
        format_time(after.exposed_us),
        format_size(after.temporary_bytes),
    )


def warnings(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(each for row in rows for each in row.priced.warnings))
