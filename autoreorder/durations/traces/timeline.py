"""One measured step as bars on lanes, for a page to draw."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.durations.traces.measurement import MeasuredStep
from autoreorder.durations.traces.steps import TraceLane, span_ns

LANE_NAMES = {TraceLane.KERNEL: "compute", TraceLane.COLLECTIVE: "network", TraceLane.SIDE: "side streams"}


class MeasuredBar(NamedTuple):
    lane: str  # one of LANE_NAMES
    begin: int  # in nanoseconds from the step's beginning
    end: int
    name: str  # the instruction's, or the kernel's if the module has none for it
    computation: str  # empty likewise


class MeasuredTimeline(NamedTuple):
    """The median step on its slowest GPU, with every iteration of its loops."""

    time: int
    bars: list[MeasuredBar]  # in the order of their begins


def measured_timeline(measured: MeasuredStep) -> MeasuredTimeline:
    events = sorted(measured.steps, key=lambda step: step.time_ns)[(len(measured.steps) - 1) // 2].slowest
    origin, bars = events[0].start_ns, []
    for event in events:
        role = measured.roles[event.name]
        computation, name = role.key or ("", event.name)
        bars.append(
            MeasuredBar(LANE_NAMES[role.lane], event.start_ns - origin, event.end_ns - origin, name, computation)
        )
    return MeasuredTimeline(span_ns(events), bars)
