"""Runs HiGHS on a PuLP model."""

from __future__ import annotations

from typing import Any

import highspy


def run_highs(model: Any, solver: Any) -> tuple[Any, dict[str, float] | None]:
    """HiGHS after its run, and the value of each variable in use by name, if there is a solution.

    PuLP 3 and 4 report a status in different ways, and neither knows a node limit; so HiGHS itself is asked.
    """
    if hasattr(solver, "createAndConfigureSolver"):  # PuLP 4 does this as it builds
        solver.createAndConfigureSolver(model)
    solver.buildSolverModel(model)
    highs = model.solverModel
    highs.run()
    if highs.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return highs, None
    values = highs.getSolution().col_value
    return highs, {variable.name: values[column] for column, variable in enumerate(model.variables())}
