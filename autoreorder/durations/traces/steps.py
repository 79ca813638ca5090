"""Cuts a trace into steps, and leaves out those that say nothing of a running job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import accumulate, pairwise
from statistics import median, median_high
from typing import NamedTuple

from autoreorder.durations.recording import TraceEvent, Track
from autoreorder.durations.table import Transfer

_WHOLE_SHARE = 0.98  # of the usual count of events, below which the trace began or ended inside a step
_STALLED = 1.5  # times the median step: it waited for the host, a checkpoint or a compilation

Events = Sequence[TraceEvent]


class TraceLane(Enum):
    KERNEL = auto()  # on the main stream
    COLLECTIVE = auto()
    SIDE = auto()  # other asynchronous work


class TraceRole(NamedTuple):
    """What a name in the trace stands for."""

    lane: TraceLane
    key: tuple[str, str] | None = None  # the names of its computation and instruction; None if the module lacks it
    runs: int = 0  # in a step
    position: int | None = None  # in the entry computation, if it is there
    transfer: Transfer | None = None


class TracedStep(NamedTuple):
    """One step, on each GPU of the trace."""

    ranks: list[Events]
    slowest: Events  # of the GPU that the others wait for

    @property
    def time_ns(self) -> float:
        return median(map(span_ns, self.ranks))


def span_ns(events: Events) -> int:
    return max(event.end_ns for event in events) - events[0].start_ns


def traced_steps(tracks: Sequence[Track], roles: Mapping[str, TraceRole]) -> tuple[list[TracedStep], int]:
    """The steady steps, and how many others there were. Events with no role are dropped."""
    by_rank = [own for track in tracks if (own := _whole(_split(track, roles)))]
    steps = [TracedStep(list(ranks), _slowest(ranks, roles)) for ranks in zip(*by_rank, strict=False)]
    if not steps:
        return [], 0
    times = [step.time_ns for step in steps]
    first = 1 if len(steps) > 1 and times[0] > max(times[1:]) else 0  # warm-up
    longest = _STALLED * median(times[first:])
    steady = [step for step, time in zip(steps[first:], times[first:], strict=True) if time <= longest]
    return steady, len(steps) - len(steady)


def _slowest(ranks: Sequence[Events], roles: Mapping[str, TraceRole]) -> Events:
    """It spends the least time in collectives, since it waits for no other."""

    def lead(events: Events) -> tuple[float, int]:
        return sum(each.busy_ns for each in events if roles[each.name].lane is TraceLane.COLLECTIVE), -span_ns(events)

    return min(ranks, key=lead)


def _whole(steps: list[Events]) -> list[Events]:
    if not steps:
        return []
    fewest = _WHOLE_SHARE * median_high(map(len, steps))
    return [step for at, step in enumerate(steps) if 0 < at < len(steps) - 1 or len(step) >= fewest]


def _split(track: Track, roles: Mapping[str, TraceRole]) -> list[Events]:
    parts = [events for part in track.parts if (events := [each for each in part if each.name in roles])]
    if track.is_split or not parts:
        return list(parts)
    (events,) = parts
    cuts = sorted({0, *_first_events(events, roles), len(events)})
    return [events[begin:end] for begin, end in pairwise(cuts)]


def _first_events(events: Events, roles: Mapping[str, TraceRole]) -> list[int]:
    """Where each step begins: in the longest pause between the entry computation's last kernel and its first."""
    kernels = {name for name, role in roles.items() if role.lane is TraceLane.KERNEL and role.position is not None}
    outermost = [at for at, each in enumerate(events) if each.name in kernels]
    if not outermost:
        return _first_iterations(events, roles)
    counts = Counter(events[at].name for at in outermost)
    # A trace of whole steps tells the first kernel itself, even if it was made with another order of the module.
    is_whole = len(set(counts.values())) == 1
    first = events[outermost[0]].name if is_whole else min(counts, key=lambda name: roles[name].position or 0)
    busy_until = list(accumulate((each.end_ns for each in events), max))
    return [
        max(range(previous + 1, at + 1), key=lambda cut: events[cut].start_ns - busy_until[cut - 1])
        for previous, at in pairwise(outermost)
        if events[at].name == first
    ]


def _first_iterations(events: Events, roles: Mapping[str, TraceRole]) -> list[int]:
    """For a module whose kernels are all in loops: its first instruction runs a known number of times in a step."""
    first = next((each.name for each in events if roles[each.name].runs), None)
    if first is None:
        return []
    return [at for at, each in enumerate(events) if each.name == first][:: roles[first].runs][1:]
