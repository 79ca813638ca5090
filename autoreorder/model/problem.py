"""One sequence to be ordered. Time is in whole nanoseconds and memory in bytes, so that hosts agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Order = Integers  # the nodes, first to last
Records = NDArray[Any]
Rows = Integers  # lists of any lengths in one array that begins with their offsets: rows[rows[i] : rows[i + 1]]

NONE = -1
UNLIMITED = 1 << 62

# Roles. Plain integers, because compiled code reads them.
KERNEL = 0  # takes its duration on the main stream
START = 1  # queues a transfer of its duration on a side stream
DONE = 2  # makes the main stream wait for its partner's transfer
VIEW = 3  # launches nothing and holds no memory

NETWORK = 0  # the first side stream of collectives
MAX_LANES = 16  # a mesh has a few axes, and XLA at most five streams for them

EARLY, LATE = 1, 2  # for `hint` and `leaning`


class Slowdown(NamedTuple):
    """How many times as long a kernel and a collective take while they run together. `overlap.py` has the algebra."""

    kernel: float = 1.0
    collective: float = 1.0

    @property
    def scale(self) -> float:
        """The kernel work that hides a unit of the transfer."""
        return self.collective / self.kernel

    @property
    def saving(self) -> float:
        """The time saved by each unit of kernel work that runs beside the transfer."""
        return 1 + self.kernel / self.collective - self.kernel

    @property
    def pays(self) -> bool:
        return self.saving > 0


FREE = Slowdown()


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
    slowdown: Slowdown = FREE  # of a collective
    lane: int = NONE  # of a collective: its class by stream and ranks, if that keeps it apart from any other
    clashes: int = 0  # a bit for each lane that it may not be in flight with
    # The search keeps to more than `check` demands, so a bound must do without these: see `relaxation.py`.
    optional: tuple[int, ...] = ()  # among its predecessors
    is_excused: bool = False  # a collective that shares time in the input where it should not
    is_dealt: bool = False  # a collective whose stream may be another one after a reorder

    def clashes_with(self, other: Node) -> bool:
        return other.lane != NONE and bool(self.clashes >> other.lane & 1)

    def after(self, optional: Iterable[int]) -> Node:
        """With further predecessors, which `check` does not demand."""
        added = set(optional).difference(self.predecessors)
        return self._replace(
            predecessors=tuple(sorted({*self.predecessors, *added})), optional=(*self.optional, *added)
        )

    @property
    def runs_on_main_stream(self) -> bool:
        """Of a call. A loop that communicates is a start, since it holds the network, but is no transfer."""
        return self.stream == NONE or (self.blocks and self.partner == NONE)


class Buffer(NamedTuple):
    """Alive from its maker to the last of its users, both included."""

    size: int
    maker: int
    users: tuple[int, ...]  # never empty


@dataclass(frozen=True)
class Call:
    """A node that runs other problems. Their time is its duration, and their peak the size of `buffer`."""

    node: int
    buffer: int
    callees: tuple[int, ...]
    runs: tuple[int, ...]  # of each callee; a loop's are its condition and its body
    overhead: int = 0  # for which the host keeps the main stream idle
    is_choice: bool = False  # a conditional, priced by its slowest branch
    is_measured: bool = False  # the node's own duration stands

    def time(self, callee_times: Mapping[int, int]) -> int:
        times = [runs * callee_times[callee] for callee, runs in zip(self.callees, self.runs, strict=True)]
        return self.overhead + (max(times) if self.is_choice else sum(times))

    @property
    def trips(self) -> int:
        return self.runs[-1]

    def of_branch(self, callee: int) -> Call:
        """A conditional that always takes this branch."""
        return replace(self, callees=(callee,), runs=(1,), is_choice=False)


@dataclass(frozen=True)
class Phase:
    """So many runs of a problem, in which these sends and receives transfer nothing."""

    runs: int = 1
    skipped: tuple[int, ...] = ()


# A node as compiled code reads it: the fields of `Node` that it needs, and what follows from them.
_GIVEN = {
    **{"duration": np.int64, "stream": np.int32, "partner": np.int32, "group": np.int32, "clashes": np.int32},
    **dict.fromkeys(("role", "hint", "lane"), np.int8),
    **dict.fromkeys(("blocks", "communicates", "stays_async", "is_work", "exempt"), np.bool_),
}
_DERIVED = {
    "opens_window": np.bool_,  # a start, unless it is a synchronous one with no done. A send's may stay open to the end
    # A synchronous collective runs alone: no other's window may share time with its own. So does one whose window
    # holds no work, as XLA makes it synchronous. The check, the repair and the exact solvers all read these two.
    "runs_alone": np.bool_,
    "runs_alone_if_idle": np.bool_,
    "is_capped": np.bool_,  # it counts against `max_in_flight`
    "awaits": np.int32,  # a done's start, or NONE
    "awaited_by": np.int32,  # a start's done, or NONE
    "group_size": np.int32,
    "allocated": np.int64,
    "released": np.int64,  # the buffers that have no other user
}
_RECORD = np.dtype((np.record, np.dtype([*_GIVEN.items(), *_DERIVED.items()], align=True)))


class Arrays(NamedTuple):
    """A problem in the form that compiled code takes. The time to compile grows with the number of arrays."""

    nodes: Records
    predecessors: Rows
    successors: Rows
    shared_uses: Rows  # by node: its buffers that have several users
    buffer_size: Integers
    stream_count: int
    max_in_flight: int

    def __getattr__(self, field: str) -> NDArray[Any]:
        """One field of all nodes."""
        if field not in _GIVEN and field not in _DERIVED:
            raise AttributeError(field)
        return self.nodes[field]


@dataclass(frozen=True, eq=False)
class Problem:
    """Every predecessor has a lower number than its node, so 0, 1, 2 ... is a topological order."""

    nodes: tuple[Node, ...]
    buffers: tuple[Buffer, ...] = ()
    max_in_flight: int = UNLIMITED  # collectives between their start and their done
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
    def buffers_of(self) -> list[list[int]]:
        """By node, those that it makes or uses."""
        return _inverted(((maker, *users) for _, maker, users in self.buffers), len(self))

    @cached_property
    def durations(self) -> Integers:
        return integers(self.arrays.duration)

    @cached_property
    def arrays(self) -> Arrays:
        nodes = _records(self.nodes)
        allocated, released = [0] * len(self), [0] * len(self)
        for size, maker, users in self.buffers:
            allocated[maker] += size
            released[users[0]] += size if len(users) == 1 else 0
        nodes["allocated"], nodes["released"] = allocated, released
        shared = _inverted((users if len(users) > 1 else () for _, _, users in self.buffers), len(self))
        edges = _rows([node.predecessors for node in self.nodes]), _rows(self.successors)
        sizes = integers([buffer.size for buffer in self.buffers])
        return Arrays(
            nodes, *edges, _rows(shared), sizes, int(nodes["stream"].max(initial=NETWORK)) + 1, self.max_in_flight
        )

    @cached_property
    def collectives(self) -> list[int]:
        """The transfers on the network. A loop only holds it."""
        loops = {call.node for call in self.calls if self.nodes[call.node].runs_on_main_stream}
        return [i for i, node in enumerate(self.nodes) if node.communicates and i not in loops]

    @cached_property
    def slowdowns(self) -> Floats:
        found = np.ones((len(self), 2))
        for i in self.collectives:
            found[i] = self.nodes[i].slowdown
        return found

    @cached_property
    def is_contended(self) -> bool:
        return bool((self.slowdowns != 1).any())

    @cached_property
    def is_annotated(self) -> bool:
        return any(node.group != NONE or node.hint for node in self.nodes)

    @cached_property
    def has_lanes(self) -> bool:
        return any(node.clashes for node in self.nodes)

    @cached_property
    def is_restricted(self) -> bool:
        """Whether it has rules that `settle` cannot restore at no cost, so that a search has to keep them."""
        return self.is_annotated or self.max_in_flight != UNLIMITED or self.has_lanes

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
        return replace(self, nodes=tuple(nodes), buffers=buffers)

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


def _rows(rows: Sequence[Sequence[int]]) -> Rows:
    offsets = accumulate(map(len, rows), initial=len(rows) + 1)
    return np.fromiter(chain(offsets, *rows), np.int64)


def pairs(rows: Rows) -> tuple[Integers, Integers]:
    """Each value's row, and the values."""
    offsets = rows[: rows[0]]
    return np.repeat(identity(len(offsets) - 1), np.diff(offsets)), rows[rows[0] :]


def _records(given: Sequence[Node]) -> Records:
    nodes = np.zeros(len(given), _RECORD)
    for field, column in zip(Node._fields, zip(*given, strict=True), strict=True):
        if field in _GIVEN:
            nodes[field] = column
    role, partner, blocks, group = nodes["role"], nodes["partner"], nodes["blocks"], nodes["group"]
    is_collective = (role == START) & nodes["communicates"]
    nodes["opens_window"] = (role == START) & ((partner != NONE) | ~blocks)
    nodes["runs_alone"] = is_collective & ~nodes["exempt"] & blocks
    nodes["runs_alone_if_idle"] = is_collective & ~nodes["exempt"] & ~blocks & ~nodes["stays_async"] & ~nodes["is_work"]
    nodes["is_capped"] = is_collective & ~nodes["stays_async"]
    nodes["awaits"] = np.where(role == DONE, partner, NONE)
    nodes["awaited_by"] = np.where(role == START, partner, NONE)
    nodes["group_size"] = np.bincount(group + 1)[group + 1]
    return nodes
