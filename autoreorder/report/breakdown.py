"""Waits and memory summed by reason, mesh axis, pass and layer, with a column for each order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from autoreorder.report.explain.explanation import Explanation
from autoreorder.report.explain.terms import TERMS, UNNAMED, Facet
from autoreorder.report.explain.waits import time_by_cause
from autoreorder.report.text import Table, format_time
from autoreorder.sizes import format_size

_TITLES = {"mesh_axis": "mesh axis", "model_pass": "pass", "layer": "parameter or layer"}
_NO_NAME = "(not named)"


def reason_table(explanations: Sequence[Explanation]) -> Table:
    totals = [{str(cause): us for cause, us in time_by_cause(each.waits).items()} for each in explanations]
    return _table("Reason for waiting", _columns(explanations, "Each step"), totals, format_time, None)


def wait_tables(explanations: Sequence[Explanation], most: int | None, terms: Sequence[Facet] = TERMS) -> list[Table]:
    columns = _columns(explanations, "Each step")
    totals = {term: [each.exposed_us_by(term) for each in explanations] for term in terms}
    told = (term for term in terms if _tells(totals[term]))
    return [_table(f"Waits by {_TITLES[t]}", columns, totals[t], format_time, most, _unnamed(t)) for t in told]


def memory_tables(explanations: Sequence[Explanation], most: int | None) -> list[Table]:
    tables = []
    for term in TERMS:
        totals = [each.peak.bytes_by(term) for each in explanations]
        if _tells(totals):
            columns = _columns(explanations, "Alive")
            tables.append(_table(f"Peak by {_TITLES[term]}", columns, totals, _size, most, _unnamed(term)))
    return tables


def _unnamed(term: Facet) -> str:
    return "(no transfer)" if term == "mesh_axis" else _NO_NAME


def _tells(totals: Sequence[Mapping[str, float]]) -> bool:
    return any(name != UNNAMED for each in totals for name in each)


def _columns(explanations: Sequence[Explanation], single: str) -> list[str]:
    return [each.label for each in explanations] if len(explanations) > 1 else [single]


def _share(share: float) -> str:
    return "<1%" if 0 < share <= 0.005 else f"{share:.0%}"


def _size(size: float) -> str:
    return format_size(round(size))


def _table(
    title: str,
    columns: list[str],
    totals: Sequence[Mapping[str, float]],
    spelled: Callable[[float], str],
    most: int | None,
    unnamed: str = _NO_NAME,
) -> Table:
    """A single order also gets each row's share. Rows past `most` are summed, so that every column adds up."""
    amounts = {name: [each.get(name, 0) for each in totals] for names in totals for name in names}
    ranked = sorted(amounts.items(), key=lambda row: -max(row[1]))
    if most is not None and len(ranked) > most + 1:
        rest = [sum(column) for column in zip(*(values for _, values in ranked[most:]), strict=True)]
        ranked[most:] = [(f"{len(ranked) - most:,} more", rest)]
    rows = [[name or unnamed, *(spelled(value) if value else "" for value in values)] for name, values in ranked]
    if len(totals) == 1:
        columns, total = [*columns, "Share"], sum(totals[0].values())
        rows = [[*row, _share(values[0] / total)] for row, (_, values) in zip(rows, ranked, strict=True)]
    return Table((title, *columns), "<" + ">" * len(columns), rows)
