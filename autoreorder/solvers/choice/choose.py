"""Solves the choice: greedily, then by rounding the relaxation, then in whole numbers wherever the two differ."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from autoreorder.solvers.choice.greedy import Ledger, choose_greedily
from autoreorder.solvers.choice.menu import Breadth, build_menu
from autoreorder.solvers.choice.placement import place
from autoreorder.solvers.choice.program import LinearProgram, LinearSolution, RewriteFormulation
from autoreorder.solvers.choice.rounding import Relaxation, is_whole, rounded, with_switches_rounded
from autoreorder.solvers.choice.scales import Scales
from autoreorder.solvers.choice.timeline import Forecast, Question, Return

_FEW_DECISIONS = 60  # up to here the whole program is solved, with nothing fixed


class LinearSolver(Protocol):
    @property
    def Relaxation(self) -> Callable[[LinearProgram], Relaxation]: ...

    def solve(
        self, program: LinearProgram, fixed: Mapping[int, int], hint: Mapping[int, int], effort: float
    ) -> LinearSolution: ...


@dataclass(frozen=True)
class Choice:
    switches: dict[int, int]  # those that are taken, with how many of their parts
    returns: list[Return]  # none where a switch is taken, since that changes what they would refer to
    forecast: Forecast
    greedy: Forecast
    bound: int  # for this order and these candidates: on the peak or, under a memory limit, on the added time


class _Solution(NamedTuple):
    cost: float
    taken: dict[int, int]
    stalls: list[int]
    forecast: Forecast


def choose(question: Question, backend: LinearSolver | None, breadth: Breadth, effort: float) -> Choice:
    """With no back end, the greedy choice stands."""
    menu = build_menu(question, breadth)
    untouched = Ledger(menu)
    scales = Scales(question, untouched.forecast().peak)
    greedy = _priced(choose_greedily(menu, scales), scales)
    best, bound = min(_priced(untouched, scales), greedy, key=lambda each: each.cost), -math.inf
    if backend and menu.decisions:
        best, bound = _improved(RewriteFormulation(menu, scales), backend, best, effort)
    counts = {number: menu.counts.get(number, number) for number in range(len(question.switches))}
    switches = {number: best.taken[count] for number, count in counts.items() if count in best.taken}
    return Choice(
        switches,
        [] if switches else place(menu, best.taken.keys(), best.stalls),
        best.forecast,
        greedy.forecast,
        _goal_bound(question, scales, best, bound),
    )


def _priced(ledger: Ledger, scales: Scales) -> _Solution:
    forecast, stalls = ledger.forecast(), [0] * ledger.menu.checkpoint_count
    return _Solution(scales.cost(*forecast, ledger.host_size), dict(ledger.taken), stalls, forecast)


def _improved(
    formulation: RewriteFormulation, backend: LinearSolver, best: _Solution, effort: float
) -> tuple[_Solution, float]:
    """Also returns a bound on the cost."""
    menu, program, fixed, bound = formulation.menu, formulation.program, dict[int, int](), -math.inf

    def better(values: list[float] | None) -> _Solution:
        return min(best, _read(formulation, values) if values else best, key=lambda each: each.cost)

    if program.decisions > _FEW_DECISIONS:
        relaxation = backend.Relaxation(program)
        relaxed, bound = relaxation.solve({})
        if relaxed is None:
            return best, bound
        switches = len(menu.question.switches)
        if switches and (relaxed := with_switches_rounded(menu, relaxation, relaxed)) is None:
            return best, bound
        if any(round(each) for each in relaxed[:switches]):  # the rest is chosen again once they are applied
            return better(relaxed), bound
        best = better(rounded(menu, relaxation, relaxed))
        if best.cost - bound <= formulation.scales.negligible_cost:
            return best, bound
        settled = {n: round(share) for n, share in enumerate(relaxed[: program.decisions]) if is_whole(share)}
        fixed = {n: value for n, value in settled.items() if value == best.taken.get(n, 0)}
    values, proven = backend.solve(program, fixed, best.taken, effort)
    return better(values), bound if fixed else max(bound, proven)


def _read(formulation: RewriteFormulation, values: list[float]) -> _Solution:
    program, scales = formulation.program, formulation.scales
    added_time = sum(values[variable] * time for variable, time in formulation.time.items()) * scales.time_unit
    return _Solution(
        sum(values[variable] * cost for variable, cost in program.costs.items()),
        {number: round(values[number]) for number in range(program.decisions) if values[number] > 0.5},
        [round(values[stall] * scales.tick) for stall in formulation.stalls],
        Forecast(round(values[formulation.peaks[-1]]) * scales.unit, round(added_time)),
    )


def _goal_bound(question: Question, scales: Scales, best: _Solution, bound: float) -> int:
    """The goal's figure, less all by which the cost may still fall."""
    slack = min(max(best.cost - bound, 0), best.cost)
    if question.memory_limit is None:
        return max(best.forecast.peak - math.ceil(slack / scales.peak_weight * scales.unit), 0)
    return max(
        best.forecast.added_time - math.ceil(slack / scales.time_weight * scales.time_unit),
        min(best.forecast.added_time, 0),
    )
