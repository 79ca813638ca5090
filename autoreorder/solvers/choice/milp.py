"""Solves the choice's program through PuLP and HiGHS."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import highspy
import pulp

from autoreorder.solvers.choice.program import LinearProgram, LinearSolution
from autoreorder.solvers.exact.highs import run_highs

_NODES_PER_EFFORT = 30  # of branch and bound
_NO_COST = 1e-12


class Relaxation:
    """HiGHS goes on from its last basis when bounds change."""

    def __init__(self, program: LinearProgram) -> None:
        model, self._columns = _model(program, {}, 0)
        self._highs, _ = run_highs(model, pulp.HiGHS(msg=False, threads=1))

    def solve(self, newly_fixed: Mapping[int, int]) -> LinearSolution:
        for number, value in newly_fixed.items():
            self._highs.changeColBounds(self._columns[number], value, value)
        self._highs.run()
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return LinearSolution(None, -math.inf)
        return LinearSolution(_values(self._highs, self._columns), self._highs.getInfo().objective_function_value)


def solve(program: LinearProgram, fixed: Mapping[int, int], hint: Mapping[int, int], effort: float) -> LinearSolution:
    """PuLP 3 cannot warm-start HiGHS, so the hint is not used."""
    model, columns = _model(program, fixed, program.decisions)
    most_nodes = max(1, int(effort * _NODES_PER_EFFORT))
    highs, found = run_highs(model, pulp.HiGHS(msg=False, threads=1, gapRel=0, mip_max_nodes=most_nodes))
    return (
        LinearSolution(_values(highs, columns), highs.getInfo().mip_dual_bound)
        if found
        else LinearSolution(None, -math.inf)
    )


def _model(program: LinearProgram, fixed: Mapping[int, int], integers: int) -> tuple[Any, list[int]]:
    """Also returns each variable's column. All are in the objective, since PuLP leaves out those that are unused."""
    model = pulp.LpProblem("choice", pulp.LpMinimize)
    bounds = [(fixed[n], fixed[n]) if n in fixed else each for n, each in enumerate(program.bounds)]
    variables = [
        model.add_variable(f"x{number}", least, most, pulp.LpInteger if number < integers else pulp.LpContinuous)
        for number, (least, most) in enumerate(bounds)
    ]
    for terms, least, is_equation in (row for row in program.rows if row.terms):
        total = pulp.lpSum([factor * variables[number] for number, factor in terms.items()])
        model += total == least if is_equation else total >= least
    model.setObjective(pulp.lpSum([(program.costs.get(n) or _NO_COST) * each for n, each in enumerate(variables)]))
    column = {each.name: at for at, each in enumerate(model.variables())}
    return model, [column[each.name] for each in variables]


def _values(highs: Any, columns: list[int]) -> list[float]:
    found = highs.getSolution().col_value
    return [found[column] for column in columns]
