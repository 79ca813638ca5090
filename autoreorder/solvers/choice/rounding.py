"""Rounds the relaxation a few decisions at a time, and lets it make up for each batch before the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from autoreorder.solvers.choice.decisions import Menu
from autoreorder.solvers.choice.program import Answer

_TOLERANCE = 1e-4
_BATCHES = 5  # each takes this part of the decisions that are still open
_MOST_SOLVES = 60


class Relaxation(Protocol):
    def solve(self, newly_fixed: Mapping[int, int]) -> Answer: ...


def is_whole(share: float) -> bool:
    return abs(share - round(share)) < _TOLERANCE


def rounded(menu: Menu, relaxation: Relaxation, values: list[float]) -> list[float] | None:
    """Loads and clones are decided first. Any choice of them that time allows is feasible, since arrays can stay."""
    absences = [absence.is_absent for gap in menu.gaps for absence in gap.absences]
    sources = sorted(set(range(len(menu.decisions))).difference((e.decision for e in absences), menu.counts.values()))
    found: list[float] | None = values
    for _ in range(_MOST_SOLVES):
        fractional = sorted(
            (n for n in sources if not is_whole(values[n])), key=lambda n: -max(values[n], 1 - values[n])
        )
        if not fractional:
            break
        chosen = fractional[: -(-len(fractional) // _BATCHES)]
        batch = {number: 1 if number in menu.counts else round(values[number]) for number in chosen}
        found = relaxation.solve(batch).values or relaxation.solve(dict.fromkeys(batch, 0)).values
        if found is None:
            return None
        values = found
    if (found := relaxation.solve({n: int(values[n] > 1 - _TOLERANCE) for n in sources}).values) is None:
        return None
    if menu.counts:  # a limit needs every part that was begun, and spare time allows none of them
        slack = 1 - _TOLERANCE if menu.question.memory_limit is not None else _TOLERANCE
        up, down = ({n: int(found[n] + each) for n in menu.counts.values()} for each in (slack, _TOLERANCE))
        if (found := relaxation.solve(up).values or relaxation.solve(down).values) is None:
            return None
    is_absent = [(found[n] if is_taken else 1 - found[n]) > _TOLERANCE for n, is_taken in absences]
    return relaxation.solve({n: int(a == taken) for (n, taken), a in zip(absences, is_absent, strict=True)}).values
