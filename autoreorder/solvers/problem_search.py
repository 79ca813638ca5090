"""Combines the local search and an exact back end on one problem, as the chosen solver says."""

from __future__ import annotations

from autoreorder.model.construct import construct
from autoreorder.model.problem import positions
from autoreorder.model.simulator import Schedule
from autoreorder.options import Options
from autoreorder.solvers.anneal import local_search
from autoreorder.solvers.effort import EFFORT_SIZE, EFFORTS
from autoreorder.solvers.exact.search import CP_SAT, MILP, ExactSearch
from autoreorder.solvers.list_scheduling import list_schedule
from autoreorder.solvers.task import Runner, Task

TINY = 30  # nodes. Up to here an exact solver proves the optimum at once, so no tolerance or caution applies.
_TINY_EFFORT, _MOST_TINY_SOLVES = 2.0, 40  # a module with more of them repeats itself, or would take minutes
_MOST_SCALE = 30  # of the budget, however large the module
_GREEDY_MUST_CLOSE = 10  # a list schedule is taken if it leaves at most one part in so many of the gap
_WORTHWHILE_GAP = 0.01  # of the time; below it, an exact solver beside the local search does not repay its start-up


class ProblemSearch:
    """A `share` is a part of the whole budget."""

    def __init__(self, options: Options, runner: Runner, instruction_count: int, share: float = 1.0) -> None:
        self.runner, effort = runner, EFFORTS[options.effort]
        scale = share * min(max(1.0, instruction_count / EFFORT_SIZE), _MOST_SCALE)
        self.work = int(effort.work * scale) if options.solver in ("auto", "local-search") else 0
        self.exact_effort = scale * {"auto": effort.exact, "local-search": 0.0}.get(options.solver, effort.exact_alone)
        self.uses_exact = options.solver != "local-search"
        self.worthwhile_gap = _WORTHWHILE_GAP if self.work and options.effort != "high" else 0.0
        self.exact = ExactSearch(MILP if options.solver == "milp" else CP_SAT, runner)
        self.tiny_solves_left = _MOST_TINY_SOLVES
        self._proofs: dict[object, tuple[Schedule, int]] = {}

    def improve(self, task: Task, best: Schedule, share: float) -> Schedule:
        if self.work and not task.is_done(best):
            if task.minimize_memory:
                best = local_search.lower_peak(task, best, self.runner, int(self.work * share))
            else:
                best = local_search.speed_up(task, self._best_greedy(task, best), self.runner, int(self.work * share))
        if task.is_done(best):
            return best
        best, bound = self.prove(task, best, share)
        is_open = bound < (best.peak if task.minimize_memory else best.time)
        if is_open and self._is_worthwhile(task, best) and len(task.problem) > min(self.exact.backend.window_sizes):
            best = self.exact.in_windows(task, best, self.exact_effort * share)
        return best

    def _is_worthwhile(self, task: Task, best: Schedule) -> bool:
        if task.minimize_memory:
            return not self.work
        return best.time - task.good_enough > self.worthwhile_gap * task.own_time(best)

    def prove(self, task: Task, start: Schedule, share: float) -> tuple[Schedule, int]:
        """Solves the whole problem exactly if it is small enough, which also gives a bound. Nothing is asked twice."""
        problem = task.problem
        is_tiny = len(problem) <= TINY and self.tiny_solves_left > 0
        effort = max(self.exact_effort * share, _TINY_EFFORT if is_tiny else 0)
        is_small = len(problem) <= self.exact.backend.whole_size and self._is_worthwhile(task, start)
        if not (self.uses_exact and effort and (is_tiny or is_small)) or self.runner.is_stopped:
            return start, 0
        question = problem.nodes, problem.buffers, task.minimize_memory, task.memory_limit, task.deadline
        if question not in self._proofs:
            self.tiny_solves_left -= 1 if is_tiny else 0
            self._proofs[question] = self.exact.whole(task, start, effort)
        best, bound = self._proofs[question]
        return min([start, best], key=task.rank), bound

    def add_slack(self, task: Task, best: Schedule, share: float) -> Schedule:
        return local_search.add_slack(task, best, self.runner, int(self.work * share)) if self.work else best

    def _best_greedy(self, task: Task, best: Schedule) -> Schedule:
        """A list schedule is taken only if it all but meets the bound: elsewhere the input anneals to a better end."""
        problem = task.problem
        order = list_schedule(problem, positions(best.order).tolist())
        if problem.is_restricted:
            order = construct(problem, positions(order).tolist())
        found = task.legalized(order)
        if found is None or _GREEDY_MUST_CLOSE * (found.time - task.good_enough) > best.time - task.good_enough:
            return best
        return min([best, found], key=task.rank)
