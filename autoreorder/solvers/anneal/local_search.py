"""The local search's strategies: where, how hot and for how long to anneal, for time, for memory and for slack."""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle

import numpy as np

from autoreorder.model.memory_floor import MemoryFloor
from autoreorder.model.problem import UNLIMITED, Integers
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.solvers.anneal.annealer import Annealer, Level
from autoreorder.solvers.anneal.annealing import Objective
from autoreorder.solvers.task import LANES, Runner, Task

# Tuned on training steps of 300 to 18,000 instructions. Cheap passes come first, so that an easy problem
# ends early. Most of the gain on a hard one is from a long pass: a hot and wide one, or else a cool one.
_QUICK = (Level(200, 600, 0.05, 7), Level(450, 2500, 0.1, 8))
_FIRST_LONG_WORK = 10_000
_LONG = tuple(Level(width, _FIRST_LONG_WORK, heat, 9) for width, heat in ((2000, 0.25), (500, 0.03), (1200, 0.06)))
_POLISH = (Level(500, 3000, 0.03, 8), Level(150, 3000, 0.02, 7))
_FOR_SLACK = (Level(300, 400, 0.005, 7), Level(600, 2500, 0.02, 8), Level(2000, 15_000, 0.05, 9))
# How far under the peak the level lies, the window's width, and the pressure on what stands above the level.
_FOR_MEMORY = ((0.1, 1000, 0.3), (0.03, 400, 1.0), (0.3, 3000, 0.1), (0.01, 2000, 3.0))
_MOST_WORK_PER_NODE = 1_000_000  # a tiny problem gains nothing from more
_STRESS_WEIGHT = 0.1  # enough to give slack a slope, too little to buy it with time
_GAP_WORTH_ALL_WORK = 0.02  # of the time; a smaller gap gets a smaller share of the budget without a gain
_NOTABLE = 2000  # a gain of less than one part in so many is no reason to go on
_NEAR_FLOOR, _FAR_FROM_FLOOR = 1.001, 1.02  # peaks, against the floor
_BISECTIONS = 4  # they leave a sixteenth of the range, and each a quarter of the budget


def speed_up(task: Task, best: Schedule, runner: Runner, budget: int) -> Schedule:
    """`best` is within the memory limit, and so is the result."""
    return _SpeedUp(Annealer(task, runner, budget), best).run()


