"""The choice as an integer program, the same for every solver.

The host link is a queue in each direction. An array counts as gone from the moment that nothing reads it, and the
queue's backlog is added back: stores that are not yet done, and loads that had to begin early. The main stream may
stall to let the link catch up, which costs time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from autoreorder.model.problem import NONE, UNLIMITED
from autoreorder.solvers.choice.decisions import IN_TRANSIT, MEMORY, QUEUED, TRACKS, Menu
from autoreorder.solvers.choice.scales import Scales, capacities
from autoreorder.solvers.choice.timeline import DIRECTIONS, TO_HOST

Coefficients = dict[int, int]  # coefficients by variable
_LONGEST_OVERRUN = 1 << 40  # in units of time: 100,000 steps


class Constraint(NamedTuple):
    """The sum of the terms is at least `least`, or exactly that."""

    terms: Coefficients
    least: int
    is_equation: bool = False


@dataclass(eq=False)
class LinearProgram:
    """Minimizes `costs`. The first variables are the `decisions`; all coefficients and bounds are whole."""

    decisions: int
    bounds: list[tuple[int, int]]
    costs: Coefficients = field(default_factory=dict)
    rows: list[Constraint] = field(default_factory=list)

    def variable(self, least: int, most: int) -> int:
        self.bounds.append((least, most))
        return len(self.bounds) - 1

    def at_least(self, terms: Coefficients, least: int) -> None:
        self.rows.append(Constraint({variable: factor for variable, factor in terms.items() if factor}, least))


class LinearSolution(NamedTuple):
    values: list[float] | None  # None if no solution was found
    bound: float  # no solution costs less


class RewriteFormulation:
    def __init__(self, menu: Menu, scales: Scales) -> None:
        self.menu, self.question, self.scales = menu, menu.question, scales
        count = len(menu.decisions)
        self.program = program = LinearProgram(count, [(0, each.most) for each in menu.decisions])
        self.by_track = self._sorted_changes()
        sizes = (abs(scales.size(change.size)) * each.most for each in menu.decisions for change in each.changes)
        self.most = scales.size(scales.peak) + sum(sizes) + len(self.question.timelines)
        self.time: Coefficients = {number: scales.time(each.time) for number, each in enumerate(menu.decisions)}
        self.peaks = [program.variable(0, self.most) for _ in self.question.timelines]
        self.stalls = [self._new_stall(i) for i, each in enumerate(menu.checkpoints) for _ in each.positions]
        self.add_clauses()
        self.add_waits()
        for index in range(len(self.question.timelines)):
            self.add_memory(index, [self.add_queue(index, direction) for direction in DIRECTIONS])
        self.add_traffic()
        self.add_host_limit()
        self.add_goal()

    def _sorted_changes(self) -> list[dict[int, Coefficients]]:
        """By track and checkpoint. For memory they are the steps from the checkpoint before, which keeps rows short."""
        found: list[dict[int, Coefficients]] = [defaultdict(lambda: defaultdict(int)) for _ in range(TRACKS)]
        ends = {each.stop for each in self.menu.checkpoints}
        for number, decision in enumerate(self.menu.decisions):
            for track, first, stop, size in (each for each in decision.changes if each.first < each.stop):
                for at in [first] if track == MEMORY else range(first, stop):
                    found[track][at][number] += self.scales.size(size)
                if track == MEMORY and stop not in ends:
                    found[track][stop][number] -= self.scales.size(size)
        return found

    def _new_stall(self, timeline: int) -> int:
        """Counted in ticks, of which each lets either direction of the link move at least one unit of memory."""
        stall = self.program.variable(0, self.most)
        self.time[stall] = self.scales.time(self.scales.tick * max(self.question.timelines[timeline].runs, 1))
        return stall

    def add_clauses(self) -> None:
        """Whatever reads an array finds it on the device, and only a switch that is taken has parts."""
        for clause in self.menu.clauses:
            terms = {literal.decision: 1 if literal.is_taken else -1 for literal in clause}
            self.program.at_least(terms, 1 - sum(not literal.is_taken for literal in clause))
        for switch, count in self.menu.counts.items():
            self.program.at_least({switch: self.menu.decisions[count].most, count: -1}, 0)

    def add_waits(self) -> None:
        """A transfer that is waited for stalls its stage."""
        for number, decision in enumerate(self.menu.decisions):
            stage, duration = decision.stall
            if stage != NONE:
                self.program.at_least({self.stalls[stage]: 1, number: -math.ceil(duration / self.scales.tick)}, 0)

    def add_queue(self, index: int, direction: int) -> dict[int, int]:
        """The backlog at each checkpoint is what the link has not had time for. That of loads grows backwards."""
        program, checkpoints = self.program, self.menu.checkpoints[index]
        queued, in_transit = self.by_track[QUEUED[direction]], self.by_track[IN_TRANSIT[direction]]
        numbers = range(checkpoints.first, checkpoints.stop)
        whole, inner = (each.tolist() for each in capacities(checkpoints, self.question.links[direction], direction))
        backlogs: dict[int, int] = {}
        before: Coefficients = {}
        for at in numbers if direction == TO_HOST else reversed(numbers[:-1]):
            if not before and at not in queued:
                continue
            backlogs[at] = program.variable(0, self.most)
            own = {backlogs[at]: 1, self.stalls[at if direction == TO_HOST else at + 1]: 1}
            own |= {number: -size for number, size in queued.get(at, {}).items()}
            program.at_least(own | before, -self.scales.size(whole[at - checkpoints.first]))
            if at in queued and 2 * inner[at - checkpoints.first] < whole[at - checkpoints.first]:
                program.at_least(own, -self.scales.size(inner[at - checkpoints.first]))
            before = {backlogs[at]: -1}
            if at in in_transit:  # an array that is half way holds all of its bytes
                backlogs[at] = program.variable(0, self.most)
                program.at_least({backlogs[at]: 1} | before, 0)
                program.at_least({backlogs[at]: 1} | {number: -size for number, size in in_transit[at].items()}, 0)
        return backlogs

    def add_memory(self, index: int, backlogs: list[dict[int, int]]) -> None:
        """At each checkpoint, what is alive fits in the timeline's peak, together with the peak of what it calls."""
        program, checkpoints = self.program, self.menu.checkpoints[index]
        timeline, changed = checkpoints.timeline, dict[int, int]()
        for at, position in enumerate(checkpoints.positions.tolist(), checkpoints.first):
            if steps := self.by_track[MEMORY].get(at):
                total = program.variable(-self.most, self.most)
                program.rows.append(
                    Constraint({total: 1} | changed | {n: -size for n, size in steps.items() if size}, 0, True)
                )
                changed = {total: -1}
            room = {self.peaks[index]: 1} | changed | {each[at]: -1 for each in backlogs if at in each}
            callees = [{self.peaks[callee]: -1} for called_at, callee in timeline.calls if called_at == position]
            for inside in callees or [{}]:
                program.at_least(room | inside, self.scales.size(int(timeline.memory[position])))

    def add_traffic(self) -> None:
        """What switches copy in each run of a sequence fits in the time that the link has free, or lengthens it."""
        overruns: dict[int, int] = {}
        for index, free_time, times in self.menu.bottlenecks:
            runs = self.question.timelines[index].runs
            terms = {number: -self.scales.time(time * runs) for number, time in times.items()}
            if index not in overruns:
                overruns[index] = self.program.variable(0, _LONGEST_OVERRUN)
                self.time[overruns[index]] = 1
            self.program.at_least({overruns[index]: 1} | terms, -self.scales.time(free_time * runs))

    def add_host_limit(self) -> None:
        """As if all that is offloaded were in host memory at once."""
        if self.question.spare_host_size != UNLIMITED:
            terms = {number: -each.host_size // self.scales.unit for number, each in enumerate(self.menu.decisions)}
            self.program.at_least(terms, -(self.question.spare_host_size // self.scales.unit))

    def add_goal(self) -> None:
        """Memory above the limit is costly, but allowed, so that there is always a solution."""
        program, scales, question = self.program, self.scales, self.question
        if question.spare_time != UNLIMITED:
            program.at_least({v: -time for v, time in self.time.items()}, -(question.spare_time // scales.time_unit))
        program.bounds[self.peaks[-1]] = scales.level, max(self.most, scales.level)
        program.costs = {variable: time * scales.time_weight for variable, time in self.time.items() if time}
        program.costs[self.peaks[-1]] = scales.peak_weight
        for number, decision in enumerate(self.menu.decisions):
            program.costs[number] = program.costs.get(number, 0) + scales.host_cost(decision.host_size)
