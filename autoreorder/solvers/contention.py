"""Solves a step in which overlap costs time: the solvers propose on the scaled step, and the simulator judges."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from autoreorder.model.overlap import scaled, step_bound, with_slowdown
from autoreorder.model.problem import FREE, UNLIMITED, Slowdown
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.solvers.request import Request, Solution

FreeSolver = Callable[[Step, Request], Solution]

_TOLERATED_LOSS = 0.0005  # of the input's step time, should overlap turn out to be free


def solve_contended(step: Step, request: Request, minimizes_memory: bool, solve_free: FreeSolver) -> Solution:
    start = simulate_step(step, request.start)
    searched = scaled(step, start)
    scaled_start = simulate_step(searched, request.start).time
    slowdowns = {Slowdown(*pair) for problem in step for pair in problem.slowdowns[problem.collectives].tolist()} or {
        FREE
    }
    most_saving = max(each.saving if each.pays else 1.0 for each in slowdowns)
    least_scale = min(1.0, *(each.scale for each in slowdowns))
    spare = request.input_time - start.time
    deadline = UNLIMITED if request.input_time == UNLIMITED else scaled_start + int(spare / most_saving)
    solution = solve_free(searched, replace(request, input_time=deadline, least_scale=least_scale))
    best = simulate_step(step, solution.best.orders)
    if minimizes_memory and not request.is_final:  # its deadline is only a guide
        return replace(solution, best=best)
    if minimizes_memory and best.time > (due := max(request.input_time, start.time)) and solution.best.time <= deadline:
        # The scaled deadline is exact only for one pair of factors. An order on the search's way may be on time.
        earlier = (simulate_step(step, orders) for orders in reversed(solution.stages))
        best = next((each for each in earlier if each.time <= due), best)
    is_for_time = request.is_final and not minimizes_memory
    if start.peak <= request.memory_limit and is_for_time and _loses_with_free_overlap(best, start):
        safer = solve_free(
            scaled(with_slowdown(step, FREE), start), replace(request, warm_start=best.orders, input_time=0)
        )
        best = simulate_step(step, safer.best.orders)
    if start.peak <= request.memory_limit and best.time > max(
        request.input_time if minimizes_memory else 0, start.time
    ):
        best = start
    if not (request.is_final and request.proves):
        return replace(solution, best=best)
    free_time = simulate_step(with_slowdown(step, FREE), best.orders).time
    bound = step_bound(step, solution.lower_bound, free_time)
    is_raised = solution.lower_bound != solution.unlimited_bound
    unlimited_bound = step_bound(step, solution.unlimited_bound, free_time) if is_raised else bound
    return replace(solution, best=best, lower_bound=bound, unlimited_bound=unlimited_bound)


def _loses_with_free_overlap(found: StepSchedule, start: StepSchedule) -> bool:
    """The factors rest on thin evidence, so a gain must not depend on them."""
    free = with_slowdown(found.step, FREE)
    return simulate_step(free, found.orders).time > simulate_step(free, start.orders).time * (1 + _TOLERATED_LOSS)
