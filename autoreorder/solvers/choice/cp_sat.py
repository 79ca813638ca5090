"""Solves the choice's program with OR-Tools: its relaxation with GLOP, and in whole numbers with CP-SAT."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ortools.linear_solver import linear_solver_pb2, pywraplp
from ortools.sat.python import cp_model

from autoreorder.solvers.choice.program import Answer, LinearProgram

_DETERMINISTIC_UNITS_PER_EFFORT = 0.1
_MOST_PIVOTS_PER_ROW = 3  # under one is usual; a solve that needs more is cycling


class Relaxation:
    """GLOP goes on from its last basis when bounds change."""

    def __init__(self, program: LinearProgram) -> None:
        model = linear_solver_pb2.MPModelProto()
        for number, (least, most) in enumerate(program.bounds):
            model.variable.add(lower_bound=least, upper_bound=most, objective_coefficient=program.costs.get(number, 0))
        for terms, least, is_equation in program.rows:
            upper = least if is_equation else math.inf
            model.constraint.add(var_index=terms, coefficient=terms.values(), lower_bound=least, upper_bound=upper)
        self._solver = pywraplp.Solver.CreateSolver("GLOP")
        self._solver.LoadModelFromProto(model)
        self._variables = self._solver.variables()
        pivots = _MOST_PIVOTS_PER_ROW * (len(program.rows) + 1)
        self._solver.SetSolverSpecificParametersAsString(
            f"use_dual_simplex: true use_preprocessing: false max_number_of_iterations: {pivots}"
        )

    def solve(self, newly_fixed: Mapping[int, int]) -> Answer:
        for number, value in newly_fixed.items():
            self._variables[number].SetBounds(value, value)
        if self._solver.Solve() != pywraplp.Solver.OPTIMAL:
            return Answer(None, -math.inf)
        response = linear_solver_pb2.MPSolutionResponse()
        self._solver.FillSolutionResponseProto(response)
        return Answer(list(response.variable_value), response.objective_value)


def solve(program: LinearProgram, fixed: Mapping[int, int], hint: Mapping[int, int], effort: float) -> Answer:
    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    bounds = [(fixed[n], fixed[n]) if n in fixed else each for n, each in enumerate(program.bounds)]
    variables = [model.new_int_var(least, most, "") for least, most in bounds]

    def total(terms: Mapping[int, int]) -> cp_model.LinearExpr:
        return cp_model.LinearExpr.weighted_sum([variables[number] for number in terms], list(terms.values()))

    for terms, least, is_equation in program.rows:
        model.add_linear_constraint(total(terms), least, least if is_equation else cp_model.INT_MAX)
    model.minimize(total(program.costs))
    for number in (number for number in range(program.decisions) if number not in fixed):
        model.add_hint(variables[number], hint.get(number, 0))
    parameters = solver.parameters
    parameters.num_workers = 1  # several would race
    parameters.max_deterministic_time = effort * _DETERMINISTIC_UNITS_PER_EFFORT
    parameters.catch_sigint_signal = False  # it would take Python's handler away for good
    parameters.linearization_level = 2
    parameters.search_branching = cp_model.LP_SEARCH
    parameters.add_lp_constraints_lazily = False
    parameters.cp_model_probing_level = parameters.symmetry_level = 0
    parameters.max_presolve_iterations = 1
    status = solver.solve(model)
    if status == cp_model.MODEL_INVALID:
        raise AssertionError(f"CP-SAT refuses our model: {model.validate()}")
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return Answer(None, -math.inf)
    return Answer([float(value) for value in solver.response_proto.solution], solver.best_objective_bound)
