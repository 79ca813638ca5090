"""A whole step: sequences that call one another, each its own problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autoreorder.scheduling.problem import DONE, Order, Problem
from autoreorder.scheduling.simulator import Schedule, simulate


@dataclass(frozen=True)
class Call:
    """A node that runs other regions. Their time is its duration, and their peak the size of `buffer`."""

    node: int
    buffer: int
    callees: tuple[int, ...]
    trips: int = 1
    is_choice: bool = False  # a conditional, priced by its slowest branch
    is_measured: bool = False  # the node's own duration stands

    def time(self, region_times: Sequence[int]) -> int:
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

    def resolved(self, times: Sequence[int], peaks: Sequence[int]) -> list[Problem]:
        """Its problem in each phase, given the time and the peak of every region that it calls."""
        problem = self.problem.with_durations({c.node: c.time(times) for c in self.calls if not c.is_measured})
        problem = problem.with_sizes({call.buffer: max(peaks[i] for i in call.callees) for call in self.calls})
        return [problem.with_durations(dict.fromkeys(phase.skipped, 0)) for phase in self.phases]

    def mean(self, by_phase: Sequence[int]) -> int:
        total = sum(phase.runs * value for phase, value in zip(self.phases, by_phase, strict=True))
        return total // sum(phase.runs for phase in self.phases)


Program = tuple[Region, ...]  # callees before their callers, the entry last


@dataclass(frozen=True, eq=False)
class Evaluation:
    """By region. `problems` and `schedules` are those of each region's first phase, which is its busiest."""

    problems: list[Problem]
    schedules: list[Schedule]
    times: list[int]  # of one run, as a mean over the phases
    exposed: list[int]  # the part of `times` in which the main stream is idle, callees included

    @property
    def orders(self) -> list[Order]:
        return [schedule.order for schedule in self.schedules]

    @property
    def peaks(self) -> list[int]:
        return [schedule.peak for schedule in self.schedules]

    @property
    def time(self) -> int:
        return self.times[-1]

    @property
    def peak(self) -> int:
        return self.schedules[-1].peak


def evaluate(program: Program, orders: Sequence[Order]) -> Evaluation:
    found = Evaluation([], [], [], [])
    peaks: list[int] = []
    for region, order in zip(program, orders, strict=True):
        problems = region.resolved(found.times, peaks)
        schedules = [simulate(problem, order) for problem in problems]
        busy = [t - e for t, e in zip(found.times, found.exposed, strict=True)] if region.calls else []
        found.problems.append(problems[0])
        found.schedules.append(schedules[0])
        found.times.append(region.mean([schedule.time for schedule in schedules]))
        found.exposed.append(found.times[-1] - _busy_time(region, problems[0], found.times, busy))
        peaks.append(schedules[0].peak)
    return found


def _busy_time(region: Region, problem: Problem, times: Sequence[int], busy: Sequence[int]) -> int:
    """The time of kernels on the main stream, those of callees included."""
    arrays = problem.arrays
    total = int(arrays.duration[(arrays.stream < 0) & (arrays.role != DONE)].sum())
    for call in region.calls:
        node = problem.nodes[call.node]
        taken = (max(call.callees, key=times.__getitem__),) if call.is_choice else call.callees
        inside = call.trips * sum(busy[callee] for callee in taken)
        if node.stream < 0:
            total += inside - node.duration
        elif node.blocks and node.partner < 0:  # a loop that holds the network too
            total += inside
    return total
