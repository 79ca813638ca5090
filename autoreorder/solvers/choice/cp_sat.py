"""Solves the choice's program with OR-Tools: its relaxation with GLOP, and in whole numbers with CP-SAT."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ortools.linear_solver import linear_solver_pb2, pywraplp
from ortools.sat.python import cp_model

from autoreorder.solvers.choice.program import LinearProgram, LinearSolution

_DETERMINISTIC_UNITS_PER_EFFORT = 0.1
# A solve of the relaxation that needs more has met a badly conditioned basis, and the next from there seldom ends.
_DETERMINISTIC_UNITS_PER_ROW, _MOST_UNFINISHED = 6e-4, 2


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
        self._unfinished, work = 0, _DETERMINISTIC_UNITS_PER_ROW * max(len(program.rows), 1000)
        self._solver.SetSolverSpecificParametersAsString(
            f"use_dual_simplex: true use_preprocessing: false max_deterministic_time: {work}"
        )

    def solve(self, newly_fixed: Mapping[int, int]) -> LinearSolution:
        for number, value in newly_fixed.items():
            self._variables[number].SetBounds(value, value)
        if self._unfinished == _MOST_UNFINISHED:
            return LinearSolution(None, -math.inf)
        if (status := self._solver.Solve()) != pywraplp.Solver.OPTIMAL:
            self._unfinished += status != pywraplp.Solver.INFEASIBLE
            return LinearSolution(None, -math.inf)
        response = linear_solver_pb2.MPSolutionResponse()
        self._solver.FillSolutionResponseProto(response)
        return LinearSolution(list(response.variable_value), response.objective_value)


def solve(program: LinearProgram, fixed: Mapping[int, int], hint: Mapping[int, int], effort: float) -> LinearSolution:
    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    proto, free = model.proto, [number for number in range(len(program.bounds)) if number not in fixed]
    column = {number: at for at, number in enumerate(free)}
    for number in free:
        proto.variables.add().domain.extend(program.bounds[number])
    for terms, least, is_equation in program.rows:  # most of them hold only fixed decisions
        if open_terms := [number for number in terms if number in column]:
            rest = least - sum(factor * fixed.get(number, 0) for number, factor in terms.items())
            linear = proto.constraints.add().linear
            linear.vars.extend([column[number] for number in open_terms])
            linear.coeffs.extend([terms[number] for number in open_terms])
            linear.domain.extend((rest, rest if is_equation else cp_model.INT_MAX))
    proto.objective.vars.extend([column[number] for number in program.costs if number in column])
    proto.objective.coeffs.extend([cost for number, cost in program.costs.items() if number in column])
    proto.objective.offset = sum(program.costs.get(number, 0) * value for number, value in fixed.items())
    decisions = [number for number in free if number < program.decisions]
    proto.solution_hint.vars.extend([column[number] for number in decisions])
    proto.solution_hint.values.extend([hint.get(number, 0) for number in decisions])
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
        return LinearSolution(None, -math.inf)
    values = {**fixed, **dict(zip(free, solver.response_proto.solution, strict=True))}
    return LinearSolution([float(values[number]) for number in range(len(program.bounds))], solver.best_objective_bound)
