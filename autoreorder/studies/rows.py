"""The results of a sweep or a tune as rows, and the CSV file that holds them."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoreorder.figures import Figures
from autoreorder.report.explain.compute import Compute, Throughput, throughput
from autoreorder.report.text import one_line

CSV_VERSION = 1
_FIGURES = ("step_us", "exposed_us", "temporary_bytes")
_RATES = ("tokens_per_second", "mfu")
_COMPUTE = ("hardware_flops", "gemm_us", "attention_us", "recomputation_us", "other_us")
# With an apostrophe, XLA would take them for a file's name. They hold nothing that a formula could run.
_PLAIN_FLAGS = re.compile(r"( --\w+=[\w.,/-]*)+")

Cell = str | float | bool
Cells = dict[str, Cell | None]


@dataclass(frozen=True)
class Priced:
    """What a worker found for one point. JSON can hold it."""

    input: Figures | None = None
    output: Figures | None = None
    lower_bound_us: float | None = None
    error: str = ""
    warnings: tuple[str, ...] = ()
    compute: Compute | None = None  # of the output

    @property
    def is_lasting(self) -> bool:
        """Whether a later run may take it in place of doing the task."""
        return True


class Row(NamedTuple):
    coordinates: dict[str, Cell]
    priced: Priced
    tokens: int | None = None  # in one step
    model_flops: float | None = None

    def throughput(self, figures: Figures | None) -> Throughput | None:
        """Of the input or the output."""
        compute = self.priced.compute
        return throughput(figures.step_us, compute, self.tokens, self.model_flops) if figures and compute else None


def spelled(value: Cell) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else f"{value:.12g}"


def varying(rows: Sequence[Row]) -> list[str]:
    """The coordinates in which the rows differ."""
    return [key for key in rows[0].coordinates if len({row.coordinates[key] for row in rows}) > 1]


def is_numeric(rows: Sequence[Row], key: str) -> bool:
    return not any(isinstance(row.coordinates[key], str | bool) for row in rows)


def format_records(records: Sequence[Cells]) -> str:
    text = io.StringIO()
    # All text is quoted, so that a spreadsheet that expects semicolons does not part a name at one.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    text.write(",".join(records[0]) + "\n")
    writer.writerows([_cell(value) for value in record.values()] for record in records)
    return text.getvalue()


def figures_record(row: Row) -> Cells:
    priced = row.priced
    sides = {"input": priced.input, "output": priced.output}
    rates = {side: row.throughput(figures) for side, figures in sides.items()}
    return {
        **{f"{side}_{name}": getattr(each, name, None) for name in _FIGURES for side, each in sides.items()},
        "lower_bound_us": priced.lower_bound_us,
        **{f"{side}_{name}": getattr(each, name, None) for name in _RATES for side, each in rates.items()},
        **{name: getattr(priced.compute, name, None) for name in _COMPUTE},
        "error": priced.error,
        "format_version": CSV_VERSION,
    }


def _cell(value: Cell | None) -> Cell | None:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe leads it."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | bool):
        return value
    text = one_line(spelled(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_FLAGS.fullmatch(text) else text


def rate_columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The outputs' tokens a second and MFU by their headings, where any row has them."""
    rates = [row.throughput(row.priced.output) for row in rows]
    columns = {
        "Tokens/s": [f"{each.tokens_per_second:,.0f}" if each and each.tokens_per_second else "" for each in rates],
        "MFU": [f"{each.mfu:.1%}" if each and each.mfu else "" for each in rates],
    }
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def failures(rows: Sequence[Row]) -> list[str]:
    """One line for each cause."""
    keys, by_cause = varying(rows) or list(rows[0].coordinates)[:1], dict[str, list[Row]]()
    for row in rows:
        by_cause.setdefault(row.priced.error, []).append(row)
    others = {cause: f" and {len(each) - 1:,} more" if each[1:] else "" for cause, each in by_cause.items()}
    return [f"{place(each[0], keys)}{others[cause]}: {cause}" for cause, each in by_cause.items() if cause]


def place(row: Row, keys: Sequence[str]) -> str:
    """A name needs no key before it."""
    values = ((key, spelled(row.coordinates[key])) for key in keys)
    return ", ".join(value if key in ("module", "cluster", "gpu", "nic") else f"{key}={value}" for key, value in values)


def distinct_names(names: Sequence[str]) -> list[str]:
    seen, found = Counter[str](), []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return found
