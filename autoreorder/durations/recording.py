"""What a profile or a trace says of one program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple


class TraceEvent(NamedTuple):
    """One run of an instruction on one GPU."""

    start_ns: int
    end_ns: int
    name: str
    busy_ns: float  # its kernels' times, without the gaps between them


class Track(NamedTuple):
    """One GPU's events, by its own clock and in its order."""

    parts: tuple[tuple[TraceEvent, ...], ...]
    is_split: bool  # whether each part is a step; otherwise there is one, and only the module tells where steps begin


@dataclass(frozen=True, repr=False)
class Recording:
    """The durations of one program, by instruction name."""

    owner: str  # a module's name in a trace, a fingerprint in a PGLE profile; empty if it does not say
    costs_us: Mapping[str, float]
    starts: Mapping[str, str] = field(default_factory=dict)  # the async start around each inner instruction
    tracks: tuple[Track, ...] = ()  # of a trace with timestamps
    program_id: str = ""  # XLA's number for the module, in a trace
    is_in_place: bool = False  # whether the times were taken in a running step, beside whatever overlapped them


def after_warm_up(tracks: Iterable[Track]) -> Iterator[TraceEvent]:
    """Without each GPU's first step, where it is known to have several."""
    return (event for track in tracks for step in track.parts[1:] or track.parts for event in step)


def mean_costs_us(events: Iterable[TraceEvent]) -> dict[str, float]:
    times_ns = defaultdict(list)
    for event in events:
        times_ns[event.name].append(event.busy_ns)
    return {name: fmean(times) / 1000 for name, times in times_ns.items()}
