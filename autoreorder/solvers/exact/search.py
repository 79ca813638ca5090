"""Runs an exact back end: on a whole problem where it is small, and otherwise on windows."""

from __future__ import annotations

import random
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from autoreorder.model.problem import UNLIMITED, Integers, Order, identity, zeros
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.solvers.exact.formulation import Formulation
from autoreorder.solvers.exact.windows import excerpt, widened
from autoreorder.solvers.task import LANES, Runner, Task, Window, combinations

WORK_PER_EFFORT = 50_000_000  # nodes that the local search visits in the time of one unit of an exact solver's effort
_LARGEST_PRODUCT = 1 << 61  # of ticks and variables; CP-SAT refuses a model whose sums could overflow
_Result = TypeVar("_Result")


class Backend(NamedTuple):
    name: str
    whole_size: int  # the most nodes for which the whole problem is tried
    window_sizes: tuple[int, ...]
    window_effort: float  # on average; a hard window may take twice as much

    def formulate(self, task: Task, horizon: int) -> Formulation:
        """Imports the solver only now."""
        if self.name == "milp":
            from autoreorder.solvers.exact.milp import Milp

            return Milp(task, horizon)
        from autoreorder.solvers.exact.cp_sat import CpSat

        return CpSat(task, horizon)


CP_SAT = Backend("cp-sat", 150, (40, 60, 80), 0.14)
MILP = Backend("milp", 40, (12, 16), 0.3)


def horizon_of(task: Task, start: Schedule) -> int:
    """A time that the optimum does not exceed."""
    in_series = sum(node.duration for node in task.problem.nodes)
    if task.minimize_memory:
        return min(task.deadline, in_series)
    return start.time if start.peak <= task.memory_limit else in_series


class ExactSearch:
    def __init__(self, backend: Backend, runner: Runner) -> None:
        self.backend, self.runner = backend, runner
        self.random = random.Random(0)
        self._active: list[Formulation] = []

    def whole(self, task: Task, start: Schedule, effort: float) -> tuple[Schedule, int]:
        """The better of `start` and what is found, and a bound as `Formulation.solve` gives it."""
        [(order, bound)] = self._run([partial(self._solve, task, start, effort)])
        self.runner.on_work(int(effort * WORK_PER_EFFORT))
        found = None if order is None else task.legalized(order)
        return min([start, found or start], key=task.rank), bound

    def in_windows(self, task: Task, best: Schedule, effort: float) -> Schedule:
        """Windows are drawn around the waits, or around the memory peak. Where they fail they grow, and get rarer."""
        failures, idle_rounds = zeros(len(best.order)), 0
        for _ in range(round(effort / self.backend.window_effort)):
            if task.is_done(best) or self.runner.is_stopped or idle_rounds > 10 + len(best.order) // 20:
                break
            windows = self._draw(task, best, failures[best.order])
            orders = self._run([partial(self._solve_window, task, best, window) for window in windows])
            self.runner.on_work(int(self.backend.window_effort * WORK_PER_EFFORT))
            for (low, high), order in zip(windows, orders, strict=True):
                has_gained = _rank(task, simulate(task.problem, order)) < _rank(task, best)
                failures[order[low:high]] = 0 if has_gained else failures[order[low:high]] + 1
            found = (task.legalized(order) for order in combinations(list(zip(windows, orders, strict=True))))
            before, best = best, min([*filter(None, found), best], key=partial(_rank, task))
            idle_rounds = 0 if _rank(task, best) < _rank(task, before) else idle_rounds + 1
        return best

    def _draw(self, task: Task, best: Schedule, failures: Integers) -> list[Window]:
        """One for each lane, apart if there is room. The root of a wait weighs, as short ones are easier to hide."""
        need = np.where(best.memory == best.peak, 1, 0) if task.minimize_memory else np.sqrt(best.wait[best.order])
        weight, count, sizes = (need * 1024 / (1 + failures)).astype(np.int64), len(need), self.backend.window_sizes
        windows = []
        for _ in range(LANES):
            total = np.cumsum(weight if weight.any() else need > 0)
            centre = int(np.searchsorted(total, self.random.randrange(total[-1]), "right")) if total[-1] else count - 1
            width = sizes[failures[centre] // 2 % len(sizes)]
            low = max(0, min(centre - self.random.randrange(width // 5, width - width // 5), count - width))
            windows.append(widened(task.problem, best.order, Window(low, min(low + width, count))))
            weight[max(0, low - max(sizes)) : low + width + max(sizes)] = 0
        return windows

    def _solve_window(self, task: Task, best: Schedule, window: Window) -> Order:
        part = excerpt(task.problem, best, window)
        deadline = task.deadline if task.deadline == UNLIMITED else task.deadline - part.elapsed
        start = simulate(part.problem, identity(len(part.problem)))
        if task.minimize_memory:  # a window may spend only its share of the slack
            deadline = min(deadline, start.time + max((deadline - start.time) // 4, 0))
        inner = Task(part.problem, task.minimize_memory, task.memory_limit, deadline)
        order, _ = self._solve(inner, start, 2 * self.backend.window_effort)
        return best.order if order is None else part.spliced(best.order, order)

    def _solve(self, task: Task, start: Schedule, effort: float) -> tuple[Order | None, int]:
        """The rule that synchronous collectives run alone is costly to state, and seldom needed: see `settle`."""
        horizon = horizon_of(task, start)
        if horizon * len(task.problem) ** 2 * 8 > _LARGEST_PRODUCT:
            return None, 0
        for states_rule in (False, True):
            formulation = self.backend.formulate(task, horizon)
            if states_rule:
                formulation.add_running_alone()
            if start.time <= horizon and start.peak <= task.memory_limit:
                formulation.suggest(start.order, start.peak)
            self._active.append(formulation)
            order, bound = formulation.solve(effort)
            if order is None or self.runner.is_stopped or _settles_freely(task, order):
                break
        return order, bound

    def _run(self, jobs: list[partial[_Result]]) -> list[_Result]:
        try:
            return self.runner.run(jobs, self._interrupt)
        finally:
            self._active.clear()

    def _interrupt(self) -> None:
        for formulation in list(self._active):
            formulation.interrupt()


def _settles_freely(task: Task, order: Order) -> bool:
    raw, settled = simulate(task.problem, order), task.legalized(order)
    return settled is not None and settled.time <= raw.time and settled.peak <= raw.peak


def _rank(task: Task, schedule: Schedule) -> tuple[int, ...]:
    """A window lowers one peak of several, which is progress too."""
    rank = task.rank(schedule)
    return (*rank[:2], int((schedule.memory == schedule.peak).sum()), *rank[2:]) if task.minimize_memory else rank
