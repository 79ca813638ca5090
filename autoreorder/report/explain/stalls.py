"""The moments at which the main stream stands idle, counted over loops and their phases."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from autoreorder.model.problem import DONE, KERNEL, Problem
from autoreorder.model.simulator import Schedule
from autoreorder.model.step import StepSchedule
from autoreorder.model.vectors import Integers


class Stall(NamedTuple):
    problem: int
    start: int  # the node whose transfer is waited for
    each_ns: float  # in one run of the problem, as a mean
    runs: int

    @property
    def cost_ns(self) -> float:
        return self.each_ns * self.runs


class Pause(NamedTuple):
    start: int
    begin: int
    end: int


def stalls(step: StepSchedule) -> list[Stall]:
    """The costliest first. Together they are the step's exposed time."""
    found = []
    for index, runs in enumerate(step.main_stream_runs):
        problem, phases = step.step[index], step.phases[index]
        waited = Counter[int]()
        for phase, schedule in zip(problem.phases, phases, strict=True):
            for start, begin, end in pauses(schedule):
                waited[start] += phase.runs * (end - begin)
        all_runs = sum(phase.runs for phase in problem.phases)
        found += [Stall(index, start, ns / all_runs, runs) for start, ns in waited.items() if runs]
    return sorted(found, key=lambda stall: -stall.cost_ns)


def pauses(schedule: Schedule) -> list[Pause]:
    """Of one run, in order. The time inside a loop is its body's, not a pause of its caller."""
    problem, clock, found = schedule.problem, main_clock(schedule), []
    loops = calls_on_main_stream(problem)
    for at in np.flatnonzero(schedule.wait[schedule.order]).tolist():
        number = int(schedule.order[at])
        node = problem.nodes[number]
        end = int(schedule.begin[number] if number in loops else clock[at + 1])
        if end > clock[at]:
            found.append(Pause(node.partner if node.role == DONE else number, int(clock[at]), end))
    if schedule.time > clock[-1]:  # a transfer with no done outlasts the last kernel
        found.append(Pause(int(schedule.end.argmax()), int(clock[-1]), schedule.time))
    return found


def main_clock(schedule: Schedule) -> Integers:
    """When the main stream reaches each position, and at last when it leaves the final one."""
    arrays = schedule.problem.arrays
    spent = np.where(arrays.role == KERNEL, schedule.end - schedule.begin, schedule.wait)
    return np.concatenate(([0], np.cumsum(spent[schedule.order])))


def calls_on_main_stream(problem: Problem) -> set[int]:
    return {call.node for call in problem.calls if problem.nodes[call.node].runs_on_main_stream}
