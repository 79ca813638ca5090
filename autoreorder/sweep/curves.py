"""Step time along one axis with all else fixed, and where that axis stops mattering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from autoreorder.report.text import Table
from autoreorder.sweep.rows import Row, place, spelled, varying

FLAT_SHARE = 0.02  # of the step time; above the search's own scatter at low effort


@dataclass(frozen=True)
class Curve:
    axis: str
    label: str  # the other coordinates
    rows: list[Row]  # those that did not fail; rising, if the axis is numeric

    @property
    def flat_end(self) -> list[Row]:
        """From the faster end of a numeric axis inwards, the rows that are all but as fast as the fastest."""
        if not is_numeric(self.rows, self.axis) or len(self.rows) < 2:
            return []
        inwards = self.rows[::-1] if _step(self.rows[-1]) <= _step(self.rows[0]) else self.rows
        limit = (1 + FLAT_SHARE) * min(map(_step, self.rows))
        return list(takewhile(lambda row: _step(row) <= limit, inwards))

    @property
    def knee(self) -> Row | None:
        flat = self.flat_end
        return flat[-1] if 1 < len(flat) < len(self.rows) else None

    @property
    def finding(self) -> str:
        flat = self.flat_end
        if len(flat) == len(self.rows):
            return "does not matter in this range"
        if not self.knee:
            return "matters throughout this range"
        way = "above" if flat[0] is self.rows[-1] else "below"
        return f"stops mattering {way} {spelled(self.knee.coordinates[self.axis])}"


def is_numeric(rows: Sequence[Row], axis: str) -> bool:
    return not any(isinstance(row.coordinates[axis], str | bool) for row in rows)


def curves(rows: Sequence[Row], axis: str) -> list[Curve]:
    others = [key for key in varying(rows) if key != axis]
    grouped: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.coordinates[axis]) if is_numeric(rows, axis) else rows:
        if row.outcome.output:
            grouped.setdefault(place(row, others), []).append(row)
    return [Curve(axis, label, members) for label, members in grouped.items()]


def findings_table(rows: Sequence[Row]) -> Table:
    """With two values, no flat end can be told from a slope."""
    numeric = (curve for axis in varying(rows) if is_numeric(rows, axis) for curve in curves(rows, axis))
    found = [(curve.axis, curve.finding, curve.label) for curve in numeric if len(curve.rows) > 2]
    return Table(("Key", f"To within {FLAT_SHARE:.0%} of the step", "With" * any(r[2] for r in found)), "<<<", found)


def _step(row: Row) -> float:
    assert row.outcome.output
    return row.outcome.output.step_us
