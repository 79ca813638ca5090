"""Combines the local search and an exact back end on one problem, as the chosen solver says."""

from __future__ import annotations

import math

from autoreorder.goal import Goal
from autoreorder.model.problem import Problem
from autoreorder.model.simulator import Schedule
from autoreorder.solvers.anneal import local_search
from autoreorder.solvers.effort import EFFORT_SIZE, EFFORTS
from autoreorder.solvers.exact.search import CP_SAT, MILP, ExactSearch
from autoreorder.solvers.greedy import packed
from autoreorder.solvers.request import Request
from autoreorder.solvers.task import LaneRunner, Task

# Nodes. Up to here an exact solver proves the optimum at once, so no tolerance or caution applies. A problem that is
# most of its step may be larger, as only a few solves are needed.
_TINY, _TINY_ALONE = 30, 64
_TINY_EFFORT, _MOST_TINY_SOLVES = 2.0, 40  # a module with more of them repeats itself, or would take minutes
_TURNS = 3
_MOST_SCALE = 30  # of the budget, however large the module
_WORTHWHILE_GAP = 0.02  # of the time; below it, an exact solver beside the local search does not repay its start-up


class ProblemSearch:
    """A `share` is a part of the whole budget."""

    def __init__(self, goal: Goal, runner: LaneRunner, request: Request, node_count: int) -> None:
        self.runner, effort = runner, EFFORTS[goal.effort]
        size = max(1.0, request.instruction_count / EFFORT_SIZE)
        # The power 3/4, as much of a large module is easy. Unlike a power, a root is rounded alike on all hosts.
        scale = request.share * min(math.sqrt(size * math.sqrt(size)), _MOST_SCALE)
        self.work = int(effort.work * scale) if goal.solver in ("auto", "local-search") else 0
        self.exact_effort = scale * {"auto": effort.exact, "local-search": 0.0}.get(goal.solver, effort.exact_alone)
        self.uses_exact = goal.solver != "local-search"
        self.worthwhile_gap = _WORTHWHILE_GAP if self.work and goal.effort != "high" else 0.0
        self.exact = ExactSearch(MILP if goal.solver == "milp" else CP_SAT, runner)
        self.node_count, self.is_greedy = node_count, request.is_greedy
        self.tiny_solves_left = _MOST_TINY_SOLVES
        self._proofs: dict[object, tuple[Schedule, int]] = {}

    def is_tiny(self, problem: Problem) -> bool:
        return len(problem) <= (_TINY_ALONE if 2 * len(problem) > self.node_count else _TINY)

    def improve(self, task: Task, best: Schedule, share: float) -> Schedule:
        if self.runner.is_stopped:
            return best
        if self.is_greedy:
            return packed(task, best, self.runner)
        if self.work and not task.is_done(best):
            if task.minimize_memory:
                best = local_search.lower_peak(task, best, self.runner, int(self.work * share))
            else:
                best = local_search.speed_up(task, best, self.runner, int(self.work * share))
        elif not task.minimize_memory and not task.is_done(best):
            best = packed(task, best, self.runner)
        if task.is_done(best):
            return best
        best, bound = self.prove(task, best, share)
        is_open = bound < (best.peak if task.minimize_memory else best.time)
        has_windows = len(task.problem) > min(self.exact.backend.window_sizes)
        if is_open and has_windows and self._is_worthwhile(task, best, best.time):
            # Alone, windows take turns with packing, which makes room for them and leads them off their plateaus.
            turns = 1 if self.work or task.minimize_memory else _TURNS
            for turn in range(turns):
                before, best = best.time, packed(task, best, self.runner) if turn else best
                best = self.exact.in_windows(task, best, self.exact_effort * share / turns)
                if turn and best.time == before:
                    break
        return best

    def _is_worthwhile(self, task: Task, best: Schedule, time: int) -> bool:
        if task.minimize_memory:
            return not self.work
        return best.time - task.good_enough > self.worthwhile_gap * time

    def prove(self, task: Task, start: Schedule, share: float) -> tuple[Schedule, int]:
        """Solves the whole problem exactly if it is small enough, which also gives a bound. Nothing is asked twice."""
        problem = task.problem
        is_tiny = self.is_tiny(problem) and self.tiny_solves_left > 0
        effort = max(self.exact_effort * share, _TINY_EFFORT if is_tiny else 0)
        if (
            not (
                self.uses_exact
                and effort
                and len(problem) <= self.exact.backend.whole_size
                and (is_tiny or self._is_worthwhile(task, start, task.own_time(start)))
            )
            or self.runner.is_stopped
        ):
            return start, 0
        question = problem.key, task.minimize_memory, task.memory_limit, task.deadline
        if question not in self._proofs:
            self.tiny_solves_left -= 1 if is_tiny else 0
            self._proofs[question] = self.exact.whole(task, start, effort)
        best, bound = self._proofs[question]
        return min([start, best], key=task.rank), bound

    def add_slack(self, task: Task, best: Schedule, share: float) -> Schedule:
        return local_search.add_slack(task, best, self.runner, int(self.work * share)) if self.work else best
