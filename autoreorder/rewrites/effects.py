"""What a rewrite is expected to do to memory, time and the host link, and what it may ask of the order to say so.

Times are nanoseconds. A position is a place in the present order of a sequence, in which views have none, and a start
and its done have one each.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from autoreorder.hlo.module import Computation
    from autoreorder.hlo.shapes import Index


class Span(NamedTuple):
    """So many bytes more are alive at the positions from `first` up to `stop`, which is not one of them."""

    computation: str
    first: int
    stop: int
    size_bytes: int  # negative for those that are freed


class Traffic(NamedTuple):
    """A copy over the host link in each run of a sequence. What does not fit between its ends lengthens the run."""

    computation: str
    to_host: bool
    size_bytes: int
    release: int = 0  # it starts no earlier than just before this position
    due: int | None = None  # it is done before this position; None: before the end


class Effect(NamedTuple):
    """Of a candidate taken whole. For a part of one, all shrinks in proportion but the spans that add bytes.

    It is only a forecast: the rewritten module is lowered, ordered and allocated before it counts.
    """

    spans: tuple[Span, ...] = ()
    time: int = 0  # added to the step, beside what `traffic` adds; an expected gain is negative
    host_bytes: int = 0
    traffic: tuple[Traffic, ...] = ()
    holds: tuple[str, ...] = ()  # instructions of its sequence whose arrays no other rewrite may move
    cost: int = 0  # for reports: how long its new work takes in a step, hidden or not
    replaces: tuple[tuple[str, str], ...] = ()  # by computation and name: all kernels that it may make needless


class OrderedSequence(Protocol):
    @property
    def computation(self) -> Computation: ...

    @property
    def runs(self) -> int:
        """In one step."""

    @property
    def calls(self) -> list[int]:
        """The positions of its loops, calls and conditionals, in order."""

    @property
    def exposed_share(self) -> float:
        """Of the time of its collectives, the share in which the main stream waits."""

    def __len__(self) -> int: ...

    def span(self, name: str) -> tuple[int, int]:
        """The first and the last position of an instruction that is no view; of a start, from there to its done."""

    def time_at(self, position: int) -> int:
        """When the main stream reaches a position of one run; `len(self)` is the end."""

    def after(self, position: int, duration: int) -> int:
        """The position that the main stream has reached so much later, or earlier."""

    def earliest_after(self, names: Iterable[str]) -> int:
        """The position that the main stream would have reached, had it run only these and what they depend on."""

    def duration(self, name: str) -> int:
        """Of a kernel, or of the transfer that an instruction starts, in one run."""

    def wait(self, name: str) -> int:
        """How long the main stream stands idle for a collective or a copy, given by its start, in one run."""

    def lives(self, name: str) -> dict[Index, Span]:
        """The temporaries in an instruction's result, by their place in its shape, each from its making to its end."""


class OrderedStep(Protocol):
    @property
    def launch_time(self) -> int:
        """Of one collective."""

    def __getitem__(self, computation: str) -> OrderedSequence: ...

    def copy_time(self, size_bytes: int, to_host: bool) -> int:
        """Over a host link that does nothing else."""
