"""Runs an exact back end: on a whole problem where it is small, and otherwise on windows."""

from __future__ import annotations

import random
import warnings
from bisect import bisect_right
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from autoreorder.model.legality import is_legal
from autoreorder.model.problem import UNLIMITED, Order, Problem
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.vectors import Flags, Integers, identity, zeros
from autoreorder.solvers.exact.formulation import PAIRWISE_SIZE, Formulation
from autoreorder.solvers.exact.windows import excerpt, joinable, widened
from autoreorder.solvers.task import LEAST_LANES, MOST_LANES, SPECK, LaneRunner, Task, Window, merged

WORK_PER_EFFORT = 50_000_000  # nodes that the local search visits in the time of one unit of an exact solver's effort
# CP-SAT adds up times, and in a cumulative multiplies them by sizes, in 64 bits.
_LARGEST_PRODUCT = 1 << 61
_WINDOW_UNITS = 1024  # of time, in a window's work; finer ones make a solver hunt for gains that nobody would notice
_NODES_PER_LANE = 1000  # so that windows seldom meet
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


CP_SAT = Backend("cp-sat", 150, (30, 45, 60), 0.04)
MILP = Backend("milp", 40, (12, 16), 0.3)


def in_units(task: Task, unit: int) -> Task:
    """Rounded down, so that a bound for it, times `unit`, is one for `task`."""
    problem = task.problem.with_durations({i: node.duration // unit for i, node in enumerate(task.problem.nodes)})
    return replace(task, problem=problem, deadline=UNLIMITED if task.deadline == UNLIMITED else task.deadline // unit)


def least_unit(problem: Problem, horizon: int) -> int:
    """Of time, for which no sum or product in the program overflows. There are more ticks in a unit than nodes."""
    ticks = len(problem) + 1
    factor = max(8 * ticks, sum(buffer.size for buffer in problem.buffers) if len(problem) > PAIRWISE_SIZE else 0)
    return 1 + (horizon + 1) * ticks * factor // _LARGEST_PRODUCT


def horizon_of(task: Task, start: Schedule) -> int:
    """A time that the optimum does not exceed."""
    in_series = sum(node.duration for node in task.problem.nodes)
    if task.minimize_memory:
        return min(task.deadline, in_series)
    return start.time if start.peak <= task.memory_limit else in_series


class ExactSearch:
    def __init__(self, backend: Backend, runner: LaneRunner) -> None:
        self.backend, self.runner = backend, runner
        self.random = random.Random(0)
        self._active: list[Formulation] = []

    def whole(self, task: Task, start: Schedule, effort: float) -> tuple[Schedule, int]:
        """The better of `start` and what is found, and a bound as `Formulation.solve` gives it."""
        unit = least_unit(task.problem, horizon_of(task, start))
        [(order, bound)] = self._run([partial(self._solve, in_units(task, unit), start.order, effort)])
        self.runner.on_work(int(effort * WORK_PER_EFFORT))
        found = None if order is None else task.legalized(order)
        return min([start, found or start], key=task.rank), bound if task.minimize_memory else min(
            bound * unit, UNLIMITED
        )

    def in_windows(self, task: Task, best: Schedule, effort: float) -> Schedule:
        """Windows are drawn around the waits, or around the memory peak. Where they fail they grow, and get rarer."""
        failures, idle, rank = zeros(len(best.order)), 0, partial(_rank, task)
        while effort > 0 and not (task.is_done(best) or self.runner.is_stopped or idle > 20 + len(best.order) // 10):
            joins = joinable(task.problem, best.order, task.time_unit / SPECK) & (not task.minimize_memory)
            windows = self._draw(task, best, failures[best.order], joins)
            orders = self._run([partial(self._solve_window, task, best, window, joins) for window in windows])
            spent = self.backend.window_effort * len(windows) / LEAST_LANES
            self.runner.on_work(int(spent * WORK_PER_EFFORT))
            for (low, high), order in zip(windows, orders, strict=True):
                has_gained = rank(simulate(task.problem, order)) < rank(best)
                failures[order[low:high]] = 0 if has_gained else failures[order[low:high]] + 1
            before, (best, _) = best, merged(task, best, list(zip(windows, orders, strict=True)), rank)
            effort, idle = effort - spent, 0 if rank(best) < rank(before) else idle + len(windows)
        return best

    def _draw(self, task: Task, best: Schedule, failures: Integers, joins: Flags) -> list[Window]:
        """Disjoint ones, for as many lanes as there is room. The root of a wait weighs, as short ones hide best."""
        need = np.where(best.memory == best.peak, 1, 0) if task.minimize_memory else np.sqrt(best.wait[best.order])
        weight, count, sizes = (
            np.ceil(need * 1024 / (1 + failures)).astype(np.int64),
            len(need),
            self.backend.window_sizes,
        )
        weight[-1] += 1  # the last transfer may outlast the last node
        cuts = np.append(np.flatnonzero(~joins), count).tolist()
        windows: list[Window] = []
        for _ in range(min(max(count // _NODES_PER_LANE, LEAST_LANES), MOST_LANES)):
            if not (total := np.cumsum(weight))[-1]:
                break
            centre = int(np.searchsorted(total, self.random.randrange(total[-1]), "right"))
            width = sizes[failures[centre] // 2 % len(sizes)]
            first = bisect_right(cuts, centre) - 1 - self.random.randrange(width // 5, width - width // 5)
            first = max(0, min(first, len(cuts) - 1 - width))
            low, high = widened(task.problem, best.order, Window(cuts[first], cuts[min(first + width, len(cuts) - 1)]))
            if all(high <= other.low or other.high <= low for other in windows):
                windows.append(Window(low, high))
            weight[max(0, low - width) : high + width] = 0
        return windows

    def _solve_window(self, task: Task, best: Schedule, window: Window, joins: Flags) -> Order:
        part = excerpt(best, window, joins)
        if simulate(part.problem, identity(len(part.problem))).peak > task.memory_limit:
            part = excerpt(best, window)
        own_work = int(task.problem.durations[best.order[window.low : window.high]].sum())
        unit = max(least_unit(part.problem, int(part.problem.durations.sum())), own_work // _WINDOW_UNITS)
        inner = in_units(Task(part.problem, task.minimize_memory, task.memory_limit), unit)
        order = identity(len(part.problem))
        if task.deadline != UNLIMITED:  # a window may spend only its share of the slack
            slack = max(task.deadline - best.time, 0) // (2 * LEAST_LANES)
            inner = replace(inner, deadline=simulate(inner.problem, order).time + slack // unit)
        found, _ = self._solve(inner, order, 2 * self.backend.window_effort)
        return best.order if found is None else part.spliced(best.order, found)

    def _solve(self, task: Task, known: Order, effort: float) -> tuple[Order | None, int]:
        """The rule that synchronous collectives run alone is costly to state, and seldom needed: see `settle`."""
        start = simulate(task.problem, known)
        horizon = horizon_of(task, start)
        is_solution = start.time <= horizon and start.peak <= task.memory_limit
        for states_rule in (False, True):
            formulation = self.backend.formulate(task, horizon)
            if states_rule:
                formulation.add_running_alone()
            if is_solution:
                formulation.suggest(start.order, start.peak)
            self._active.append(formulation)
            order, bound = formulation.solve(effort)
            if order is None or self.runner.is_stopped or _settles_freely(task, order):
                break
        if (
            is_solution
            and bound > (start.peak if task.minimize_memory else start.time)
            and is_legal(task.problem, known)
        ):
            message = f"{self.backend.name} denies an order that exists, and is ignored. Please report this as a bug"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return order, 0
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
