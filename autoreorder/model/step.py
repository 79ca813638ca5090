"""A whole step: sequences that call one another, each its own problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autoreorder.model.problem import NONE, Call, Order, Problem
from autoreorder.model.simulator import Schedule, carried_in_use, simulate

_UNGUARDED_PART = 100  # of the peak: XLA's packing moves its allocation by as much in any case


Step = tuple[Problem, ...]  # callees before their callers, the entry last


@dataclass(frozen=True, eq=False)
class StepSchedule:
    """A step under an order for each of its problems. The lists run in step with `step`."""

    step: Step
    schedules: list[Schedule]  # of the first phase, which is the busiest, with each call at its callees' time and peak
    times: list[int]  # of one run, as a mean over the phases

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
        """The time in which the main stream runs no kernel."""
        busy: list[int] = []
        for schedule in self.schedules:
            problem, arrays = schedule.problem, schedule.problem.arrays
            own = arrays.stream == NONE
            own[[call.node for call in problem.calls]] = False
            on_main = (call for call in problem.calls if problem.nodes[call.node].runs_on_main_stream)
            inside = sum(call.trips * busy[callee] for call in on_main for callee in self.taken_callees(call))
            busy.append(int(arrays.duration[own].sum()) + inside)
        return self.time - busy[-1]

    def taken_callees(self, call: Call) -> tuple[int, ...]:
        """A conditional is priced by its slowest branch."""
        return (max(call.callees, key=self.times.__getitem__),) if call.is_choice else call.callees

    def with_order(self, index: int, order: Order) -> StepSchedule:
        """Simulates again only that problem and its callers."""
        schedules, times, changed = list(self.schedules), list(self.times), {index}
        schedules[index], times[index] = _simulate_phases(self.step[index], order, schedules, times)
        for at, problem in enumerate(self.step[index + 1 :], index + 1):
            if any(not changed.isdisjoint(call.callees) for call in problem.calls):
                changed.add(at)
                schedules[at], times[at] = _simulate_phases(problem, schedules[at].order, schedules, times)
        return StepSchedule(self.step, schedules, times)


def simulate_step(step: Step, orders: Sequence[Order]) -> StepSchedule:
    schedules: list[Schedule] = []
    times: list[int] = []
    for problem, order in zip(step, orders, strict=True):
        schedule, time = _simulate_phases(problem, order, schedules, times)
        schedules.append(schedule)
        times.append(time)
    return StepSchedule(step, schedules, times)


def _simulate_phases(
    problem: Problem, order: Order, schedules: Sequence[Schedule], times: Sequence[int]
) -> tuple[Schedule, int]:
    callees = {callee for call in problem.calls for callee in call.callees}
    phases = problem.resolved({i: times[i] for i in callees}, {i: schedules[i].peak for i in callees})
    by_phase = [simulate(phase, order) for phase in phases]
    return by_phase[0], problem.mean([schedule.time for schedule in by_phase])


def guarded(unguarded: Step, baseline: StepSchedule) -> Step:
    """The step with a count of memory that also keeps XLA's real allocation from growing.

    XLA puts a loop body's temporaries into carried arrays while these are empty, so an order that empties them for
    less long needs more memory, although it has no more temporaries. Such an order is charged for the reuse that it
    gives up against the baseline, whose own peak stays as it is.
    """
    step = []
    for problem, schedule in zip(unguarded, baseline.schedules, strict=True):
        if problem.carried:
            allowance = int((schedule.memory + carried_in_use(problem, schedule.order)).max()) - schedule.peak
            allowance += baseline.peak // _UNGUARDED_PART
            if allowance < sum(array.size for array in problem.carried):
                problem = replace(problem, carried_allowance=allowance)
        step.append(problem)
    return tuple(step)
