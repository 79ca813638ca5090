"""Chooses where, how hot and for how long to anneal. Budgets count the nodes visited in each lane, never seconds."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np

from autoreorder.scheduling.problem import KERNEL, START, UNLIMITED, Integers, integers
from autoreorder.scheduling.simulator import Schedule, simulate
from autoreorder.solvers.annealing import Objective, Run, anneal
from autoreorder.solvers.incremental import new_state
from autoreorder.solvers.task import LANES, Runner, Task, Window, combinations

T = lambda k, d: float(os.environ.get(k, d))


class Level(NamedTuple):
    """One pass over the order."""

    width: int  # of a window, in nodes
    work_per_node: int
    heat: float  # the first temperature, as a share of a typical transfer
    reach_bits: int


# Cheap passes come first, so that an easy problem ends early. Most of the gain on a hard one is from the long pass.
_WARM_UP = (Level(200, 600, 0.05, 7), Level(500, 2500, 0.1, 8))
_LONG_WIDTH, _LONG_HEAT, _LONG_REACH_BITS = 2000, 0.25, 9
_POLISH = (Level(500, 4000, 0.03, 8), Level(150, 4000, 0.02, 7))
_MOST_WORK_PER_NODE = 1_000_000
_COOLING = 0.94  # over all stages, to a fiftieth
_DULL_INTEREST = 24  # of 256: how often a kernel that is short and small is picked for a move
_STRESS_WEIGHT = 0.1


class LocalSearch:
    def __init__(self, task: Task, runner: Runner, seed: int = 0) -> None:
        self.task, self.runner = task, runner
        self.random = random.Random(seed)
        self.spent = 0
        problem = task.problem
        arrays = problem.arrays
        self.states = [new_state(problem, task.stressed_durations) for _ in range(LANES)]
        transfers = arrays.duration[(arrays.role == START) & ~arrays.blocks]
        self.time_unit = _typical(transfers if transfers.any() else arrays.duration)
        self.memory_unit = _typical(arrays.allocated)
        is_small = np.maximum(arrays.allocated, arrays.released) < self.memory_unit / 20
        is_dull = (arrays.role == KERNEL) & (arrays.duration < self.time_unit / 20) & is_small
        self.interest = integers(np.where(is_dull, _DULL_INTEREST, 256))
        # Elsewhere the rule that synchronous collectives run alone is cheaper to restore afterwards than to keep.
        self.checks_rules = problem.is_annotated or problem.max_in_flight != UNLIMITED

    def speed_up(self, best: Schedule, budget: int) -> Schedule:
        """`best` is within the memory limit, and so is the result."""
        objective = self._objective((1.0, _STRESS_WEIGHT), self.task.memory_limit, 0.02, is_level_hard=True)
        polishing = objective._replace(time_weights=(1.0, 0.0), area_weight=objective.area_weight / 10)
        budget += self.spent

        def where(schedule: Schedule) -> Integers:
            return schedule.wait[schedule.order]

        for level in _WARM_UP:
            best = self._pass(best, objective, level, where, budget)
        best = self._pass(best, polishing, _POLISH[0]._replace(work_per_node=1000), where, budget)
        work_per_node, idle_rounds = 12_000, 0
        while idle_rounds < 2 and not self._is_over(best, budget):
            before = best.time
            windows = len(self._windows(_LONG_WIDTH, where(best)))
            nodes = min(_LONG_WIDTH, len(best.order)) * -(-windows // LANES)
            affordable = (budget - self.spent) * 9 // 10 // max(nodes, 1)
            if affordable < 4 * work_per_node:  # one long pass beats two short ones
                work_per_node = affordable
            level = Level(_LONG_WIDTH, work_per_node, _LONG_HEAT, _LONG_REACH_BITS)
            best = self._pass(best, objective, level, where, budget)
            for level in _POLISH:
                best = self._pass(best, polishing, level, where, budget)
            idle_rounds = idle_rounds + 1 if before - best.time <= (before - self.task.good_enough) // 50 else 0
            work_per_node = min(8 * work_per_node, _MOST_WORK_PER_NODE)
        return best

    def cushion(self, best: Schedule, budget: int) -> Schedule:
        """Gives transfers slack, at no cost beyond the task's deadline and memory limit."""
        task = self.task
        objective = self._objective((0.0, 1.0), task.memory_limit, 0.5, is_level_hard=True)
        budget += self.spent

        def where(schedule: Schedule) -> Integers:
            return simulate(task.problem, schedule.order, task.stressed_durations).wait[schedule.order]

        def rank(schedule: Schedule) -> tuple[int, ...]:
            return *task.rank(schedule)[:2], task.stressed_time(schedule.order), schedule.time

        for level in (Level(300, 500, 0.005, 7), Level(600, 3000, 0.02, 8), Level(2000, 15_000, 0.05, 9)):
            before = rank(best)
            for windows in self._rounds(level, where(best), budget):
                best = min([best, *self._anneal(best, objective, level, windows)], key=rank)
            if rank(best) == before:
                break
        return best

    def squeeze(self, best: Schedule, budget: int) -> Schedule:
        """Presses down everything above a level somewhat under the peak, round after round."""
        task, current = self.task, best
        budget += self.spent
        work_per_node, idle_rounds = T("SW0", 500), 0
        for depth, width in cycle(eval(os.environ.get("CY", "((0.1, 1000), (0.03, 400), (0.3, 3000), (0.01, 2000))"))):
            if idle_rounds >= 6 or self._is_over(best, budget):
                break
            before = best.peak
            level = max(task.good_enough, int(best.peak * (1 - depth)))
            objective = self._objective((T("TW", 0.05), 0.0), level, T("EW", 0.3), is_level_hard=False)
            objective = objective._replace(excess_scale=max(1.0, (best.peak - level) / T("ES", 4)))
            plan = Level(width, int(work_per_node), T("HEAT", 0.1), int(T("RB", 10)))

            def rank(schedule: Schedule, level: int = level) -> tuple[int, ...]:
                excess = np.maximum(schedule.memory - level, 0)
                return task.rank(schedule)[0], int(excess.sum()) + int(excess.max()) * len(excess) // 16

            for windows in self._rounds(plan, np.maximum(current.memory - level, 0), budget):
                found = self._anneal(current, objective, plan, windows)
                current = min([*found, current], key=rank)
                best = min([best, *found], key=task.rank)
                if task.is_done(best):
                    break
            is_gain = before - best.peak > before // 2000
            idle_rounds = 0 if is_gain else idle_rounds + 1
            work_per_node = min(work_per_node * (T("G1", 1.2) if is_gain else 2), _MOST_WORK_PER_NODE)
        return best

    def _objective(
        self, time_weights: tuple[float, float], level: int, pressure: float, is_level_hard: bool
    ) -> Objective:
        """At `pressure` 1, a typical buffer above the level at one position costs as much as a typical transfer."""
        per_byte = self.time_unit / self.memory_unit
        return Objective(
            time_weights=time_weights,
            deadlines=(self.task.deadline, self.task.stressed_deadline),
            lateness_weight=T("LW", 1000.0),
            memory_level=level,
            excess_weight=pressure * per_byte,
            excess_scale=10.0 * self.memory_unit,
            is_level_hard=is_level_hard,
            area_weight=(T("AW", 1e-4) if is_level_hard else T("AW2", 1e-2)) * per_byte,
        )

    def _is_over(self, best: Schedule, budget: int) -> bool:
        return self.spent >= budget or self.task.is_done(best) or self.runner.is_stopped

    def _pass(
        self, best: Schedule, objective: Objective, level: Level, where: Callable[[Schedule], Integers], budget: int
    ) -> Schedule:
        for windows in () if self.task.is_done(best) else self._rounds(level, where(best), budget):
            best = min([*self._anneal(best, objective, level, windows), best], key=self.task.rank)
            if self.task.is_done(best):
                break
        return best

    def _windows(self, width: int, need: Integers) -> list[Window]:
        """Tiles the order from a random offset, and keeps the tiles where something is to be gained, neediest first."""
        count = len(need)
        if count <= width:
            return [Window(0, count)]
        tiles = -(-count // width)
        cuts = [
            0,
            *((count * i + self.random.randint(-count // 3, count // 3)) // tiles for i in range(1, tiles)),
            count,
        ]
        total = np.concatenate(([0], np.cumsum(need)))
        found = [Window(low, high) for low, high in pairwise(cuts) if total[high] > total[low] or high == count]
        return sorted(found, key=lambda window: int(total[window.low] - total[window.high]))

    def _rounds(self, level: Level, need: Integers, budget: int) -> Iterator[list[Window]]:
        windows = self._windows(level.width, need)
        for at in range(0, len(windows), LANES):
            if self.spent >= budget or self.runner.is_stopped:
                return
            batch = windows[at : at + LANES]
            yield (batch * LANES)[:LANES]  # a spare lane tries the same window with another seed

    def _anneal(self, start: Schedule, objective: Objective, level: Level, windows: list[Window]) -> list[Schedule]:
        """The legal results of one round."""
        work = level.work_per_node * sum(high - low for low, high in windows) // LANES + 1
        orders = [start.order.copy() for _ in windows]
        arrays, heat = self.task.problem.arrays, level.heat * self.time_unit
        jobs = []
        for state, order, (low, high) in zip(self.states, orders, windows, strict=True):
            reach_bits = max(1, min(level.reach_bits, (high - low).bit_length()))
            run = Run(low, high, work, heat, _COOLING, reach_bits, self.checks_rules, self.random.getrandbits(60))
            jobs.append(partial(anneal, arrays, state, self.interest, objective, run, order))
        self.runner.run(jobs, self._halt)
        work += 20 * len(start.order)  # what a round costs outside its windows
        self.spent += work
        self.runner.on_work(work)
        found = [self.task.legalized(order) for order in combinations(list(zip(windows, orders, strict=True)))]
        self.checks_rules |= None in found
        return [schedule for schedule in found if schedule is not None]

    def _halt(self) -> None:
        for state in self.states:
            state.halt[0] = 1


def _typical(values: Integers) -> float:
    """The size that a quarter of the total lies below, so that neither specks nor giants set the scale."""
    ranked = np.sort(values[values > 0])
    if not len(ranked):
        return 1.0
    total = np.cumsum(ranked)
    return float(ranked[np.searchsorted(total, total[-1] // 4)])
