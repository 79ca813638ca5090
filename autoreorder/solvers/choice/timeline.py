"""What the choice is made from, and what comes of it. Times are nanoseconds, sizes bytes, and places positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoreorder.model.problem import NONE, UNLIMITED
from autoreorder.model.vectors import Integers

TO_HOST, FROM_HOST = DIRECTIONS = (0, 1)


class Read(NamedTuple):
    """An asynchronous reader holds its operand from its start to its done."""

    first: int
    last: int


class Temporary(NamedTuple):
    """A temporary that may leave the device between its reads, or stay beyond the last of them."""

    size: int
    made: Read
    reads: tuple[Read, ...]  # in order, and only one for each reader
    work: int = NONE  # what can make it again
    may_offload: bool = False


class Recomputation(NamedTuple):
    """An instruction that may run again."""

    position: int
    cost: int  # added to a run of its sequence
    inputs: tuple[int, ...] = ()  # arrays; its other operands are there anyway, or too small to count
    latest: int = UNLIMITED  # the position that first overwrites an operand
    lead: int = 0  # how long before its reader it must start, if it is asynchronous
    tied: int = UNLIMITED  # the first position that follows it by a rule, so that itself cannot move past that


@dataclass(frozen=True, eq=False)
class Timeline:
    """One sequence in its present order. Clocks have an entry for the moment before each position, and for the end."""

    memory: Integers  # by position, without the temporaries of callees
    clock: Integers
    idle: tuple[Integers, Integers]  # for each direction of the host link, a clock that stands still while it is busy
    booked: tuple[Sequence[int], Sequence[int]] = ((), ())  # the readings at which each of those stands still
    calls: tuple[tuple[int, int], ...] = ()  # a position, and the timeline that it runs
    runs: int = 1  # in one step
    arrays: tuple[Temporary, ...] = ()
    works: tuple[Recomputation, ...] = ()

    def between_calls(self, position: int) -> tuple[int, int]:
        """The first and the last position to precede, if no call is to run between that and this one.

        What is in flight across a loop holds its memory for the whole loop.
        """
        earlier = (at + 1 for at, _ in self.calls if at < position)
        return max(earlier, default=0), min((at for at, _ in self.calls if at >= position), default=len(self.memory))

    def start_of(self, work: int, position: int) -> int:
        """Of a work whose result is to be there before this position."""
        early = int(np.searchsorted(self.clock, self.clock[position] - self.works[work].lead, "right")) - 1
        return min(max(early, self.between_calls(position)[0]), position)


class MemoryChange(NamedTuple):
    """So many bytes more are alive at the positions from `first` up to `stop`, which is not one of them."""

    timeline: int
    first: int
    stop: int
    size: int


class LinkLoad(NamedTuple):
    """A copy in each run of a timeline. It has to end within that run."""

    timeline: int
    direction: int
    size: int
    release: int = 0  # the first position before which it can start
    due: int | None = None  # the position before which it must be done


class Switch(NamedTuple):
    """A rewrite on offer, such as a stack in host memory. Of a part, only the spans that add bytes are whole."""

    spans: tuple[MemoryChange, ...] = ()
    time: int = 0  # added to the step; an expected gain is negative
    host_size: int = 0
    traffic: tuple[LinkLoad, ...] = ()
    excludes: tuple[tuple[int, int], ...] = ()  # a timeline and one of its arrays, which then stays as it is
    rivals: tuple[int, ...] = ()  # switches that cannot be taken with it
    parts: int = 1  # any number of them may be taken


class Link(NamedTuple):
    """One direction of the host link."""

    bytes_per_ns: float
    latency: int = 0

    def duration(self, size: int) -> int:
        return self.latency + round(size / self.bytes_per_ns)


@dataclass(frozen=True, eq=False)
class Question:
    """The least peak within `spare_time`; or, with a `memory_limit`, the least added time."""

    timelines: tuple[Timeline, ...]  # callees before their callers, the entry last
    links: tuple[Link, Link]
    switches: tuple[Switch, ...] = ()
    spare_time: int = UNLIMITED
    memory_limit: int | None = None
    spare_host_size: int = UNLIMITED
    duplex_efficiency: float = 1.0  # the share of each direction's rate that is left while both copy


class Return(NamedTuple):
    """Arrays come back to the device before `position`. The other places are also positions to precede."""

    timeline: int
    work: int  # NONE for an offload
    position: int
    start: int  # of the load, or of asynchronous work
    readers: tuple[tuple[int, int], ...]  # an array, and the first position that its reader had
    feeds: tuple[tuple[int, int], ...] = ()  # an array, and the number of the other return that reads it
    store: tuple[int, int] = (NONE, NONE)  # its start and its done
    is_move: bool = False  # nothing reads the original any more, so that itself runs here, and no clone


class Forecast(NamedTuple):
    """What the program expects of a choice, in the order that it was given."""

    peak: int
    added_time: int
