"""A sweep's results as rows: the CSV file, and the table for people."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from typing import NamedTuple

from autoreorder.report.text import Table, format_change, format_time, one_line
from autoreorder.sizes import format_size
from autoreorder.sweep.outcome import Outcome
from autoreorder.sweep.settings import Value

CSV_VERSION = 1
SCOPE = "All figures are simulated. A dump fixes the device count and the sharding."
_FIGURES = ("step_us", "exposed_us", "temporary_bytes")


class Row(NamedTuple):
    coordinates: dict[str, Value]
    outcome: Outcome


def spelled(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else f"{value:.12g}"


def varying(rows: Sequence[Row]) -> list[str]:
    """The coordinates in which the rows differ."""
    return [key for key in rows[0].coordinates if len({row.coordinates[key] for row in rows}) > 1]


def format_csv(rows: Sequence[Row]) -> str:
    records = [_record(row) for row in rows]
    text = io.StringIO()
    # All text is quoted, so that a spreadsheet that expects semicolons does not part a name at one.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    text.write(",".join(records[0]) + "\n")
    writer.writerows([_cell(value) for value in record.values()] for record in records)
    return text.getvalue()


def _record(row: Row) -> dict[str, Value | None]:
    outcome = row.outcome
    sides = {"input": outcome.input, "output": outcome.output}
    figures = {f"{side}_{name}": getattr(each, name, None) for name in _FIGURES for side, each in sides.items()}
    rest = {"lower_bound_us": outcome.lower_bound_us, "error": outcome.error, "format_version": CSV_VERSION}
    return {**row.coordinates, **figures, **rest}


def _cell(value: Value | None) -> Value | None:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe leads it."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | bool):
        return value
    text = one_line(spelled(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def rows_table(rows: Sequence[Row]) -> Table:
    keys = varying(rows) or ["module"]
    header = (*keys, "Input", "Optimized", "Change", "Bound", "Exposed", "Peak")
    cells = [(*(spelled(row.coordinates[key]) for key in keys), *_figures(row.outcome)) for row in rows]
    return Table(header, "<" * len(keys) + ">" * 6, cells)


def _figures(outcome: Outcome) -> tuple[str, ...]:
    before, after = outcome.input, outcome.output
    if not before or not after:
        return format_time(before.step_us) if before else "", "failed", "", "", "", ""
    return (
        format_time(before.step_us),
        format_time(after.step_us),
        format_change(before.step_us, after.step_us),
        format_time(outcome.lower_bound_us or 0),
        format_time(after.exposed_us),
        format_size(after.temporary_bytes),
    )


def failures(rows: Sequence[Row]) -> list[str]:
    keys = varying(rows) or ["module"]
    return [f"{place(row, keys)}: {row.outcome.error}" for row in rows if row.outcome.error]


def warnings(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(each for row in rows for each in row.outcome.warnings))


def place(row: Row, keys: Sequence[str]) -> str:
    """A name needs no key before it."""
    values = ((key, spelled(row.coordinates[key])) for key in keys)
    return ", ".join(value if key in ("module", "cluster", "gpu", "nic") else f"{key}={value}" for key, value in values)
