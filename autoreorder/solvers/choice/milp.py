"""Solves the choice's program through PuLP and HiGHS."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set

import highspy
import pulp

from autoreorder.solvers.choice.program import Answer, LinearProgram
from autoreorder.solvers.exact.highs import run_highs

_NODES_PER_EFFORT = 30  # of branch and bound


def relax(program: LinearProgram) -> Answer:
    return _solved(program, {}, 0, 1)


def solve(program: LinearProgram, fixed: Mapping[int, int], hint: Set[int], effort: float) -> Answer:
    """PuLP 3 cannot warm-start HiGHS, so the hint is not used."""
    return _solved(program, fixed, program.binaries, max(1, int(effort * _NODES_PER_EFFORT)))


def _solved(program: LinearProgram, fixed: Mapping[int, int], integers: int, most_nodes: int) -> Answer:
    model = pulp.LpProblem("choice", pulp.LpMinimize)
    bounds = [(fixed[n], fixed[n]) if n in fixed else each for n, each in enumerate(program.bounds)]
    variables = [
        model.add_variable(f"x{number}", least, most, pulp.LpInteger if number < integers else pulp.LpContinuous)
        for number, (least, most) in enumerate(bounds)
    ]
    for terms, least, is_equation in (row for row in program.rows if row.terms):
        total = pulp.lpSum([factor * variables[number] for number, factor in terms.items()])
        model += total == least if is_equation else total >= least
    model.setObjective(pulp.lpSum([cost * variables[number] for number, cost in program.costs.items()]))
    highs, found = run_highs(model, pulp.HiGHS(msg=False, threads=1, gapRel=1e-4, mip_max_nodes=most_nodes))
    if found is None:
        return Answer(None, -math.inf)
    info = highs.getInfo()
    is_optimal = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    bound = info.mip_dual_bound if integers else info.objective_function_value if is_optimal else -math.inf
    return Answer([found.get(each.name, least) for each, (least, _) in zip(variables, bounds, strict=True)], bound)
