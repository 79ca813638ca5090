"""One sequence to be ordered. Time is in whole nanoseconds and memory in bytes, so that hosts agree."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autoreorder.model.calls import Call, Carry, Phase
from autoreorder.model.lists import Lists
from autoreorder.model.vectors import Flags, Floats, Integers, identity, integers, zeros

Order = Integers  # the nodes, first to last
Records = NDArray[Any]
PackedLists = Integers  # `Lists.packed`: list i is rows[rows[i] : rows[i + 1]]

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


class Duplex(NamedTuple):
    """The streams of the host link's two directions, and how many times as long a copy takes while both copy."""

    to_host: int = NETWORK
    from_host: int = NETWORK
    factor: float = 1.0


NO_DUPLEX = Duplex()


class Node(NamedTuple):
    """One row of `Nodes`."""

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
    lane: int = NONE  # of a collective: its class by stream and ranks, if that keeps it apart from any other
    clashes: int = 0  # a bit for each lane that it may not be in flight with
    # The search keeps to more than `check` demands, so a bound must do without these two and `optional`.
    is_excused: bool = False  # a collective that shares time in the input where it should not
    is_dealt: bool = False  # a collective whose stream may be another one after a reorder
    slowdown: Slowdown = FREE  # of a collective
    optional: tuple[int, ...] = ()  # among its predecessors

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
# All of a node but its edges, in the order of `Node`'s fields.
_TYPES = _GIVEN | {"leaning": np.int8, "slowdown": [(name, np.float64) for name in Slowdown._fields]}
_ROW = np.dtype(
    [(name, _TYPES.get(name, np.bool_)) for name in Node._fields if name not in ("predecessors", "optional")]
)


class Nodes:
    """All nodes of a problem. `table` has a column for each plain field, and a `Node` is made when one is asked for."""

    def __init__(self, table: Records, predecessors: Lists, optional: Mapping[int, tuple[int, ...]]) -> None:
        self.table, self.predecessors, self.optional = table, predecessors, optional
        self._made: dict[int, Node] = {}

    @classmethod
    def of(cls, nodes: Iterable[Node]) -> Nodes:
        nodes = list(nodes)
        optional = {i: node.optional for i, node in enumerate(nodes) if node.optional}
        return cls(table_of(nodes), Lists.of([node.predecessors for node in nodes]), optional)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, i: int) -> Node:
        if i not in self._made:
            self._made[i] = self._node(i, self.table[i].item(), self.predecessors[i % len(self)])
        return self._made[i]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._all)

    @cached_property
    def _all(self) -> list[Node]:
        return list(map(self._node, range(len(self)), self.table.tolist(), self.predecessors.tuples))

    def _node(self, i: int, row: Any, predecessors: tuple[int, ...]) -> Node:
        return Node._make((*row[:2], predecessors, *row[2:-1], Slowdown(*row[-1]), self.optional.get(i, ())))


def table_of(nodes: Iterable[Node]) -> Records:
    return np.array([(*node[:2], *node[3:-1]) for node in nodes], _ROW)


@dataclass(frozen=True, eq=False)
class Buffers:
    """All buffers of a problem."""

    size: Integers
    maker: Integers
    users: Lists

    @classmethod
    def of(cls, buffers: Iterable[Buffer]) -> Buffers:
        sizes, makers, users = list(zip(*buffers, strict=True)) or [()] * 3
        return cls(integers(sizes), integers(makers), Lists.of(users))

    def __len__(self) -> int:
        return len(self.size)

    def __getitem__(self, i: int) -> Buffer:
        return Buffer(int(self.size[i]), int(self.maker[i]), self.users[i % len(self)])

    def __iter__(self) -> Iterator[Buffer]:
        return map(Buffer, self.size.tolist(), self.maker.tolist(), self.users.tuples)

    def renumbered(self, number: Integers) -> Buffers:
        """`number` has each node's new number."""
        return Buffers(self.size, number[self.maker], Lists(self.users.offsets, number[self.users.values]))


