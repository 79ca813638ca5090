"""A whole step: sequences that call one another, each its own problem."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from autoreorder.model.calls import Call
from autoreorder.model.problem import DONE, KERNEL, NONE, Order, Problem
from autoreorder.model.simulator import Schedule, simulate

Step = tuple[Problem, ...]  # callees before their callers, the entry last


@dataclass(frozen=True, eq=False)
class StepSchedule:
    """A step under an order for each of its problems. The lists run in step with `step`."""

    step: Step
    phases: list[list[Schedule]]  # with each call at its callees' time and peak
    times: list[int]  # of one run, as a mean over the phases

    @cached_property
    def schedules(self) -> list[Schedule]:
        """Of each problem's first phase, which is its busiest."""
        return [phases[0] for phases in self.phases]

    @property
    def orders(self) -> list[Order]:
        return [schedule.order for schedule in self.schedules]

    @property
    def time(self) -> int:
        return self.times[-1]

    @property
    def peak(self) -> int:
        return self.schedules[-1].peak

    @property
    def exposed(self) -> int:
        """The time in which the main stream stands idle, waiting for a transfer."""
        busy: list[int] = []
        for problem, phases in zip(self.step, self.phases, strict=True):
            on_main = problem.arrays.stream == NONE
            idle_in_calls = 0
            for call in (call for call in problem.calls if problem.nodes[call.node].runs_on_main_stream):
                on_main[call.node] = True
                idle_in_calls += sum(runs * (self.times[i] - busy[i]) for i, runs in self.taken_callees(call).items())
            on_main &= problem.arrays.role != DONE
            busy.append(problem.mean([int((each.end - each.begin)[on_main].sum()) for each in phases]) - idle_in_calls)
        return self.time - busy[-1]

    @property
    def slowed(self) -> int:
        """How much longer the main stream's kernels take in one step than they would with nothing beside them."""
        total = 0
        for problem, phases, runs in zip(self.step, self.phases, self.main_stream_runs, strict=True):
            if problem.is_contended:
                is_slowed = problem.arrays.role == KERNEL
                lost = (each.end - each.begin - each.problem.durations for each in phases)
                total += runs * problem.mean([max(int(each[is_slowed].sum()), 0) for each in lost])
        return total

    @property
    def main_stream_runs(self) -> list[int]:
        """By problem: how often the main stream runs it in one step."""
        runs = [0] * (len(self.step) - 1) + [1]
        for index, problem in reversed(list(enumerate(self.step))):
            for call in (call for call in problem.calls if problem.nodes[call.node].runs_on_main_stream):
                for callee, count in self.taken_callees(call).items():
                    runs[callee] += runs[index] * count
        return runs

    def taken_callees(self, call: Call) -> dict[int, int]:
        """With how often each runs. A conditional is priced by its slowest branch."""
        taken = call.of_branch(max(call.callees, key=self.times.__getitem__)) if call.is_choice else call
        return dict(zip(taken.callees, taken.runs, strict=True))

    def with_orders(self, orders: Mapping[int, Order]) -> StepSchedule:
        """Simulates again only those problems and their callers."""
        phases, times, changed = list(self.phases), list(self.times), set(orders)
        for at, problem in enumerate(self.step):
            if at in orders or any(not changed.isdisjoint(call.callees) for call in problem.calls):
                changed.add(at)
                phases[at], times[at] = _simulate_phases(problem, orders.get(at, phases[at][0].order), phases, times)
        return StepSchedule(self.step, phases, times)


def simulate_step(step: Step, orders: Sequence[Order]) -> StepSchedule:
    phases: list[list[Schedule]] = []
    times: list[int] = []
    for problem, order in zip(step, orders, strict=True):
        schedules, time = _simulate_phases(problem, order, phases, times)
        phases.append(schedules)
        times.append(time)
    return StepSchedule(step, phases, times)


def _simulate_phases(
    problem: Problem, order: Order, phases: Sequence[list[Schedule]], times: Sequence[int]
) -> tuple[list[Schedule], int]:
    callees = {callee for call in problem.calls for callee in call.callees}
    resolved = problem.resolved({i: times[i] for i in callees}, {i: phases[i][0].peak for i in callees})
    schedules = [simulate(phase, order) for phase in resolved]
    return schedules, problem.mean([schedule.time for schedule in schedules])


def by_height(step: Step, indices: Iterable[int]) -> list[list[int]]:
    """In batches, callees before their callers. No problem of a batch runs another of it."""
    heights: list[int] = []
    for problem in step:
        heights.append(max((heights[callee] + 1 for call in problem.calls for callee in call.callees), default=0))
    return [list(batch) for _, batch in groupby(sorted(indices, key=heights.__getitem__), heights.__getitem__)]
