"""Anneals the windows of one order, side by side. Work is counted in nodes visited."""

from __future__ import annotations

import random
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from autoreorder.model.problem import KERNEL, UNLIMITED, Order
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.vectors import Integers, identity, integers, positions, zeros
from autoreorder.solvers.anneal.annealing import ODDS_BITS, Annealing, Energy, anneal, new_state
from autoreorder.solvers.anneal.precompile import wait_for_annealer
from autoreorder.solvers.task import LEAST_LANES, MOST_LANES, SPECK, LaneRunner, Rank, Task, Window, merged, typical

_SPECK_ODDS = 24  # a speck is picked for a move about a tenth as often
_NEAR = 300  # positions: a layer or two
_FAINT = 20  # a need that is this many times smaller than the largest counts as none
_EXCESS_DOUBLES_AT = 10.0  # typical buffers above the limit, so that a search does not stray far over it
_LATENESS_WEIGHT = 10.0  # low enough that a search can cross a stretch of late orders
_LANE_OVERHEAD = 12  # work for each node of the whole order, to load it and to check the result
_LEAST_LANE_WORK = 30_000  # what starting a lane costs
_WORTH_THREADS = 50_000  # work: about a millisecond


class Level(NamedTuple):
    """One pass over the order."""

    width: int  # of a window, in nodes
    work_per_node: int
    heat: float  # the first temperature, as a share of a typical transfer
    reach_bits: int  # a small move goes up to 2 ** reach_bits positions, and a large one shuffles as many
    is_large: bool = False  # of its moves
    cooling: float = 0.78


class Annealer:
    def __init__(self, task: Task, runner: LaneRunner, budget: int) -> None:
        self.task, self.runner, self.budget = task, runner, budget
        self.spent = 0
        self.random = random.Random(0)
        self.halt = zeros(1)
        problem, arrays = task.problem, task.problem.arrays
        self.time_unit, self.memory_unit = task.time_unit, typical(arrays.allocated)
        is_small = np.maximum(arrays.allocated, arrays.released) < self.memory_unit / SPECK
        is_speck = (arrays.role == KERNEL) & (arrays.duration < self.time_unit / SPECK) & is_small
        self.odds = integers(np.where(is_speck, _SPECK_ODDS, 1 << ODDS_BITS))
        # Elsewhere the rule that synchronous collectives run alone is cheaper to restore afterwards than to keep.
        self.checks_rules = problem.is_restricted

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.budget or self.runner.is_stopped

    def objective(self, time_weights: tuple[float, float], pressure: float, slope: float) -> Energy:
        """At `pressure` 1, a typical buffer above the limit at one position costs as much as a typical transfer.

        `slope` is the same for a buffer below the limit.
        """
        per_byte = self.time_unit / self.memory_unit
        return Energy(
            time_weights=time_weights,
            deadlines=(self.task.deadline, self.task.stressed_deadline),
            lateness_weight=_LATENESS_WEIGHT,
            memory_level=self.task.memory_limit,
            excess_weight=pressure * per_byte,
            excess_scale=_EXCESS_DOUBLES_AT * self.memory_unit,
            is_level_hard=True,
            area_weight=slope * per_byte,
            good_enough=-1 if self.task.minimize_memory else self.task.good_enough,
        )

    def sweep(self, start: Schedule, objective: Energy, level: Level, need: Integers, rank: Rank) -> Schedule:
        """One pass over the windows near which `need`, by position, is not zero. The result ranks no worse."""
        windows = self._windows(level.width, need)
        wanted = level.work_per_node * min(
            level.width, len(need), sum(high - low for low, high in windows) // len(windows)
        )
        count = min(len(windows), MOST_LANES)
        lanes = [windows[len(windows) * i // count : len(windows) * (i + 1) // count] for i in range(count)]
        lanes *= LEAST_LANES if count == 1 else 1  # a single window is tried with several seeds
        work = max(1, min(wanted, (self.budget - self.spent) // sum(map(len, lanes))))
        runs = [[self._run(window, level, work) for window in lane] for lane in lanes]
        stressed = simulate(start.problem, start.order, self.task.stressed_durations)
        odds = _odds_near(need, start.order) if level.is_large else self.odds
        objective = _with_share_of_slack(objective, (start.time, stressed.time), count)
        jobs = [
            partial(self._lane, start, stressed, objective, odds, each, self.random.getrandbits(60)) for each in runs
        ]
        is_brief = work * len(windows) < _WORTH_THREADS
        orders = [job() for job in jobs] if is_brief else self.runner.run(jobs, partial(self.halt.fill, 1))
        spans = [Window(lane[0].low, lane[-1].high) for lane in lanes]
        best, has_failed = merged(self.task, start, list(zip(spans, orders, strict=True)), rank)
        self.checks_rules |= has_failed
        spent = sum(work * len(lane) + max(_LANE_OVERHEAD * len(need), _LEAST_LANE_WORK) for lane in lanes)
        self.spent += spent
        self.runner.on_work(spent)
        return best

    def _windows(self, width: int, need: Integers) -> list[Window]:
        """Tiles the order with uneven cuts. The cause of a wait may lie in a tile that has none."""
        count = len(need)
        tiles = -(-count // width)
        inner = [(count * i + self.random.randint(-count // 3, count // 3)) // tiles for i in range(1, tiles)]
        total = np.concatenate(([0], np.cumsum(need))).tolist()
        return [
            Window(low, high)
            for low, high in pairwise([0, *inner, count])
            if total[min(high + width // 2, count)] > total[max(low - width // 2, 0)] or not total[-1]
        ]

    def _run(self, window: Window, level: Level, work: int) -> Annealing:
        reach_bits = max(1, min(level.reach_bits, (window.high - window.low).bit_length()))
        temperature, has_blocks = level.heat * self.time_unit, self.task.problem.is_annotated
        return Annealing(*window, work, temperature, level.cooling, reach_bits, level.is_large, has_blocks)

    def _lane(
        self,
        start: Schedule,
        stressed: Schedule,
        objective: Energy,
        odds: Integers,
        runs: list[Annealing],
        seed: int,
    ) -> Order:
        state, order = new_state(start, stressed, seed), start.order.copy()
        wait_for_annealer()
        for run in runs:
            anneal(start.problem.arrays, state, self.checks_rules, odds, objective, run, self.halt, order)
        return order


def _with_share_of_slack(objective: Energy, times: tuple[int, int], lanes: int) -> Energy:
    """Lanes that each used up the time to a deadline could not be merged."""
    nominal, stressed = (
        deadline if deadline == UNLIMITED else min(deadline, time + (deadline - time) // lanes)
        for time, deadline in zip(times, objective.deadlines, strict=True)
    )
    return objective._replace(deadlines=(nominal, stressed))


def _odds_near(need: Integers, order: Order) -> Integers:
    """By node. Large moves are dear, so twice as many are made near a need as elsewhere."""
    total, at = np.concatenate(([0], np.cumsum(need))), identity(len(order))
    near = total[np.minimum(at + _NEAR, len(order))] - total[np.maximum(at - _NEAR, 0)]
    odds = np.where(near * _FAINT >= near.max(), 1 << ODDS_BITS, 1 << (ODDS_BITS - 1))
    return odds[positions(order)]