class Arrays(NamedTuple):
    """A problem in the form that compiled code takes. The time to compile grows with the number of arrays."""

    nodes: Records
    predecessors: PackedLists
    successors: PackedLists
    shared_uses: PackedLists  # by node: its buffers that have several users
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

    nodes: Nodes
    buffers: Buffers = Buffers(np.zeros(0, np.int64), np.zeros(0, np.int64), Lists.of(()))
    max_in_flight: int = UNLIMITED  # collectives between their start and their done
    name: str = ""
    calls: tuple[Call, ...] = ()
    runs: int = 1  # in one step
    phases: tuple[Phase, ...] = (Phase(),)
    duplex: Duplex = NO_DUPLEX
    carries: tuple[Carry, ...] = ()  # of a loop's body

    def __post_init__(self) -> None:
        """A problem that is written by hand may give its nodes and buffers one by one."""
        for name, kind in (("nodes", Nodes), ("buffers", Buffers)):
            if not isinstance(given := getattr(self, name), kind):
                object.__setattr__(self, name, kind.of(given))

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def table(self) -> Records:
        return self.nodes.table

    @property
    def predecessors(self) -> list[tuple[int, ...]]:
        return self.nodes.predecessors.tuples

    @property
    def successors(self) -> list[tuple[int, ...]]:
        return self.nodes.predecessors.transposed.tuples

    @cached_property
    def buffers_of(self) -> Lists:
        """By node, those that it makes or uses."""
        makers, users = self.buffers.maker, self.buffers.users
        return Lists.of_distinct(
            np.append(makers, users.values), np.append(identity(len(makers)), users.owners), len(self)
        )

    @cached_property
    def durations(self) -> Integers:
        return integers(self.table["duration"])

    @cached_property
    def key(self) -> bytes:
        """Equal for problems with the same nodes and buffers."""
        edges, buffers = self.nodes.predecessors, self.buffers
        parts = self.table, edges.packed, buffers.size, buffers.maker, buffers.users.packed
        return hashlib.blake2b(b"".join(part.tobytes() for part in parts) + repr(self.nodes.optional).encode()).digest()

    @cached_property
    def arrays(self) -> Arrays:
        nodes, edges, buffers = _records(self.table), self.nodes.predecessors, self.buffers
        users, is_shared = buffers.users, buffers.users.lengths[buffers.users.owners] > 1
        allocated, released = zeros(2, len(self))
        np.add.at(allocated, buffers.maker, buffers.size)
        np.add.at(released, users.values[~is_shared], buffers.size[users.owners[~is_shared]])
        nodes["allocated"], nodes["released"] = allocated, released
        shared = Lists.of_pairs(users.values[is_shared], users.owners[is_shared], len(self))
        streams = int(nodes["stream"].max(initial=NETWORK)) + 1
        return Arrays(
            nodes, edges.packed, edges.transposed.packed, shared.packed, buffers.size, streams, self.max_in_flight
        )

    @cached_property
    def collectives(self) -> list[int]:
        """The transfers on the network. A loop only holds it."""
        loops = {call.node for call in self.calls if self.nodes[call.node].runs_on_main_stream}
        return [i for i in np.flatnonzero(self.table["communicates"]).tolist() if i not in loops]

    @cached_property
    def slowdowns(self) -> Floats:
        found = np.ones((len(self), 2))
        for column, name in enumerate(Slowdown._fields):
            found[self.collectives, column] = self.table["slowdown"][name][self.collectives]
        return found

    @cached_property
    def is_contended(self) -> bool:
        return self.duplex.factor != 1 or bool((self.slowdowns != 1).any())

    @cached_property
    def is_annotated(self) -> bool:
        return bool((self.table["group"] != NONE).any() or self.table["hint"].any())

    @cached_property
    def has_lanes(self) -> bool:
        return bool(self.table["clashes"].any())

    @cached_property
    def is_restricted(self) -> bool:
        """Whether it has rules that `settle` cannot restore at no cost, so that a search has to keep them."""
        return self.is_annotated or self.max_in_flight != UNLIMITED or self.has_lanes

    def resolved(self, times: Mapping[int, int], peaks: Mapping[int, int]) -> list[Problem]:
        """The problem in each phase, given the time and the peak of every problem that it calls."""
        problem = self.with_durations({call.node: call.time(times) for call in self.calls if not call.is_measured})
        sizes = {call.buffer: max(peaks[i] for i in call.callees) - call.lent for call in self.calls}
        problem = problem.with_sizes({buffer: max(size, 0) for buffer, size in sizes.items()})
        return [problem.with_durations(dict.fromkeys(phase.skipped, 0)) for phase in self.phases]

    def mean(self, by_phase: Sequence[int]) -> int:
        total = sum(phase.runs * value for phase, value in zip(self.phases, by_phase, strict=True))
        return total // sum(phase.runs for phase in self.phases)

    def with_fields(self, at: Sequence[int] | Integers | Flags, **fields: Any) -> Problem:
        """The nodes `at` get these values, each one for all or one for each. The same problem if nothing changes."""
        table = self.table.copy()
        for name, values in fields.items():
            table[name][at] = values
        if table.tobytes() == self.table.tobytes():
            return self
        return replace(self, nodes=Nodes(table, self.nodes.predecessors, self.nodes.optional))

    def with_nodes(self, changed: Mapping[int, Node]) -> Problem:
        if not changed:
            return self
        table, edges = self.table.copy(), self.nodes.predecessors
        table[list(changed)] = table_of(changed.values())
        edges = edges.with_lists({i: node.predecessors for i, node in changed.items()})
        optional = {**self.nodes.optional, **{i: node.optional for i, node in changed.items()}}
        return replace(self, nodes=Nodes(table, edges, {i: each for i, each in optional.items() if each}))

    def with_durations(self, durations: Mapping[int, int]) -> Problem:
        return self.with_fields(list(durations), duration=list(durations.values())) if durations else self

    def with_sizes(self, sizes: Mapping[int, int]) -> Problem:
        if all(self.buffers.size[i] == size for i, size in sizes.items()):
            return self
        column = self.buffers.size.copy()
        column[list(sizes)] = list(sizes.values())
        return replace(self, buffers=replace(self.buffers, size=column))


def pairs(rows: PackedLists) -> tuple[Integers, Integers]:
    """Each value's row, and the values."""
    offsets = rows[: rows[0]]
    return np.repeat(identity(len(offsets) - 1), np.diff(offsets)), rows[rows[0] :]


def _records(table: Records) -> Records:
    nodes = np.zeros(len(table), _RECORD)
    for field in _GIVEN:
        nodes[field] = table[field]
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
