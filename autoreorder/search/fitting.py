"""Searches within a limit on what XLA allocates.

Live bytes guide `solve`, because a move can be priced quickly in them. XLA's allocation has the last word: an order
that breaks the limit is repacked, and failing that the guide is tightened and the search goes on.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from autoreorder.allocation.assignment import Limits
from autoreorder.goal import Goal, Objective
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.search.repacking import GAIN_PARTS, Judge, Judged, Repacker, usual_tries
from autoreorder.solvers.effort import EFFORTS
from autoreorder.solvers.request import Request, Solution
from autoreorder.solvers.solve import solve
from autoreorder.solvers.task import Runner

_LATER_SHARE = 0.25  # of the budget, for each search after the first
_SMALL_STEP = 200  # nodes; up to here a search is so quick that the guide can be bisected
_SMALL_STEP_ROUNDS = 6
_HUGE_STEP = 15_000  # nodes; beyond it a repair gets too few tries to be worth the risk of a looser guide
_ROUNDS = {"low": 2, "normal": 3, "high": 5}  # searches, at most
_REPAIR_PARTS = 3  # a first repair gets one part in so many of the tries, as a lower guide often costs no time
_WORTHWHILE = 0.002  # of the step time: a smaller gain does not repay another search
_LEAST_SHIFT = 0.02  # of the guide; packing alone moves the allocation by as much


def solve_within(
    step: Step,
    request: Request,
    limits: Limits,
    judge: Judge,
    goal: Goal,
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
) -> Solution:
    """If no order fits, the one that comes nearest. `request.memory_limit` is not read; the floor is in XLA's bytes."""
    return _Fitter(step, request, limits, judge, goal, progress, stop or threading.Event()).run()


