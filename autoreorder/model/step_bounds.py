"""How memory is shared along a program's calls, and what no orders of a whole program can beat."""

from __future__ import annotations

from collections.abc import Callable

from autoreorder.model.bounds import lower_bound
from autoreorder.model.memory_floor import MemoryFloor
from autoreorder.model.problem import UNLIMITED, Problem, positions
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.step import Call, Evaluation, Priced, Program

# Each may raise a region's bound. They get its index, its relaxed problem, (its room,) and the bound so far.
TimeProver = Callable[[int, Problem, int, int], int]
PeakProver = Callable[[int, Problem, int], int]


def rooms(evaluation: Evaluation, limit: int) -> list[int]:
    """For each region, the highest peak that keeps the program within `limit` while all other orders stay."""
    room = [UNLIMITED] * (len(evaluation.regions) - 1) + [limit]
    for index in reversed(range(len(room)) if limit != UNLIMITED else ()):
        priced = evaluation.regions[index]
        for call in evaluation.program[index].calls:
            held = _highest_during(priced, call) - priced.problem.buffers[call.buffer].size
            for callee in call.callees:
                room[callee] = min(room[callee], room[index] - held)
    return room


def peak_path(evaluation: Evaluation) -> list[int]:
    """The regions that are running at the peak, callees first."""
    path = [len(evaluation.regions) - 1]
    for index in path:
        priced = evaluation.regions[index]
        for call in evaluation.program[index].calls:
            size = priced.problem.buffers[call.buffer].size
            if size and _highest_during(priced, call) == priced.schedule.peak:
                path += [i for i in call.callees if evaluation.regions[i].schedule.peak == size and i not in path]
    return sorted(path)


def _highest_during(priced: Priced, call: Call) -> int:
    position = positions(priced.schedule.order)
    _, first, (last,) = priced.problem.buffers[call.buffer]
    return int(priced.schedule.memory[position[first] : position[last] + 1].max())


class Bounds:
    """A caller is relaxed by giving each callee its own bounds as its time and its peak."""

    def __init__(self, program: Program) -> None:
        self.program = program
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
        return self._floor(self.program[caller].problem).at(call.node)

    def step_time(
        self, known: Evaluation | None = None, limit: int = UNLIMITED, prover: TimeProver | None = None
    ) -> int:
        """With a prover, the bound is for orders within `limit`. `known` is such a solution."""
        times: dict[int, int] = {}
        for index, region in enumerate(self.program):
            problems = region.resolved(times, dict.fromkeys(times, 0) if region.calls else {})
            by_phase = [self.of(problem) for problem in problems]
            if prover and known and known.regions[index].time > region.mean(by_phase):
                room = self._most_room(index, limit)
                by_phase = [
                    prover(index, problem, room, floor) for problem, floor in zip(problems, by_phase, strict=True)
                ]
            times[index] = region.mean(by_phase)
        return times[len(self.program) - 1]

    def _most_room(self, index: int, limit: int) -> int:
        """Any one chain of calls gives a limit that the region must keep."""
        while limit != UNLIMITED and index != len(self.program) - 1:
            index, call = next((i, c) for i, each in enumerate(self.program) for c in each.calls if index in c.callees)
            limit -= self.held_across(index, call)
        return limit

    def peak(self, known: Evaluation, prover: PeakProver) -> int:
        peaks: dict[int, int] = {}
        for index, region in enumerate(self.program):
            relaxed = region.resolved(dict.fromkeys(peaks, 0) if region.calls else {}, peaks)[0]
            schedule = simulate(relaxed, known.regions[index].schedule.order)
            peaks[index] = prover(index, relaxed, self.peak_floor(relaxed, schedule, tries=64))
        return peaks[len(self.program) - 1]
