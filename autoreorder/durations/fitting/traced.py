"""A module beside its trace: which instruction each sample belongs to, and what the step's time went into."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import NamedTuple

from autoreorder.durations.pricer import price
from autoreorder.durations.profile import Profile
from autoreorder.durations.profile_lookup import ProfileLookup
from autoreorder.durations.table import Durations, WorkKind
from autoreorder.durations.trace_matching import measure
from autoreorder.durations.traces.measurement import Factors, MeasuredStep, Spans
from autoreorder.durations.traces.steps import Events, TraceLane, span_ns
from autoreorder.errors import InputError
from autoreorder.hlo import loops, opcodes
from autoreorder.hlo.module import Module
from cost_models import Cluster

Key = tuple[str, str]  # the names of a computation and of an instruction in it
_WELL_MATCHED = 0.95  # of the trace's time


class RankWait(NamedTuple):
    """Of one rank, in one run of a collective, until the last rank came."""

    ns: float
    is_of_slowest: bool


@dataclass(frozen=True, eq=False, repr=False)
class Traced:
    module: Module
    trace: Profile
    modelled: Durations
    measured: MeasuredStep

    @cached_property
    def matched_share(self) -> float:
        """Of the trace's time, that which belongs to instructions of the module."""
        samples, roles = self.measured.samples, self.measured.roles
        total_ns = sum(each.ns for each in samples)
        return sum(each.ns for each in samples if roles[each.name].key) / total_ns if total_ns else 0.0

    @cached_property
    def runs(self) -> dict[Key, float]:
        """How often each instruction ran in a step."""
        counts = Counter(each.name for each in self.measured.samples)
        keys = ((self.measured.roles[name].key, count) for name, count in counts.most_common())
        return {key: count / len(self.measured.steps) for key, count in keys if key}

    def alone_us(self, factors: Factors) -> dict[Key, float]:
        """One run of each instruction, with the overlap and the waiting taken out."""
        totals: dict[Key, float] = defaultdict(float)
        for name, us in self.measured.alone_us(factors).items():
            if key := self.measured.roles[name].key:
                totals[key] += us
        return totals

    @property
    def exposed_us(self) -> float:
        """On the slowest GPU, the time in which only transfers ran."""
        measured = self.measured
        steps = (step.slowest for step in measured.steps)
        return median(_busy_ns(each) - _busy_ns(measured.on(TraceLane.KERNEL, each)) for each in steps) / 1000

    @property
    def idle_us(self) -> float:
        """On the slowest GPU, the time in which nothing ran: gaps between kernels, and waits for the host."""
        return median(span_ns(step.slowest) - _busy_ns(step.slowest) for step in self.measured.steps) / 1000

    @cached_property
    def waits(self) -> list[RankWait]:
        """One for each rank in each run of a collective. None at all for a trace of one GPU."""
        found = []
        for step in self.measured.steps:
            for meeting in (each for each in self.measured.meetings(step) if len(each) > 1):
                last_ns = min(event.busy_ns for _, event in meeting)
                found += [
                    RankWait(event.busy_ns - last_ns, step.ranks[rank] is step.slowest) for rank, event in meeting
                ]
        return found

    @property
    def trip_counts(self) -> dict[str, int]:
        """Of the loops for which only the trace has one."""
        by_computation = defaultdict(list)
        for (computation, _), runs in self.runs.items():
            by_computation[computation].append(runs)
        seen = {self.module.entry_name: 1.0} | {name: fmean(runs) for name, runs in by_computation.items()}
        return {
            loop.name: round(seen[loop.called[1]] / seen[computation.name])
            for computation in opcodes.sequences(self.module)
            for loop in computation.callers
            if loop.opcode == "while" and {computation.name, loop.called[1]} <= seen.keys()
            if loops.trip_count(self.module, computation, loop) is None
        }

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.matched_share < _WELL_MATCHED:
            found.append(
                f"{1 - self.matched_share:.0%} of the trace's time belongs to no instruction of {self.module.name}. "
                "Either the module is of another compile, or CUDA graphs hide the names: trace with "
                "XLA_FLAGS=--xla_gpu_enable_command_buffer="
            )
        communicates = any(work.kind is WorkKind.COLLECTIVE for work in self.modelled.works.values())
        if communicates and not self.measured.has_collectives:
            found.append("the module has collectives and the trace has none, so its step leaves them out")
        return [f"{self.trace.source}: {each}" for each in found]


def traced(module: Module, trace: Profile, cluster: Cluster, trip_counts: Mapping[str, int]) -> Traced:
    """With the user's trip counts, and then those that only the trace shows."""
    found = _matched(loops.with_trip_counts(module, trip_counts, must_match=False), trace, cluster)
    counts = found.trip_counts
    return _matched(loops.with_trip_counts(found.module, counts), trace, cluster) if counts else found


def _matched(module: Module, trace: Profile, cluster: Cluster) -> Traced:
    modelled = price(module, cluster)
    measured = measure(module, ProfileLookup(module, trace), modelled)
    if measured is None:
        raise InputError(f"{trace.source}: the trace has no timestamps of {module.name}, so it shows no step")
    found = Traced(module, trace, modelled, measured)
    if not found.matched_share:
        raise InputError(
            f"{trace.source}: no kernel of the trace is an instruction of {module.source}; dump the module in the run "
            "that is traced"
        )
    return found


def _busy_ns(events: Events) -> int:
    return Spans(events).total_ns
