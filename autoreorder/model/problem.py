"""One sequence to be ordered. Time is in whole nanoseconds and memory in bytes, so that hosts agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Order = Integers  # the nodes, first to last

NONE = -1
UNLIMITED = 1 << 62

# Roles. Plain integers, because compiled code reads them.
KERNEL = 0  # takes its duration on the main stream
START = 1  # queues a transfer of its duration on a side stream
DONE = 2  # makes the main stream wait for its partner's transfer
VIEW = 3  # launches nothing and holds no memory

NETWORK = 0  # the side stream of collectives

EARLY, LATE = 1, 2  # for `hint` and `leaning`


class Node(NamedTuple):
    role: int = KERNEL
    duration: int = 0
    predecessors: tuple[int, ...] = ()
    stream: int = NONE  # of a start
    partner: int = NONE  # a start's done and a done's start; a start may have none
    blocks: bool = False  # a start that makes the main stream wait at once
    was_sync: bool = False  # a start that blocks in the input, and need not
    communicates: bool = False  # a start that uses the network, whatever stream it is on
    stays_async: bool = False  # a send or a recv
    is_work: bool = True  # XLA keeps a collective asynchronous only if its window holds some
    exempt: bool = False  # a start that cannot help sharing time with another collective
    group: int = NONE  # the members of a scheduling group admit no stranger between them
    hint: int = 0  # EARLY: right after its last predecessor; LATE: right before its first successor
    leaning: int = 0  # EARLY or LATE, among orders that are otherwise equal

    @property
    def runs_on_main_stream(self) -> bool:
        """Of a call. A loop that communicates is a start, since it holds the network, but is no transfer."""
        return self.stream == NONE or (self.blocks and self.partner == NONE)


class Buffer(NamedTuple):
    """Alive from its maker to the last of its users, both included."""

    size: int
    maker: int
    users: tuple[int, ...]  # never empty


class Carried(NamedTuple):
    """An array that a loop carries. It is empty from the last reader of its old value to the writer of the new one."""

    size: int
    writer: int
    readers: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """A node that runs other problems. Their time is its duration, and their peak the size of `buffer`."""

    node: int
    buffer: int
    callees: tuple[int, ...]
    trips: int = 1
    is_choice: bool = False  # a conditional, priced by its slowest branch
    is_measured: bool = False  # the node's own duration stands

    def time(self, callee_times: Mapping[int, int]) -> int:
        times = [callee_times[callee] for callee in self.callees]
        return self.trips * (max(times) if self.is_choice else sum(times))


@dataclass(frozen=True)
class Phase:
    """So many runs of a problem, in which these sends and receives transfer nothing."""

    runs: int = 1
    skipped: tuple[int, ...] = ()


class Ragged(NamedTuple):
    """Row i is `values[offsets[i] : offsets[i + 1]]`."""

    offsets: Integers
    values: Integers


class Arrays(NamedTuple):
    """A problem in the form that compiled code takes. The first fields are those of `Node`."""

    role: Integers
    duration: Integers
    stream: Integers
    partner: Integers
    blocks: Flags
    communicates: Flags
    stays_async: Flags
    is_work: Flags
    exempt: Flags
    group: Integers
    hint: Integers
    predecessors: Ragged
    successors: Ragged
    allocated: Integers  # by node
    released: Integers  # by node: the buffers that have no other user
    shared_uses: Ragged  # by node: its buffers that have several users
    buffer_size: Integers
    refilled: Integers  # by node: the carried arrays that it writes
    carried_reads: Ragged  # by node: the carried arrays whose old value it reads
    carried_size: Integers
    carried_allowance: int
    group_size: Integers
    stream_count: int
    max_in_flight: int


@dataclass(frozen=True, eq=False)
class Problem:
    """Every predecessor has a lower number than its node, so 0, 1, 2 ... is a topological order.

    Carried arrays are the caller's memory. Only where more than `carried_allowance` bytes of them are in use does the
    rest count here too; `step.guarded` says why.
    """

    nodes: tuple[Node, ...]
    buffers: tuple[Buffer, ...] = ()
    max_in_flight: int = UNLIMITED  # collectives between their start and their done
    carried: tuple[Carried, ...] = ()
    carried_allowance: int = UNLIMITED
    name: str = ""
    calls: tuple[Call, ...] = ()
    runs: int = 1  # in one step
    phases: tuple[Phase, ...] = (Phase(),)

    def __len__(self) -> int:
        return len(self.nodes)

    @cached_property
    def successors(self) -> list[list[int]]:
        return _inverted((node.predecessors for node in self.nodes), len(self))

    @cached_property
    def arrays(self) -> Arrays:
        columns = dict(zip(Node._fields, zip(*self.nodes, strict=True), strict=True))
        allocated, released = [0] * len(self), [0] * len(self)
        for size, maker, users in self.buffers:
            allocated[maker] += size
            released[users[0]] += size if len(users) == 1 else 0
        shared = _inverted((users if len(users) > 1 else () for _, _, users in self.buffers), len(self))
        carried = self.carried if self.carried_allowance != UNLIMITED else ()
        refilled = zeros(len(self))
        for size, writer, _ in carried:
            refilled[writer] += size
        group = integers(columns["group"])
        return Arrays(
            role=integers(columns["role"]),
            duration=integers(columns["duration"]),
            stream=integers(columns["stream"]),
            partner=integers(columns["partner"]),
            blocks=np.array(columns["blocks"], np.bool_),
            communicates=np.array(columns["communicates"], np.bool_),
            stays_async=np.array(columns["stays_async"], np.bool_),
            is_work=np.array(columns["is_work"], np.bool_),
            exempt=np.array(columns["exempt"], np.bool_),
            group=group,
            hint=integers(columns["hint"]),
            predecessors=_ragged(columns["predecessors"]),
            successors=_ragged(self.successors),
            allocated=integers(allocated),
            released=integers(released),
            shared_uses=_ragged(shared),
            buffer_size=integers([buffer.size for buffer in self.buffers]),
            refilled=refilled,
            carried_reads=_ragged(_inverted((array.readers for array in carried), len(self))),
            carried_size=integers([array.size for array in carried]),
            carried_allowance=self.carried_allowance,
            group_size=integers(np.bincount(group[group != NONE])),
            stream_count=max(max(columns["stream"]), NETWORK) + 1,
            max_in_flight=self.max_in_flight,
        )

    @cached_property
    def is_annotated(self) -> bool:
        return any(node.group != NONE or node.hint for node in self.nodes)

    def resolved(self, times: Mapping[int, int], peaks: Mapping[int, int]) -> list[Problem]:
        """The problem in each phase, given the time and the peak of every problem that it calls."""
        problem = self.with_durations({call.node: call.time(times) for call in self.calls if not call.is_measured})
        problem = problem.with_sizes({call.buffer: max(peaks[i] for i in call.callees) for call in self.calls})
        return [problem.with_durations(dict.fromkeys(phase.skipped, 0)) for phase in self.phases]

    def mean(self, by_phase: Sequence[int]) -> int:
        total = sum(phase.runs * value for phase, value in zip(self.phases, by_phase, strict=True))
        return total // sum(phase.runs for phase in self.phases)

    def with_nodes(self, changed: Mapping[int, Node]) -> Problem:
        return (
            replace(self, nodes=tuple(changed.get(i, node) for i, node in enumerate(self.nodes))) if changed else self
        )

    def with_durations(self, durations: Mapping[int, int]) -> Problem:
        changed = {i: ns for i, ns in durations.items() if self.nodes[i].duration != ns}
        return self.with_nodes({i: self.nodes[i]._replace(duration=ns) for i, ns in changed.items()})

    def renumbered(self, nodes: Iterable[Node], number: Mapping[int, int]) -> Problem:
        """The same memory and limits, on these nodes. `number` gives each old node's new number."""
        new = number.__getitem__
        buffers = tuple(Buffer(size, new(maker), tuple(map(new, users))) for size, maker, users in self.buffers)
        carried = tuple(Carried(size, new(writer), tuple(map(new, readers))) for size, writer, readers in self.carried)
        return replace(self, nodes=tuple(nodes), buffers=buffers, carried=carried)

    def with_sizes(self, sizes: Mapping[int, int]) -> Problem:
        if all(self.buffers[i].size == size for i, size in sizes.items()):
            return self
        return replace(self, buffers=tuple(b._replace(size=sizes.get(i, b.size)) for i, b in enumerate(self.buffers)))


def integers(values: Sequence[int] | NDArray[np.integer]) -> Integers:
    return np.array(values, np.int64)


def zeros(*shape: int) -> Integers:
    return np.zeros(shape, np.int64)


def identity(count: int) -> Order:
    return np.arange(count, dtype=np.int64)


def positions(order: Order) -> Integers:
    found = np.empty_like(order)
    found[order] = identity(len(order))
    return found


def _inverted(rows: Iterable[Iterable[int]], count: int) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(count)]
    for row, values in enumerate(rows):
        for value in values:
            found[value].append(row)
    return found


def _ragged(rows: Sequence[Sequence[int]]) -> Ragged:
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return Ragged(offsets, np.fromiter(chain.from_iterable(rows), np.int64, int(offsets[-1])))