class _SpeedUp:
    def __init__(self, annealer: Annealer, best: Schedule, is_patient: bool = False) -> None:
        self.annealer, self.task, self.best, self.is_patient = annealer, annealer.task, best, is_patient
        self.searching = annealer.objective((1.0, _STRESS_WEIGHT), pressure=0.02, slope=1e-4)
        self.polishing = annealer.objective((1.0, 0.0), pressure=0.02, slope=1e-5)
        self.last_gain_at = 0

    @property
    def gap(self) -> int:
        return self.best.time - self.task.good_enough

    def patience(self) -> int:
        """The work that may yet be spent before the next gain."""
        annealer = self.annealer
        share = 1.0 if self.is_patient else min(1.0, self.gap / self.task.own_time(self.best) / _GAP_WORTH_ALL_WORK)
        return min(annealer.budget, self.last_gain_at + int(annealer.budget * share)) - annealer.spent

    def run(self) -> Schedule:
        for level in _QUICK:
            while self.sweep(self.searching, level, progress=0.1):
                pass
            self.sweep(self.polishing, level._replace(heat=0.02))
        work_per_node, failures, kind = _FIRST_LONG_WORK, 0, 0
        while self.gap > 0 and failures < 2 * len(_LONG) and self.patience() > 0 and not self.annealer.is_spent:
            if self.long_pass(kind, work_per_node):
                failures = 0
            else:  # another kind of pass may suit this problem better
                failures, kind = failures + 1, (kind + 1) % len(_LONG)
            if failures % len(_LONG) == 0:
                work_per_node = min(work_per_node * (8 if kind == 0 else 2), _MOST_WORK_PER_NODE)
        return self.best

    def long_pass(self, kind: int, work_per_node: int) -> bool:
        level = _LONG[kind]
        windows = self.annealer.windows(level.width, self.waits())
        nodes = min(level.width, len(self.best.order)) * -(-len(windows) // LANES)
        affordable = self.patience() * 19 // 20 // nodes
        if affordable < (4 if kind == 0 else 1) * work_per_node:  # one long hot pass beats two short ones
            work_per_node = affordable
        objective = self.searching if kind == 0 else self.polishing
        has_gained = self.sweep(objective, level._replace(work_per_node=work_per_node))
        for level in _POLISH if has_gained else ():
            self.sweep(self.polishing, level)
        return has_gained

    def waits(self) -> Integers:
        found: Integers = self.best.wait[self.best.order]
        return found

    def sweep(self, objective: Objective, level: Level, progress: float = 0.02) -> bool:
        """One pass over the waits. Says whether it closed at least the share `progress` of the gap."""
        annealer, before = self.annealer, self.gap
        for windows in annealer.rounds(annealer.windows(level.width, self.waits())):
            if self.gap <= 0:
                break
            self.best = min([*annealer.anneal(self.best, objective, level, windows), self.best], key=self.task.rank)
        has_gained = before > 0 and before - self.gap >= progress * before
        self.last_gain_at = annealer.spent if has_gained else self.last_gain_at
        return has_gained


def add_slack(task: Task, best: Schedule, runner: Runner, budget: int) -> Schedule:
    """Gives transfers slack, within the task's deadline and memory limit."""
    annealer = Annealer(task, runner, budget)
    objective = annealer.objective((0.0, 1.0), pressure=0.5, slope=1e-4)

    def rank(schedule: Schedule) -> tuple[int, ...]:
        return *task.rank(schedule)[:2], task.stressed_time(schedule.order), schedule.time

    for level in _FOR_SLACK:
        stressed = simulate(task.problem, best.order, task.stressed_durations)
        need = (stressed.wait - best.wait)[best.order].clip(0)
        for windows in annealer.rounds(annealer.windows(level.width, need) if need.any() else []):
            best = min([best, *annealer.anneal(best, objective, level, windows)], key=rank)
        if stressed.time - task.stressed_time(best.order) <= task.own_time(best) // _NOTABLE:
            break
    return best


def lower_peak(task: Task, best: Schedule, runner: Runner, budget: int) -> Schedule:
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
    work_per_node, idle_rounds = 500, 0
    for depth, width, pressure in cycle(_FOR_MEMORY):
        if idle_rounds >= 6 or annealer.is_spent or task.is_done(best):
            break
        before, level = best.peak, max(task.good_enough, int(best.peak * (1 - depth)))
        objective = annealer.objective((0.3, 0.0), pressure, slope=1e-2)._replace(
            memory_level=level, excess_scale=max(1.0, (best.peak - level) / 4), is_level_hard=False
        )

        def rank(schedule: Schedule, level: int = level) -> tuple[int, ...]:
            excess = np.maximum(schedule.memory - level, 0)
            return task.rank(schedule)[0], int(excess.sum()) + int(excess.max()) * len(excess) // 16

        for windows in annealer.rounds(annealer.windows(width, np.maximum(current.memory - level, 0))):
            found = annealer.anneal(current, objective, Level(width, work_per_node, 0.1, 10), windows)
            current, best = min([*found, current], key=rank), min([best, *found], key=task.rank)
            if task.is_done(best):
                break
        idle_rounds = 0 if before - best.peak > before // _NOTABLE else idle_rounds + 1
        # With a limit to meet, the last bytes count.
        if idle_rounds == 1 and best.peak <= floor.of_peak(best) * (1 if task.deadline == UNLIMITED else _NEAR_FLOOR):
            break
        work_per_node = min(work_per_node * 2 if idle_rounds else work_per_node * 6 // 5, _MOST_WORK_PER_NODE)
    return best


def _bisect_limit(task: Task, floor: MemoryFloor, best: Schedule, runner: Runner, budget: int) -> Schedule:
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
