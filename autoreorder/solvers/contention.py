"""Solves a step in which overlap costs time: the solvers propose on the scaled step, and the simulator judges."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from autoreorder.model.overlap import scaled, step_bound, with_slowdown
from autoreorder.model.problem import FREE, UNLIMITED
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.solvers.request import Request, Solution

FreeSolver = Callable[[Step, Request], Solution]

_MOST_TRIES = 3  # at a deadline. The first is enough unless the factors differ between collectives
_TOLERATED_LOSS = 0.0005  # of the input's step time, should overlap turn out to be free


def solve_contended(step: Step, request: Request, minimizes_memory: bool, solve_free: FreeSolver) -> Solution:
    start, searched = simulate_step(step, request.start), scaled(step)
    scaled_start = simulate_step(searched, request.start).time
    slowdowns = {problem.nodes[i].slowdown for problem in step for i in problem.collectives}
    most_saving = max(each.saving if each.pays else 1.0 for each in slowdowns)
    least_scale = min(1.0, *(each.scale for each in slowdowns))
    spare = request.input_time - start.time
    for _ in range(_MOST_TRIES):
        deadline = UNLIMITED if request.input_time == UNLIMITED else scaled_start + int(spare / most_saving)
        solution = solve_free(searched, replace(request, input_time=deadline, least_scale=least_scale))
        best = simulate_step(step, solution.best.orders)
        late = best.time - max(request.input_time, start.time)
        if late <= 0 or not minimizes_memory or solution.best.time > deadline:
            break
        spare -= 2 * late
    is_for_time = request.is_final and not minimizes_memory
    if start.peak <= request.memory_limit and is_for_time and _loses_with_free_overlap(best, start):
        safer = solve_free(with_slowdown(step, FREE), replace(request, warm_start=best.orders, input_time=0))
        best = simulate_step(step, safer.best.orders)
    if start.peak <= request.memory_limit and best.time > max(
        request.input_time if minimizes_memory else 0, start.time
    ):
        best = start
    if not request.is_final:
        return Solution(best, 0, None)
    bound = step_bound(step, solution.lower_bound)
    is_raised = solution.lower_bound != solution.unlimited_bound
    unlimited_bound = step_bound(step, solution.unlimited_bound) if is_raised else bound
    return replace(solution, best=best, lower_bound=bound, unlimited_bound=unlimited_bound)


def _loses_with_free_overlap(found: StepSchedule, start: StepSchedule) -> bool:
    """The factors rest on thin evidence, so a gain must not depend on them."""
    free = with_slowdown(found.step, FREE)
    return simulate_step(free, found.orders).time > simulate_step(free, start.orders).time * (1 + _TOLERATED_LOSS)
