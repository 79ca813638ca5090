"""How memory is shared along a step's calls, and what no orders of a whole step can beat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from autoreorder.model.bounds import lower_bound
from autoreorder.model.calls import Call
from autoreorder.model.memory_floor import CUT_WORK, MemoryFloor
from autoreorder.model.problem import UNLIMITED, Problem
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.step import Step, StepSchedule

# Each may raise a problem's bound. They get its index, its relaxed problem, (its room,) and the bound so far.
TimeProver = Callable[[int, Problem, int, int], int]
PeakProver = Callable[[int, Problem, int], int]


def rooms(whole: StepSchedule, limit: int) -> list[int]:
    """For each problem, the highest peak that keeps the step within `limit` while all other orders stay."""
    room = [UNLIMITED] * (len(whole.schedules) - 1) + [limit]
    for index in reversed(range(len(room)) if limit != UNLIMITED else ()):
        schedule = whole.schedules[index]
        for call in whole.step[index].calls:
            held = _highest_during(schedule, call) - schedule.problem.buffers[call.buffer].size - call.lent
            for callee in call.callees:
                room[callee] = min(room[callee], room[index] - held)
    return room


def peak_path(whole: StepSchedule) -> list[int]:
    """The problems that are running at the peak, callees first."""
    path = {len(whole.schedules) - 1}
    for index in reversed(range(len(whole.schedules))):
        schedule = whole.schedules[index]
        for call in whole.step[index].calls if index in path else ():
            size = schedule.problem.buffers[call.buffer].size
            if size and _highest_during(schedule, call) == schedule.peak:
                path.update(i for i in call.callees if whole.schedules[i].peak == size + call.lent)
    return sorted(path)


def _highest_during(schedule: Schedule, call: Call) -> int:
    _, first, (last,) = schedule.problem.buffers[call.buffer]
    return int(schedule.memory[schedule.position[first] : schedule.position[last] + 1].max())


class Bounds:
    """A caller is relaxed by giving each callee its own bounds as its time and its peak."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._callers = {i: (at, call) for at, each in enumerate(step) for call in each.calls for i in call.callees}
        self._times: dict[Problem, int] = {}
        self._floors: dict[Problem, MemoryFloor] = {}

    def of(self, problem: Problem) -> int:
        if problem not in self._times:
            self._times[problem] = lower_bound(problem)
        return self._times[problem]

    def _floor(self, problem: Problem) -> MemoryFloor:
        if problem not in self._floors:
            self._floors[problem] = MemoryFloor(problem)
        return self._floors[problem]

    def peak_floor(self, problem: Problem, schedule: Schedule, tries: int = 4) -> int:
        return self._floor(problem).of_peak(schedule, tries) if schedule.peak else 0

    def held_across(self, caller: int, call: Call) -> int:
        """The least that the caller itself can hold during the call."""
        problem = self.step[caller]
        return self._floor(problem).at(call.node) if len(problem.calls) * len(problem) <= CUT_WORK else 0

    def step_time(
        self, known: StepSchedule | None = None, limit: int = UNLIMITED, prover: TimeProver | None = None
    ) -> int:
        """With a prover, the bound is for orders within `limit`. `known` is such a solution."""
        times: dict[int, int] = {}
        for index, problem in enumerate(self.step):
            problems = problem.resolved(times, defaultdict(int))
            by_phase = [self.of(problem) for problem in problems]
            if prover and known and known.times[index] > problem.mean(by_phase):
                room = self._most_room(index, limit)
                by_phase = [
                    prover(index, problem, room, floor) for problem, floor in zip(problems, by_phase, strict=True)
                ]
            times[index] = problem.mean(by_phase)
        return times[len(self.step) - 1]

    def _most_room(self, index: int, limit: int) -> int:
        """Any one chain of calls gives a limit that the problem must keep."""
        while limit != UNLIMITED and index != len(self.step) - 1:
            index, call = self._callers[index]
            limit -= self.held_across(index, call) - call.lent
        return limit

    def peak(self, known: StepSchedule, prover: PeakProver) -> int:
        peaks: dict[int, int] = {}
        for index, problem in enumerate(self.step):
            relaxed = problem.resolved(defaultdict(int), peaks)[0]
            schedule = simulate(relaxed, known.schedules[index].order)
            peaks[index] = prover(index, relaxed, self.peak_floor(relaxed, schedule, tries=64))
        return peaks[len(self.step) - 1]
