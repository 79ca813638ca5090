"""What a trace measured of each instruction, and what that would be with no overlap and no waiting for other ranks."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from autoreorder.durations.recording import TraceEvent
from autoreorder.durations.table import Transfer
from autoreorder.durations.traces.steps import Events, TracedStep, TraceLane, TraceRole
from cost_models.overlap import Overlap

Factors = Callable[[Transfer], Overlap]
_LONGEST_GAP_NS = 10_000  # a longer pause is a wait for a transfer or for the host


class Sample(NamedTuple):
    """One run of an instruction."""

    name: str
    lane: TraceLane
    ns: float  # for a collective, from the arrival of the last rank in the trace
    beside_ns: float = 0.0  # the part of it in which a kernel and a collective ran together
    collective: Transfer | None = None  # itself, or the one that it met the longest

    def alone_ns(self, factors: Factors) -> float:
        if not self.collective:
            return self.ns
        overlap = factors(self.collective)
        return self.ns - self.beside_ns * (
            1 - 1 / (overlap.kernel if self.lane is TraceLane.KERNEL else overlap.collective)
        )


class Spans:
    """The times at which some events ran."""

    def __init__(self, events: Iterable[TraceEvent]) -> None:
        self._starts, self._ends, self._names = list[int](), list[int](), list[str]()
        for event in events:
            start = max([event.start_ns, *self._ends[-1:]])
            if event.end_ns > start:
                self._starts.append(start)
                self._ends.append(event.end_ns)
                self._names.append(event.name)

    @property
    def total_ns(self) -> int:
        return sum(self._ends) - sum(self._starts)

    def during(self, event: TraceEvent) -> list[tuple[float, str]]:
        """How much of the event's busy time each of them shares, with its name."""
        busy_share = event.busy_ns / max(event.end_ns - event.start_ns, 1)
        return [
            (busy_share * (min(self._ends[at], event.end_ns) - max(self._starts[at], event.start_ns)), self._names[at])
            for at in range(bisect_right(self._ends, event.start_ns), bisect_left(self._starts, event.end_ns))
        ]


@dataclass(frozen=True, eq=False, repr=False)
class MeasuredStep:
    """A step is as slow as its slowest GPU, so kernels count as they ran on that one."""

    steps: Sequence[TracedStep]
    skipped_steps: int
    roles: Mapping[str, TraceRole]
    device_count: int  # of the module

    @property
    def rank_count(self) -> int:
        return len(self.steps[0].ranks)

    @cached_property
    def has_collectives(self) -> bool:
        return any(self.on(TraceLane.COLLECTIVE, step.slowest) for step in self.steps)

    @property
    def lacks_ranks(self) -> bool:
        """Whether its collectives may have waited for GPUs that it does not show."""
        return self.has_collectives and self.rank_count < self.device_count

    @property
    def warnings(self) -> list[str]:
        if not self.lacks_ranks:
            return []
        return [
            f"the trace shows {self.rank_count:,} of {self.device_count:,} GPUs, so the wait for the others is "
            "estimated from each collective's faster runs; a folder with the traces of all processes shows it"
        ]

    def on(self, lane: TraceLane, events: Events) -> list[TraceEvent]:
        return [each for each in events if self.roles[each.name].lane is lane]

    @cached_property
    def samples(self) -> list[Sample]:
        return [each for step in self.steps for each in (*self._kernels(step), *self._collectives(step))]

    @cached_property
    def gaps_ns(self) -> list[float]:
        """Between one kernel and the next. Profilers differ in how much of that time they count as the kernels'."""
        pairs = (pair for step in self.steps for pair in pairwise(self.on(TraceLane.KERNEL, step.slowest)))
        gaps_ns = (max(after.start_ns - before.start_ns - before.busy_ns, 0) for before, after in pairs)
        return [ns for ns in gaps_ns if ns <= _LONGEST_GAP_NS]

    def alone_us(self, factors: Factors) -> dict[str, float]:
        """By name, a typical run. Where ranks are missing, a collective's faster runs are those that did not wait."""
        times_ns = defaultdict(list)
        for sample in self.samples:
            times_ns[sample.name].append(sample.alone_ns(factors))
        waited = {name for name in times_ns if self.lacks_ranks and self.roles[name].lane is TraceLane.COLLECTIVE}
        return {
            name: (sorted(times)[(len(times) - 1) // 4] if name in waited else fmean(times)) / 1000
            for name, times in times_ns.items()
        }

    def profile_us(self, factors: Factors, rank_wait_us: float) -> dict[str, float]:
        """`alone_us`, as the durations of a prediction.

        Time spent waiting for a GPU outside the trace is work of that GPU, which no order hides. So what exceeds the
        machine's own `rank_wait_us` is spread over the kernels.
        """
        costs_us = self.alone_us(factors)
        if not self.lacks_ranks:
            return costs_us
        waited_us = sum(
            max(each.alone_ns(factors) / 1000 - costs_us[each.name] - rank_wait_us, 0) * (1 - each.beside_ns / each.ns)
            for each in self.samples
            if each.lane is TraceLane.COLLECTIVE and each.ns
        )
        kernels_us = sum(costs_us[each.name] for each in self.samples if each.lane is TraceLane.KERNEL)
        stretch = 1 + waited_us / kernels_us if kernels_us else 1
        return {
            name: us * stretch if self.roles[name].lane is TraceLane.KERNEL else us for name, us in costs_us.items()
        }

    def meetings(self, step: TracedStep) -> Iterator[list[tuple[int, TraceEvent]]]:
        """Each run of a collective, with the ranks that took part. All end together, so the clocks need not agree."""
        runs: dict[tuple[str, int], list[tuple[int, TraceEvent]]] = defaultdict(list)
        for rank, events in enumerate(step.ranks):
            seen: dict[str, int] = defaultdict(int)
            for event in self.on(TraceLane.COLLECTIVE, events):
                seen[event.name] += 1
                runs[event.name, seen[event.name]].append((rank, event))
        return iter(runs.values())

    def _kernels(self, step: TracedStep) -> Iterator[Sample]:
        collectives = Spans(self.on(TraceLane.COLLECTIVE, step.slowest))
        for event in self.on(TraceLane.KERNEL, step.slowest):
            met = collectives.during(event)
            longest = self.roles[max(met)[1]].transfer if met else None
            yield Sample(event.name, TraceLane.KERNEL, event.busy_ns, sum(ns for ns, _ in met), longest)
        yield from (Sample(each.name, TraceLane.SIDE, each.busy_ns) for each in self.on(TraceLane.SIDE, step.slowest))

    def _collectives(self, step: TracedStep) -> Iterator[Sample]:
        kernels = [Spans(self.on(TraceLane.KERNEL, events)) for events in step.ranks]
        for meeting in self.meetings(step):
            rank, event = min(meeting, key=lambda each: each[1].busy_ns)
            beside_ns = sum(ns for ns, _ in kernels[rank].during(event))
            yield Sample(event.name, TraceLane.COLLECTIVE, event.busy_ns, beside_ns, self.roles[event.name].transfer)
