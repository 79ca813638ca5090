"""Runs the annealing lanes over the windows of one problem. Work is counted in nodes visited by a lane."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from autoreorder.model.problem import KERNEL, START, Integers, integers, zeros
from autoreorder.model.simulator import Schedule
from autoreorder.solvers.anneal.annealing import ODDS_BITS, Objective, Run, anneal, new_guard, new_state, rule_scratch
from autoreorder.solvers.task import LANES, Runner, Task, Window, combinations

_SPECK = 20  # a kernel that is this many times shorter and smaller than is typical seldom matters,
_SPECK_ODDS = 24  # so it is picked for a move about a tenth as often
_EXCESS_DOUBLES_AT = 10.0  # typical buffers above the limit, so that a search does not stray far over it
_LATENESS_WEIGHT = 10.0  # low enough that a search can cross a stretch of late orders
_ROUND_OVERHEAD = 12  # work for each node of the whole order, to load it and to check the results
_LEAST_ROUND_WORK = 50_000  # what starting the lanes costs


class Level(NamedTuple):
    """One pass over the order."""

    width: int  # of a window, in nodes
    work_per_node: int
    heat: float  # the first temperature, as a share of a typical transfer
    reach_bits: int  # a move goes up to 2 ** reach_bits positions


class Annealer:
    def __init__(self, task: Task, runner: Runner, budget: int) -> None:
        self.task, self.runner, self.budget = task, runner, budget
        self.spent = 0
        self.random = random.Random(0)
        problem = task.problem
        arrays = problem.arrays
        self.halt = zeros(1)
        transfers = arrays.duration[(arrays.role == START) & ~arrays.blocks]
        self.time_unit = _typical(transfers if transfers.any() else arrays.duration)
        self.memory_unit = _typical(arrays.allocated)
        is_small = np.maximum(arrays.allocated, arrays.released) < self.memory_unit / _SPECK
        is_speck = (arrays.role == KERNEL) & (arrays.duration < self.time_unit / _SPECK) & is_small
        self.odds = integers(np.where(is_speck, _SPECK_ODDS, 1 << ODDS_BITS))
        # Elsewhere the rule that synchronous collectives run alone is cheaper to restore afterwards than to keep.
        self.checks_rules = problem.is_restricted

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.budget or self.runner.is_stopped

    def objective(self, time_weights: tuple[float, float], pressure: float, slope: float) -> Objective:
        """At `pressure` 1, a typical buffer above the limit at one position costs as much as a typical transfer.

        `slope` is the same for a buffer below the limit.
        """
        per_byte = self.time_unit / self.memory_unit
        return Objective(
            time_weights=time_weights,
            deadlines=(self.task.deadline, self.task.stressed_deadline),
            lateness_weight=_LATENESS_WEIGHT,
            memory_level=self.task.memory_limit,
            excess_weight=pressure * per_byte,
            excess_scale=_EXCESS_DOUBLES_AT * self.memory_unit,
            is_level_hard=True,
            area_weight=slope * per_byte,
        )

    def windows(self, width: int, need: Integers) -> list[Window]:
        """Tiles the order with uneven cuts, neediest first. The cause of a wait may lie in a tile that has none."""
        count = len(need)
        tiles = -(-count // width)
        inner = [(count * i + self.random.randint(-count // 3, count // 3)) // tiles for i in range(1, tiles)]
        total = np.concatenate(([0], np.cumsum(need))).tolist()

        def need_near(window: Window) -> int:
            return int(total[min(window.high + width // 2, count)] - total[max(window.low - width // 2, 0)])

        found = sorted((Window(*ends) for ends in pairwise([0, *inner, count])), key=need_near, reverse=True)
        return [window for window in found if need_near(window) or not total[-1]]

    def rounds(self, windows: list[Window]) -> Iterator[list[Window]]:
        """One window for each lane, for as long as the budget lasts. A spare lane tries a window with another seed."""
        for at in range(0, len(windows), LANES):
            if not self.is_spent:
                yield (windows[at : at + LANES] * LANES)[:LANES]

    def anneal(self, start: Schedule, objective: Objective, level: Level, windows: list[Window]) -> list[Schedule]:
        """The legal results of one round."""
        wanted = level.work_per_node * sum(high - low for low, high in windows) // LANES
        work = max(1, min(wanted, self.budget - self.spent))
        orders = [start.order.copy() for _ in windows]
        problem, jobs = self.task.problem, []
        for order, (low, high) in zip(orders, windows, strict=True):
            durations = problem.durations, self.task.stressed_durations
            state = new_state(problem.arrays, order, durations, self.random.getrandbits(60))
            run = Run(
                low, high, work, level.heat * self.time_unit, min(level.reach_bits, (high - low).bit_length()) or 1
            )
            optional = new_guard(problem), rule_scratch() if self.checks_rules else None
            jobs.append(partial(anneal, problem.arrays, state, *optional, self.odds, objective, run, self.halt, order))
        self.runner.run(jobs, partial(self.halt.fill, 1))
        work += max(_ROUND_OVERHEAD * len(start.order), _LEAST_ROUND_WORK)
        self.spent += work
        self.runner.on_work(work)
        found = [self.task.legalized(order) for order in combinations(list(zip(windows, orders, strict=True)))]
        self.checks_rules |= None in found
        return [schedule for schedule in found if schedule is not None]


def _typical(values: Integers) -> float:
    """The size that a quarter of the total lies below, so that neither specks nor giants set the scale."""
    ranked = np.sort(values[values > 0])
    if not len(ranked):
        return 1.0
    total = np.cumsum(ranked)
    return float(ranked[np.searchsorted(total, total[-1] // 4)])
