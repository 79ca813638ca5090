"""A whole step: sequences that call one another, each its own problem."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoreorder.model.problem import NONE, Order, Problem
from autoreorder.model.simulator import Schedule, carried_in_use, simulate

_UNGUARDED_PART = 100  # of the peak: XLA's packing moves its allocation by as much in any case


@dataclass(frozen=True)
class Call:
    """A node that runs other regions. Their time is its duration, and their peak the size of `buffer`."""

    node: int
    buffer: int
    callees: tuple[int, ...]
    trips: int = 1
    is_choice: bool = False  # a conditional, priced by its slowest branch
    is_measured: bool = False  # the node's own duration stands

    def time(self, region_times: Mapping[int, int]) -> int:
        times = [region_times[callee] for callee in self.callees]
        return self.trips * (max(times) if self.is_choice else sum(times))


@dataclass(frozen=True)
class Phase:
    """So many runs of a region, in which these sends and receives transfer nothing."""

    runs: int = 1
    skipped: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Region:
    name: str
    problem: Problem
    calls: tuple[Call, ...] = ()
    runs: int = 1  # in one step
    phases: tuple[Phase, ...] = (Phase(),)

    def resolved(self, times: Mapping[int, int], peaks: Mapping[int, int]) -> list[Problem]:
        """Its problem in each phase, given the time and the peak of every region that it calls."""
        problem = self.problem.with_durations({c.node: c.time(times) for c in self.calls if not c.is_measured})
        problem = problem.with_sizes({call.buffer: max(peaks[i] for i in call.callees) for call in self.calls})
        return [problem.with_durations(dict.fromkeys(phase.skipped, 0)) for phase in self.phases]

    def mean(self, by_phase: Sequence[int]) -> int:
        total = sum(phase.runs * value for phase, value in zip(self.phases, by_phase, strict=True))
        return total // sum(phase.runs for phase in self.phases)


Program = tuple[Region, ...]  # callees before their callers, the entry last


class Priced(NamedTuple):
    """A region under an order. `problem` and `schedule` are those of its first phase, which is its busiest."""

    problem: Problem
    schedule: Schedule
    time: int  # of one run, as a mean over the phases
    busy: int  # the part of `time` in which the main stream runs kernels, those of callees included


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A program under an order for each region."""

    program: Program
    regions: list[Priced]

    @property
    def orders(self) -> list[Order]:
        return [region.schedule.order for region in self.regions]

    @property
    def time(self) -> int:
        return self.regions[-1].time

    @property
    def exposed(self) -> int:
        return self.time - self.regions[-1].busy

    @property
    def peak(self) -> int:
        return self.regions[-1].schedule.peak

    def with_order(self, index: int, order: Order) -> Evaluation:
        """Prices again only that region and its callers."""
        regions, changed = list(self.regions), {index}
        regions[index] = _price(self.program[index], order, regions)
        for at, region in enumerate(self.program[index + 1 :], index + 1):
            if any(not changed.isdisjoint(call.callees) for call in region.calls):
                changed.add(at)
                regions[at] = _price(region, regions[at].schedule.order, regions)
        return Evaluation(self.program, regions)


def evaluate(program: Program, orders: Sequence[Order]) -> Evaluation:
    regions: list[Priced] = []
    for region, order in zip(program, orders, strict=True):
        regions.append(_price(region, order, regions))
    return Evaluation(program, regions)


def _price(region: Region, order: Order, priced: Sequence[Priced]) -> Priced:
    callees = {callee for call in region.calls for callee in call.callees}
    times = {callee: priced[callee].time for callee in callees}
    problems = region.resolved(times, {callee: priced[callee].schedule.peak for callee in callees})
    schedules = [simulate(problem, order) for problem in problems]
    arrays = problems[0].arrays
    busy = int(arrays.duration[arrays.stream == NONE].sum())
    for call in region.calls:
        node = problems[0].nodes[call.node]
        taken = (max(call.callees, key=times.__getitem__),) if call.is_choice else call.callees
        inside = call.trips * sum(priced[callee].busy for callee in taken)
        if node.stream == NONE:
            busy += inside - node.duration
        elif node.blocks and node.partner == NONE:  # it holds the network too, but runs on the main stream
            busy += inside
    return Priced(problems[0], schedules[0], region.mean([schedule.time for schedule in schedules]), busy)


def guarded(unguarded: Program, baseline: Evaluation) -> Program:
    """The program with a count of memory that also keeps XLA's real allocation from growing.

    XLA puts a loop body's temporaries into carried arrays while these are empty, so an order that empties them for
    less long needs more memory, although it has no more temporaries. Such an order is charged for the reuse that it
    gives up against the baseline, whose own peak stays as it is.
    """
    program = []
    for region, (problem, schedule, *_) in zip(unguarded, baseline.regions, strict=True):
        if problem.carried:
            allowance = int((schedule.memory + carried_in_use(problem, schedule.order)).max()) - schedule.peak
            allowance += baseline.peak // _UNGUARDED_PART
            if allowance < sum(array.size for array in problem.carried):
                region = replace(region, problem=replace(region.problem, carried_allowance=allowance))
        program.append(region)
    return tuple(program)
