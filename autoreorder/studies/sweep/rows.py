"""A sweep's results as rows: the CSV file, and the table for people."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from autoreorder.report.explain.compute import Throughput, throughput
from autoreorder.report.findings import Figures
from autoreorder.report.text import Table, format_change, format_time, one_line
from autoreorder.sizes import format_size
from autoreorder.studies.sweep.outcome import Outcome
from autoreorder.studies.sweep.settings import Value

CSV_VERSION = 1
SCOPE = "All figures are simulated. A dump fixes the device count and the sharding."
_FIGURES = ("step_us", "exposed_us", "temporary_bytes")
_RATES = ("tokens_per_second", "mfu")
_COMPUTE = ("hardware_flops", "gemm_us", "attention_us", "recomputation_us", "other_us")
# With an apostrophe, XLA would take them for a file's name. They hold nothing that a formula could run.
_PLAIN_FLAGS = re.compile(r"( --\w+=[\w.,/-]*)+")

Record = dict[str, Value | None]


class Row(NamedTuple):
    coordinates: dict[str, Value]
    outcome: Outcome
    tokens: int | None = None  # in one step
    model_flops: float | None = None

    def throughput(self, figures: Figures | None) -> Throughput | None:
        """Of the input or the output."""
        compute = self.outcome.compute
        return throughput(figures.step_us, compute, self.tokens, self.model_flops) if figures and compute else None


def spelled(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else f"{value:.12g}"


def varying(rows: Sequence[Row]) -> list[str]:
    """The coordinates in which the rows differ."""
    return [key for key in rows[0].coordinates if len({row.coordinates[key] for row in rows}) > 1]


def format_csv(rows: Sequence[Row]) -> str:
    return format_records([row.coordinates | figures_record(row) | {"format_version": CSV_VERSION} for row in rows])


def format_records(records: Sequence[Record]) -> str:
    text = io.StringIO()
    # All text is quoted, so that a spreadsheet that expects semicolons does not part a name at one.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    text.write(",".join(records[0]) + "\n")
    writer.writerows([_cell(value) for value in record.values()] for record in records)
    return text.getvalue()


def figures_record(row: Row) -> Record:
    outcome = row.outcome
    sides = {"input": outcome.input, "output": outcome.output}
    rates = {side: row.throughput(figures) for side, figures in sides.items()}
    return {
        **{f"{side}_{name}": getattr(each, name, None) for name in _FIGURES for side, each in sides.items()},
        "lower_bound_us": outcome.lower_bound_us,
        **{f"{side}_{name}": getattr(each, name, None) for name in _RATES for side, each in rates.items()},
        **{name: getattr(outcome.compute, name, None) for name in _COMPUTE},
        "error": outcome.error,
    }


def _cell(value: Value | None) -> Value | None:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe leads it."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | bool):
        return value
    text = one_line(spelled(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_FLAGS.fullmatch(text) else text


def rows_table(rows: Sequence[Row]) -> Table:
    keys = varying(rows) or ["module"]
    rates = rate_columns(rows)
    header = (*keys, "Input", "Optimized", "Change", "Bound", "Exposed", "Peak", *rates)
    cells = [(*(spelled(row.coordinates[key]) for key in keys), *_figures(row.outcome)) for row in rows]
    cells = [(*each, *(column[at] for column in rates.values())) for at, each in enumerate(cells)]
    return Table(header, "<" * len(keys) + ">" * (6 + len(rates)), cells)


def rate_columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The outputs' tokens a second and MFU by their headings, where any row has them."""
    rates = [row.throughput(row.outcome.output) for row in rows]
    columns = {
        "Tokens/s": [f"{each.tokens_per_second:,.0f}" if each and each.tokens_per_second else "" for each in rates],
        "MFU": [f"{each.mfu:.1%}" if each and each.mfu else "" for each in rates],
    }
    return {heading: cells for heading, cells in columns.items() if any(cells)}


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
