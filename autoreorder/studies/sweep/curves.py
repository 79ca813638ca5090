"""Step time along one axis with all else fixed, and where that axis stops mattering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from autoreorder.report.text import Table, counted, format_time
from autoreorder.studies.rows import Cell, Row, is_numeric, place, spelled, varying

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


def curves(rows: Sequence[Row], axis: str) -> list[Curve]:
    others = [key for key in varying(rows) if key != axis]
    grouped: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.coordinates[axis]) if is_numeric(rows, axis) else rows:
        if row.priced.output:
            grouped.setdefault(place(row, others), []).append(row)
    return [Curve(axis, label, members) for label, members in grouped.items()]


def findings_table(rows: Sequence[Row]) -> Table:
    """With two values, no flat end can be told from a slope."""
    numeric = (curve for axis in varying(rows) if is_numeric(rows, axis) for curve in curves(rows, axis))
    found = [(curve.axis, curve.label, curve.finding) for curve in numeric if len(curve.rows) > 2]
    others = "With" if any(label for _, _, label in found) else ""
    return Table(("Key", others, f"To within {FLAT_SHARE:.0%} of the step"), "<<<", found, 2 if others else 1)


def fastest(rows: Sequence[Row]) -> list[str]:
    """The sweep's answer, for each module: two modules need not do the same work."""
    by_module: dict[Cell, list[Row]] = {}
    for row in rows:
        by_module.setdefault(row.coordinates["module"], []).append(row)
    return [(f"{name}: " if len(by_module) > 1 else "") + _fastest(own) for name, own in by_module.items()]


def _fastest(rows: Sequence[Row]) -> str:
    finished = sorted((row for row in rows if row.priced.output), key=_step)
    if not finished:
        return "Every point failed."
    best, keys = finished[0], varying(rows)
    if not keys:
        return f"The step takes {format_time(_step(best))}."
    found = f"The fastest point is {place(best, keys)}, at {format_time(_step(best))} a step."
    alike = [row for row in finished[1:] if _step(row) <= (1 + FLAT_SHARE) * _step(best)]
    if alike:
        found += f" It has {counted(len(alike), 'other')} within {FLAT_SHARE:.0%} of it."
    return found + (f" The slowest takes {format_time(_step(finished[-1]))}." if finished[len(alike) + 1 :] else "")


def _step(row: Row) -> float:
    assert row.priced.output
    return row.priced.output.step_us
