"""Solves the program in each form, and takes the simplest that no other clearly beats."""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module

from autoreorder.solvers.remat.formulation import RematFormulation
from autoreorder.solvers.remat.question import Cut, LoopForm, Region, RematQuestion, RematSolution

_EFFORT = 8.0  # with less, a loop in two parts ends up to 0.5% of the step from its optimum
# Of the forward pass's time. A second loop compiles longer, and nothing overlaps across its edges.
_SECOND_LOOP_SHARE = 0.005


def choose(
    question: RematQuestion, uses_pulp: bool = False, forms: Collection[LoopForm] = tuple(LoopForm)
) -> RematSolution:
    """The fastest choice within the sizes, or else the smallest."""
    second_loop = _SECOND_LOOP_SHARE * sum(each.forward_time * each.length * each.runs for each in question.regions)
    uniform = solve(question, LoopForm.UNIFORM, uses_pulp)
    found = [uniform] if uniform else []
    has_loop = any(region.length > 1 for region in question.regions)
    if LoopForm.TWO_PARTS in forms and has_loop and uniform and uniform.time > second_loop:
        found += filter(None, [solve(question, LoopForm.TWO_PARTS, uses_pulp)])
    if LoopForm.SEGMENTS in forms and has_loop and _lacks_room_for_carries(question):
        found += filter(None, [solve(question, LoopForm.SEGMENTS, uses_pulp)])
    if question.gpu_size is None:
        return min(found, key=lambda each: each.gpu_size)
    if not found:
        return choose(question._replace(gpu_size=None, host_size=0), uses_pulp, forms)
    return min(found, key=lambda each: each.time + second_loop * any(len(cuts) > 1 for cuts in each.cuts))


def solve(question: RematQuestion, form: LoopForm, uses_pulp: bool = False) -> RematSolution | None:
    formulation = RematFormulation(question, form)
    backend = import_module(f"autoreorder.solvers.choice.{'milp' if uses_pulp else 'cp_sat'}")
    values = backend.solve(formulation.program, {}, {}, _EFFORT).values
    if values is None:
        return None
    solution = formulation.solution(values)
    return solution._replace(cuts=[*map(_lighter_first, question.regions, solution.cuts)])


def _lacks_room_for_carries(question: RematQuestion) -> bool:
    """Only then can it pay to run the forward pass a third time."""
    carries = sum((region.carried_size or 0) * region.length for region in question.regions)
    return question.gpu_size is None or carries > question.gpu_size


def _lighter_first(region: Region, cuts: list[Cut]) -> list[Cut]:
    """The backward pass frees the later iterations' memory sooner."""
    return sorted(cuts, key=lambda cut: (not cut.every, sum(region.values[n].size for n in cut.gpu)))