class _Fitter:
    def __init__(
        self,
        step: Step,
        request: Request,
        limits: Limits,
        judge: Judge,
        goal: Goal,
        progress: Callable[[float], None] | None,
        stop: threading.Event,
    ) -> None:
        self.step, self.limits, self.judge, self.goal = step, limits, judge, goal
        self.most_live = min(limits.temporary_bytes + judge.reusable_bytes, UNLIMITED)
        self.request = replace(request, most_live_bytes=self.most_live)
        self.progress, self.told = progress, 0.0
        self.runner = Runner(stop, goal.time_limit)
        self.repacker = Repacker(judge, limits.excess, lambda: self.runner.is_stopped)
        nodes, effort = sum(map(len, step)), EFFORTS[goal.effort]
        self.tries = max(int(usual_tries(step) * request.share * effort.work / EFFORTS["normal"].work), 4)
        self.is_small, self.is_huge = nodes <= _SMALL_STEP, nodes > _HUGE_STEP and goal.effort != "high"
        self.rounds = _SMALL_STEP_ROUNDS if self.is_small else _ROUNDS[goal.effort]
        self.solutions: list[Solution] = []

    def run(self) -> Solution:
        best = self.judged(simulate_step(self.step, self.request.start))
        if self.request.warm_start is not None:
            best = min(best, self.judged(simulate_step(self.step, self.request.warm_start)), key=self.rank)
        if self.goal.minimize == "memory" or not self.fits(best):
            best = self.descend(best)
        if self.goal.minimize == "time" and self.fits(best):
            best = self.speed_up(best)
        floors = [each.memory_floor for each in self.solutions if each.memory_floor is not None]
        has_floor = self.goal.minimize == "memory" or not self.fits(best)
        return Solution(
            best.schedule,
            min(max((each.lower_bound for each in self.solutions), default=0), best.schedule.time),
            max(max(floors, default=0) - self.judge.reusable_bytes, best.allocation.values.floor_bytes)
            if has_floor
            else None,
            min(max((each.unlimited_bound for each in self.solutions), default=0), best.schedule.time),
        )

    def judged(self, schedule: StepSchedule) -> Judged:
        return Judged(schedule, self.judge.allocation(schedule.orders))

    def excess(self, found: Judged) -> int:
        return self.limits.excess(found.allocation)

    def fits(self, found: Judged) -> bool:
        return self.excess(found) <= 0

    def rank(self, found: Judged) -> tuple[int, ...]:
        return max(self.excess(found), 0), found.schedule.time

    def search(self, objective: Objective, start: Judged, guide: int, share: float, deadline: int) -> Solution:
        request = replace(
            self.request, warm_start=start.schedule.orders, memory_limit=min(guide, UNLIMITED), input_time=deadline
        )
        if start.schedule.peak > guide:  # it is nearer to the goal than the input, which `solve` would prefer
            request = replace(request, start=start.schedule.orders)
        goal = self.goal if objective == self.goal.minimize else replace(self.goal, minimize=objective)
        if self.runner.seconds is not None:
            goal = replace(goal, time_limit=max(self.runner.seconds_left, 1e-3))
        request = replace(request, share=request.share * share)
        self.solutions.append(solve(self.step, request, goal, self.tell, self.runner.stop))
        return self.solutions[-1]

    def tell(self, share: float) -> None:
        if self.progress and share >= self.told:
            self.told = share
            self.progress(share)

    def descend(self, start: Judged) -> Judged:
        """Towards the least memory. The limit only says where to stop, so a looser one is met if a tighter one is."""
        is_goal = self.goal.minimize == "memory"
        deadline = max(self.request.input_time, start.schedule.time)
        best = self.repacker.lower(start, deadline, self.tries // 8)
        if is_goal or not self.fits(best):
            best = self.shrink(start, best, deadline, stops_at_fit=not is_goal)
        if not self.fits(best) and self.limits.may_be_slower and deadline != UNLIMITED:
            best = self.shrink(best, best, UNLIMITED, stops_at_fit=True)
        return best

    def shrink(self, start: Judged, known: Judged, deadline: int, stops_at_fit: bool) -> Judged:
        """It goes down from `start`, and returns `known` if that is smaller."""
        solution = self.search("memory", start, start.schedule.peak, 1.0, deadline)
        stages = (each for each in (solution.best, *self.stages(solution)) if each.time <= deadline)
        best = min(map(self.judged, stages), key=self.size, default=start)
        return min(known, self.repacker.lower(best, deadline, self.tries, stops_at_fit), key=self.size)

    def size(self, found: Judged) -> tuple[int, int]:
        return self.excess(found), found.schedule.time

    def stages(self, solution: Solution) -> list[StepSchedule]:
        """An order on the search's way may be nearly as good as its last, and pack better."""
        return [simulate_step(self.step, orders) for orders in solution.stages[-max(self.tries // 8, 2) : -1]]

    def speed_up(self, best: Judged) -> Judged:
        """`best` fits. The guide starts as far above its live bytes as its allocation is under the limit."""
        guide, low, high = best.schedule.peak + self.limits.headroom(best.allocation), best.schedule.peak, UNLIMITED
        start, share, misses = best, 1.0, []
        for _ in range(self.rounds):
            solution = self.search(
                "time", start, UNLIMITED if guide > UNLIMITED // 2 else guide, share, self.request.input_time
            )
            raw = self.judged(solution.best)
            found = self.repaired(raw, best)
            best = min(found, best, key=self.rank) if self.fits(found) else self.best_stage(solution, best)
            misses += [] if self.fits(found) else [found]
            hoped = solution.unlimited_bound if self.fits(raw) else raw.schedule.time
            if self.runner.is_stopped or hoped >= best.schedule.time * (1 if self.is_small else 1 - _WORTHWHILE):
                break
            shift = max(abs(self.limits.headroom(found.allocation)), int(_LEAST_SHIFT * raw.schedule.peak))
            if self.fits(raw):
                low, guide = guide, self.loosened(solution, guide, shift, high)
            else:
                high = min(guide, raw.schedule.peak)
                guide = max(high - shift, (low + high) // 2 if low < high else 0)
            if guide == low:
                break
            start, share = (best if self.is_small else found), _LATER_SHARE
        return self.repaired_at_last(misses, best)

    def repaired_at_last(self, misses: list[Judged], best: Judged) -> Judged:
        """A lower guide can cost a whole buffer's overlap. Then the order that nearly fits is worth a longer repair."""
        faster = [each for each in misses if each.schedule.time < best.schedule.time * (1 - _WORTHWHILE)]
        if not faster:
            return best
        nearest = min(faster, key=self.size)
        found = self.repacker.lower(nearest, (nearest.schedule.time + best.schedule.time) // 2, self.tries)
        return min(best, found, key=self.rank)

    def loosened(self, solution: Solution, guide: int, shift: int, high: int) -> int:
        """Results and the gaps in carried arrays are free memory, so a search that is short of it may try more."""
        if high != UNLIMITED:
            return (guide + high) // 2 if self.is_small else guide
        most = self.most_live
        if guide >= most or guide > UNLIMITED // 2 or self.is_huge:
            return guide
        if self.is_small:
            return most
        is_short = solution.best.peak >= guide * (1 - _LEAST_SHIFT)
        return min(solution.best.peak + 2 * shift, most) if is_short else guide

    def repaired(self, found: Judged, best: Judged) -> Judged:
        """For at most a tenth of the time that it gains on `best`; but a small step has too few orders for that."""
        gain = best.schedule.time - found.schedule.time
        tries = self.tries if self.is_small else max(self.tries // _REPAIR_PARTS, 4)
        for allowance in (gain // GAIN_PARTS, gain - 1) if self.is_small else (gain // GAIN_PARTS,):
            found = self.repacker.lower(found, found.schedule.time + allowance, tries) if gain > 0 else found
        return found

    def best_stage(self, solution: Solution, best: Judged) -> Judged:
        faster = (each for each in self.stages(solution) if each.time < best.schedule.time)
        return next(filter(self.fits, map(self.judged, sorted(faster, key=lambda each: each.time))), best)
