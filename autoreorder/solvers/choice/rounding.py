"""Rounds the relaxation a few decisions at a time, and lets it make up for each batch before the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from autoreorder.solvers.choice.decisions import Menu
from autoreorder.solvers.choice.program import LinearSolution

_TOLERANCE = 1e-4
_LEAST_SOLVES, _MOST_SOLVES, _WORK = 20, 60, 100_000  # a solve takes about a unit of work for each decision


class Relaxation(Protocol):
    def solve(self, newly_fixed: Mapping[int, int]) -> LinearSolution: ...


def is_whole(share: float) -> bool:
    return abs(share - round(share)) < _TOLERANCE


def with_switches_rounded(menu: Menu, relaxation: Relaxation, values: list[float]) -> list[float] | None:
    """Each is tried both ways, since the relaxation takes a part of a large stack where all of a small one would do."""
    switches = range(len(menu.question.switches))
    for _ in range(_MOST_SOLVES):
        if (
            number := max((n for n in switches if not is_whole(values[n])), key=values.__getitem__, default=None)
        ) is None:
            break
        off, on = (relaxation.solve({number: way}) for way in (0, 1))
        found = on if on.values and not (off.values and off.bound <= on.bound) else relaxation.solve({number: 0})
        if found.values is None:
            return None
        values = found.values
    # A limit needs every part that was begun, and spare time allows none of them.
    begun = 1 - _TOLERANCE if menu.question.memory_limit is not None else _TOLERANCE
    settled = {number: int(values[number] + _TOLERANCE) for number in switches}
    up, down = (
        settled | {count: int(values[count] + slack) * settled[number] for number, count in menu.counts.items()}
        for slack in (begun, _TOLERANCE)
    )
    return relaxation.solve(up).values or relaxation.solve(down).values


def rounded(menu: Menu, relaxation: Relaxation, values: list[float]) -> list[float] | None:
    """Loads and clones are decided first. Any choice of them that time allows is feasible, since arrays can stay."""
    absences = [absence.is_absent for gap in menu.gaps for absence in gap.absences]
    sources = sorted(set(range(len(menu.decisions))).difference(each.decision for each in absences))
    found: list[float] | None = values
    solves = min(max(_WORK // len(menu.decisions), _LEAST_SOLVES), _MOST_SOLVES)
    batches = 2 + solves // _LEAST_SOLVES  # each takes this part of the decisions that are still open
    for _ in range(solves):
        fractional = sorted(
            (n for n in sources if not is_whole(values[n])), key=lambda n: -max(values[n], 1 - values[n])
        )
        if not fractional:
            break
        batch = {number: round(values[number]) for number in fractional[: -(-len(fractional) // batches)]}
        found = relaxation.solve(batch).values or relaxation.solve(dict.fromkeys(batch, 0)).values
        if found is None:
            return None
        values = found
    if (found := relaxation.solve({n: int(values[n] > 1 - _TOLERANCE) for n in sources}).values) is None:
        return None
    is_absent = [(found[n] if is_taken else 1 - found[n]) > _TOLERANCE for n, is_taken in absences]
    return relaxation.solve({n: int(a == taken) for (n, taken), a in zip(absences, is_absent, strict=True)}).values
