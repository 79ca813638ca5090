"""The moments at which the main stream stands idle, counted over loops and their phases."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from autoreorder.model.problem import DONE, NONE, START, Integers, Node, Problem
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.step import Call, Evaluation


class Stall(NamedTuple):
    region: int
    start: int  # the node whose transfer is waited for
    each_ns: float  # in one run of the region, as a mean
    runs: int

    @property
    def cost_ns(self) -> float:
        return self.each_ns * self.runs


class Pause(NamedTuple):
    start: int
    begin: int
    end: int


def stalls(evaluation: Evaluation) -> list[Stall]:
    """The costliest first. Together they are the evaluation's exposed time."""
    found = []
    times = {index: priced.time for index, priced in enumerate(evaluation.regions)}
    for index, runs in enumerate(main_stream_runs(evaluation)):
        region, priced = evaluation.program[index], evaluation.regions[index]
        phases = [(priced.problem, priced.schedule)]
        if len(region.phases) > 1:
            others = region.resolved(times, dict.fromkeys(times, 0))[1:]
            phases += [(problem, simulate(problem, priced.schedule.order)) for problem in others]
        waited = Counter[int]()
        for phase, (problem, schedule) in zip(region.phases, phases, strict=True):
            for start, begin, end in pauses(problem, schedule, region.calls):
                waited[start] += phase.runs * (end - begin)
        all_runs = sum(phase.runs for phase in region.phases)
        found += [Stall(index, start, ns / all_runs, runs) for start, ns in waited.items() if runs]
    return sorted(found, key=lambda stall: -stall.cost_ns)


def pauses(problem: Problem, schedule: Schedule, calls: tuple[Call, ...]) -> list[Pause]:
    """Of one run, in order. The time inside a loop is its body's, not a pause of its caller."""
    clock, found = main_clock(problem, schedule), []
    loops = {call.node for call in calls if is_on_main_stream(problem.nodes[call.node])}
    for at in np.flatnonzero(schedule.wait[schedule.order]).tolist():
        number = int(schedule.order[at])
        node = problem.nodes[number]
        end = int(schedule.begin[number] if number in loops else clock[at + 1])
        if end > clock[at]:
            found.append(Pause(node.partner if node.role == DONE else number, int(clock[at]), end))
    if schedule.time > clock[-1]:  # a transfer with no done outlasts the last kernel
        found.append(Pause(int(schedule.end.argmax()), int(clock[-1]), schedule.time))
    return found


def main_clock(problem: Problem, schedule: Schedule) -> Integers:
    """When the main stream reaches each position, and at last when it leaves the final one."""
    arrays = problem.arrays
    spent = schedule.wait + arrays.duration * (arrays.role != START)
    return np.concatenate(([0], np.cumsum(spent[schedule.order])))


def is_on_main_stream(caller: Node) -> bool:
    """A loop that communicates is a start, since it holds the network, but its body runs on the main stream."""
    return caller.stream == NONE or (caller.blocks and caller.partner == NONE)


def taken_callees(evaluation: Evaluation, call: Call) -> tuple[int, ...]:
    """A conditional is priced by its slowest branch."""
    return (max(call.callees, key=lambda i: evaluation.regions[i].time),) if call.is_choice else call.callees


def main_stream_runs(evaluation: Evaluation) -> list[int]:
    """How often in a step each region runs on the main stream."""
    runs = [0] * (len(evaluation.regions) - 1) + [1]
    for index, region in reversed(list(enumerate(evaluation.program))):
        for call in region.calls:
            for callee in taken_callees(evaluation, call) if is_on_main_stream(region.problem.nodes[call.node]) else ():
                runs[callee] += runs[index] * call.trips
    return runs
