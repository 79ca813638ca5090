"""The local search's strategies: where, how hot and for how long to anneal, for time, for memory and for slack.

The levels were tuned on training steps of 300 to 180,000 instructions, for the gain in a given amount of work.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle

import numpy as np

from autoreorder.model.memory_floor import MemoryFloor
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.vectors import Integers
from autoreorder.solvers.anneal.annealer import Annealer, Level
from autoreorder.solvers.anneal.annealing import Energy
from autoreorder.solvers.effort import SMALL_NODES
from autoreorder.solvers.task import LaneRunner, Task

# Cheap passes come first: they end an easy problem, and free memory for the large moves of a hard one.
_FIRST, _FIRST_PASSES, _FIRST_SHARE = Level(200, 600, 0.05, 7), 6, 0.015
# Wide passes share the work among the layers, and narrow ones pack it. They take turns.
_WIDE = Level(4000, 1200, 0.06, 8, is_large=True, cooling=0.9)
_TURNS = (
    Level(450, 1500, 0.1, 5, is_large=True, cooling=0.9),
    _WIDE,
    Level(1200, 1500, 0.2, 6, is_large=True, cooling=0.9),
    Level(500, 1000, 0.03, 8),
    _WIDE,
)
# Where memory or groups forbid most large moves, the gain is from a long, hot pass of small ones.
_LONG = Level(2000, 2500, 0.25, 9)
_FOR_SLACK = (Level(300, 400, 0.005, 7), Level(600, 2500, 0.02, 8))
# How far under the peak the level lies, the window's width, and the pressure on what stands above the level.
_FOR_MEMORY = ((0.1, 1000, 0.3), (0.03, 400, 1.0), (0.3, 3000, 0.1), (0.01, 2000, 3.0))
_FIRST_MEMORY_WORK = 500  # for each node; it doubles after a pass with no gain
_STRESS_WEIGHT = 0.1  # enough to give slack a slope, too little to buy it with time
_GAP_WORTH_ALL_WORK = 0.015  # of the time; a smaller gap gets a smaller share of the budget without a gain
_LEAST_PATIENCE = 0.05  # of the budget; a few passes
_PROGRESS = 50  # to close less than one part in so many of the gap counts as no gain
_WORTH_PATIENCE = 4000  # and so does less than one part in so many of the time
_QUICK_PROGRESS = 5  # the widest pass is repeated at first, while it closes as much
_MOST_IDLE_ROUNDS = 6  # by then the work of a pass has grown at least sixtyfold
_NOTABLE = 2000  # a gain of less than one part in so many is no reason to go on
_SAFE = 4  # notable gains: an order that loses less to slow transfers has slack enough
_NEAR_FLOOR, _FAR_FROM_FLOOR = 1.001, 1.02  # peaks, against the floor
_BISECTIONS = 4  # they leave a sixteenth of the range, and each a quarter of the budget


def _most_work_per_node(schedule: Schedule) -> int:
    """In a small problem, that tries every move many times over."""
    return min(20 * len(schedule.order) ** 2, 1_000_000)


def speed_up(task: Task, best: Schedule, runner: LaneRunner, budget: int) -> Schedule:
    """`best` is within the memory limit, and so is the result."""
    return _SpeedUp(Annealer(task, runner, budget), best).run()


class _SpeedUp:
    def __init__(self, annealer: Annealer, best: Schedule, is_patient: bool = False) -> None:
        self.annealer, self.task, self.best, self.is_patient = annealer, annealer.task, best, is_patient
        self.exploring = annealer.objective((1.0, _STRESS_WEIGHT), pressure=0.02, slope=1e-4)
        self.packing = annealer.objective((1.0, 0.0), pressure=0.1, slope=1e-5)
        self.last_gain_at = 0

    @property
    def gap(self) -> int:
        return self.best.time - self.task.good_enough

    def patience(self) -> int:
        """The work that may yet be spent before the next gain."""
        annealer = self.annealer
        if self.gap <= 0 or annealer.is_spent:
            return 0
        share = 1.0 if self.is_patient else min(1.0, self.gap / self.task.own_time(self.best) / _GAP_WORTH_ALL_WORK)
        return (
            min(annealer.budget, self.last_gain_at + int(annealer.budget * max(share, _LEAST_PATIENCE)))
            - annealer.spent
        )

    def run(self) -> Schedule:
        for _ in range(_FIRST_PASSES):
            if self.gap > 0 and self.annealer.spent < self.annealer.budget * _FIRST_SHARE:
                self.sweep(self.exploring, _FIRST)
        while self.gap > 0 and not self.annealer.is_spent and self.sweep(self.packing, _WIDE, _QUICK_PROGRESS):
            pass
        idle_rounds, long_work = 0, _LONG.work_per_node
        while idle_rounds < _MOST_IDLE_ROUNDS and self.patience() > 0:
            has_gained = [self.sweep(self.packing, level) for level in _TURNS if self.patience() > 0]
            if not any(has_gained) and self.patience() > 0:
                work = min(long_work, _most_work_per_node(self.best), self.patience() // len(self.best.order) // 2 + 1)
                has_gained.append(self.sweep(self.exploring, _LONG._replace(work_per_node=work)))
                long_work = 4 * long_work
            idle_rounds = 0 if any(has_gained) else idle_rounds + 1
        return self.best

    def sweep(self, objective: Energy, level: Level, progress: int = _PROGRESS) -> bool:
        """One pass over the waits. Says whether it gained."""
        before, waits = self.gap, self.best.wait[self.best.order]
        self.best = self.annealer.sweep(self.best, objective, level, waits, self.task.rank)
        gain = before - self.gap
        has_gained = progress * gain >= before and gain * _WORTH_PATIENCE >= self.task.own_time(self.best)
        self.last_gain_at = self.annealer.spent if has_gained else self.last_gain_at
        return has_gained


def add_slack(task: Task, best: Schedule, runner: LaneRunner, budget: int) -> Schedule:
    """Gives transfers slack, within the task's deadline and memory limit."""
    annealer = Annealer(task, runner, budget)
    objective = annealer.objective((0.0, 1.0), pressure=0.5, slope=1e-4)

    def rank(schedule: Schedule) -> tuple[int, ...]:
        return *task.rank(schedule)[:2], task.stressed_time(schedule.order), schedule.time

    notable, before = task.own_time(best) // _NOTABLE, UNLIMITED
    for level in _FOR_SLACK:
        stressed = simulate(task.problem, best.order, task.stressed_durations)
        need: Integers = (stressed.wait - best.wait)[best.order].clip(0)
        is_worthwhile = level is _FOR_SLACK[0] or (
            before - stressed.time > notable and stressed.time - best.time > _SAFE * notable
        )
        if not (need.any() and is_worthwhile) or annealer.is_spent:
            break
        before, best = stressed.time, annealer.sweep(best, objective, level, need, rank)
    return best


def lower_peak(task: Task, best: Schedule, runner: LaneRunner, budget: int) -> Schedule:
    """Lowers the peak within the deadline: step by step, and from below if the floor stays far."""
    floor = MemoryFloor(task.problem)
    if task.deadline == UNLIMITED or task.stressed_deadline != UNLIMITED:
        return _lower_stepwise(Annealer(task, runner, budget), floor, best)
    annealer = Annealer(task, runner, budget // 6)
    stepwise = best = _lower_stepwise(annealer, floor, best)
    left = budget - annealer.spent
    if not task.is_done(best) and best.peak > floor.of_peak(best, tries=32) * _FAR_FROM_FLOOR:
        best, left = _bisect_limit(task, floor, best, runner, left * 4 // 5), left // 5
    return (
        _lower_stepwise(Annealer(task, runner, left), floor, best)
        if annealer.is_spent or best is not stepwise
        else best
    )


def _lower_stepwise(annealer: Annealer, floor: MemoryFloor, best: Schedule) -> Schedule:
    """Penalizes everything above a level somewhat under the peak, round after round."""
    task, current = annealer.task, best
    work_per_node, idle_rounds = _FIRST_MEMORY_WORK, 0
    # Where the peak only breaks a tie, the wide passes seldom gain once two narrow ones have not, and cost the most.
    is_tie = task.stressed_deadline != UNLIMITED
    most_idle_rounds = (len(_FOR_MEMORY) if len(best.order) <= SMALL_NODES else 2) if is_tie else _MOST_IDLE_ROUNDS
    for depth, width, pressure in cycle(_FOR_MEMORY):
        if idle_rounds >= most_idle_rounds or annealer.is_spent or task.is_done(best):
            break
        before, level = best.peak, max(task.good_enough, int(best.peak * (1 - depth)))
        objective = annealer.objective((0.3, 0.0), pressure, slope=1e-2)._replace(
            memory_level=level, excess_scale=max(1.0, (best.peak - level) / 4), is_level_hard=False
        )

        def rank(schedule: Schedule, level: int = level) -> tuple[int, ...]:
            excess = np.maximum(schedule.memory - level, 0)
            return task.rank(schedule)[0], int(excess.sum()) + int(excess.max()) * len(excess) // 16

        need = np.maximum(current.memory - level, 0)
        current = annealer.sweep(current, objective, Level(width, work_per_node, 0.1, 10), need, rank)
        best = min([best, current], key=task.rank)
        idle_rounds = 0 if before - best.peak > before // _NOTABLE else idle_rounds + 1
        # With a limit to meet, the last bytes count.
        near = 1 if task.deadline == UNLIMITED else _NEAR_FLOOR
        if idle_rounds == 1 and not is_tie and best.peak <= floor.of_peak(best) * near:
            break
        work_per_node = work_per_node * 2 if idle_rounds and not is_tie else work_per_node * 6 // 5
        work_per_node = min(work_per_node, _most_work_per_node(best))
    return best


def _bisect_limit(task: Task, floor: MemoryFloor, best: Schedule, runner: LaneRunner, budget: int) -> Schedule:
    """A much smaller order may lie behind slow ones: go low at any cost in time, and then win the time back.

    The limit for that is bisected between the lowest peak seen and the best one that met the deadline.
    """
    unhurried = Annealer(replace(task, deadline=UNLIMITED), runner, budget // 4)
    start = _lower_stepwise(unhurried, floor, best)
    low = start.peak
    for _ in range(_BISECTIONS):
        if best.peak <= low * 1.01 or task.is_done(best):
            break
        limit = (low + best.peak) // 2
        hurried = Task(task.problem, memory_limit=limit, good_enough=task.deadline, stress_percent=task.stress_percent)
        found = _SpeedUp(
            Annealer(hurried, runner, (budget - unhurried.spent) // _BISECTIONS), start, is_patient=True
        ).run()
        if found.time <= task.deadline:
            best = found
        else:
            low, start = limit, found
    return best
