"""The bytes that XLA:GPU allocates for temporaries, given when each instruction runs.

It follows `buffer_assignment.cc` and `heap_simulator.cc`; docs/memory.md has the rules. A value is one array from one
instruction, and a buffer is the values that must have one address.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoreorder.allocation import assignment_loops as loops
from autoreorder.allocation.assignment_loops import ALIGNMENT, BUFFER, END, FIRST, LAST, SIZE, SPACE, START
from autoreorder.model.lists import Lists
from autoreorder.model.problem import NONE, UNLIMITED
from autoreorder.model.vectors import Flags, Integers, identity, integers, positions, zeros

DEVICE_SPACE, COLLECTIVE_SPACE, HOST_SPACES = 0, 1, (5, 6)

_NEARLY_FULL_PERCENT = 98  # a step has many moments almost as full as its fullest, and all must go down
_NEGLIGIBLE_PARTS = 1000  # an array under one part in so many of the heap is not worth a move

# What a value makes of its buffer. The highest decides. The first three are `fill_results`'s kinds.
TEMPORARY, RESULT, DONATED, FIXED = range(4)  # FIXED: a constant, or an argument that is only read


class Births(NamedTuple):
    """What depends on whether the collective that makes a value is synchronous. Each is by value."""

    birth: Integers  # a point
    lead: Integers  # the ticks by which it is born before that point
    visit: Integers  # among buffers of one size, the lower is the first to look for room in a result
    number: Integers  # XLA's id, which breaks ties in the heap


@dataclass(frozen=True, eq=False)
class HloValues:
    """All that the allocation of a module depends on, other than its orders."""

    asynchronous: Births
    synchronous: Births
    size: Integers  # by value, as is all that follows
    is_async_only: Flags  # it is gone if its collective is synchronous
    pair: Integers  # the collective that makes it, or NONE
    buffer: Integers
    role: Integers
    space: Integers
    is_table: Flags  # a tuple's pointers
    uses: Lists  # the points until which it lives; never empty
    operands: Lists  # the values whose allocations it tries first
    victims: Lists  # the operands that it may overwrite if they die
    is_direct: Flags  # by victim: whether no view stands between the two
    in_place: Integers  # rows of (result, operand), which share a buffer while the result's pair is asynchronous
    has_reducers: bool  # whether some computation runs for each element; it decides which allocation is last
    hosts: tuple[int, ...]  # the roles of the buffers that take temporaries in while they are free

    @cached_property
    def floor_bytes(self) -> int:
        """What the heap holds in any order: the operands of one instruction that are too large for every result."""
        count, sizes = len(self.buffer), self.size * ~(self.is_async_only & (self.pair != NONE))
        role = zeros(count)
        np.maximum.at(role, self.buffer, self.role)
        largest = sizes[np.isin(role[self.buffer], self.hosts)].max(initial=0)
        is_bound = (role[self.buffer] == TEMPORARY) & (sizes > largest) & ~np.isin(self.space, HOST_SPACES)
        readers = self.operands.owners
        _, distinct = np.unique(readers * count + self.buffer[self.operands.values], return_index=True)
        read = zeros(count)
        np.add.at(read, readers[distinct], (sizes * is_bound)[self.operands.values[distinct]])
        return int(max(read.max(), (sizes * is_bound).max()))


class Footprint(NamedTuple):
    temporary_bytes: int  # XLA's `temp_size_in_bytes`
    host_bytes: int
    counted_bytes: int = 0  # what rematerialization counts, where it is still to run
    window_bytes: int = 0  # of the temporaries: the tuple tables that asynchronous collectives add


class Handle(NamedTuple):
    """A move that would take an array out of a crowded moment."""

    size: int
    point: int
    direction: int  # 1: its maker goes later; -1: its last user goes earlier


@dataclass(frozen=True, eq=False)
class Allocation:
    """The arrays are by value."""

    footprint: Footprint
    most_bytes: int  # the temporaries, or more if compiling the same order again would take more
    values: HloValues
    time: Integers  # by point
    birth: Integers
    start: Integers
    end: Integers  # the first tick at which it takes no room
    heap_bytes: Integers  # its size if it lies in a heap on the device, else 0
    top: Integers  # where it ends in its heap

    @cached_property
    def _filled(self) -> Integers:
        """By tick: the bytes in the heap."""
        change = zeros(int(self.end.max()) + 1)
        np.add.at(change, self.start, self.heap_bytes)
        np.subtract.at(change, self.end, self.heap_bytes)
        return np.cumsum(change)

    @cached_property
    def fullest_bytes(self) -> int:
        """What the heap would need if it were packed with no gaps."""
        return int(self._filled.max())

    @cached_property
    def overhang(self) -> Integers:
        """By value: how far the packing has pushed it above `fullest_bytes`."""
        return np.clip(self.top - self.fullest_bytes, 0, self.heap_bytes)

    def handles(self) -> Iterator[Handle]:
        """For the arrays at the heap's fullest moments, and at those where the packing has pushed one above them."""
        offsets, points = self.values.uses.offsets, self.values.uses.values
        pushed = self.overhang > self.fullest_bytes // _NEGLIGIBLE_PARTS
        fullest = np.flatnonzero(self._filled >= self.fullest_bytes * _NEARLY_FULL_PERCENT // 100)
        crowded = np.unique(np.concatenate((fullest, self.start[pushed], self.end[pushed] - 1)))
        is_there = np.searchsorted(crowded, self.start) < np.searchsorted(crowded, self.end)
        for value in np.flatnonzero(is_there & (self.heap_bytes > self.fullest_bytes // _NEGLIGIBLE_PARTS)).tolist():
            uses, size = points[offsets[value] : offsets[value + 1]], int(self.heap_bytes[value])
            yield Handle(size, int(self.birth[value]), 1)
            yield Handle(size, int(uses[self.time[uses].argmax()]), -1)


@dataclass(frozen=True)
class Limits:
    temporary_bytes: int = UNLIMITED
    counted_bytes: int = UNLIMITED  # over it XLA rematerializes, and no prediction holds
    may_be_slower: bool = True  # whether an order that fits may be slower than the input
    # An order whose temporaries, less their `window_bytes`, are within the first may pass the limit by the second.
    windowless_bytes: int = 0
    tolerance_bytes: int = 0

    def spare(self, allocation: Allocation) -> int:
        spare = self.temporary_bytes - allocation.most_bytes
        windowless_spare = self.windowless_bytes - allocation.most_bytes + allocation.footprint.window_bytes
        return max(spare, min(windowless_spare, spare + self.tolerance_bytes))

    def headroom(self, allocation: Allocation) -> int:
        """The bytes to the nearer limit."""
        counted = self.counted_bytes - allocation.footprint.counted_bytes
        return min(self.spare(allocation), counted)

    def excess(self, allocation: Allocation) -> int:
        """At most 0 if it fits. It is the temporaries that go on falling from there."""
        headroom = self.headroom(allocation)
        return -headroom if headroom < 0 else -self.spare(allocation)


class _Blocks(NamedTuple):
    """Values that lie at one offset. Block b has `ranges[:, bounds[b] : bounds[b + 1]]`, in order of time."""

    ranges: Integers
    bounds: Integers
    sizes: Integers


def allocate(values: HloValues, time: Integers, is_sync: Flags) -> Allocation:
    """`time` is by point, and `is_sync` by pair."""
    made_sync = np.append(is_sync, False)[values.pair]
    form = Births(*(np.where(made_sync, *both) for both in zip(values.synchronous, values.asynchronous, strict=True)))
    buffer = united(values.buffer, values.in_place[~made_sync[values.in_place[:, 0]]])
    start = time[form.birth] - form.lead
    end = values.uses.most(time, NONE)

    # From here on, values are numbered by buffer and then by time.
    old = np.lexsort((form.number, end, start, buffer))
    new, bounds = positions(old), _bounds(buffer[old])
    table = _table(values, old, bounds, start[old], end[old], (values.size * ~(made_sync & values.is_async_only))[old])
    role, number = _most(values.role[old], bounds), form.number[old]
    is_table = values.is_table[old[bounds[:-1]]]
    sizes = table[SIZE, bounds[:-1]]

    turns = np.lexsort((_least(number, bounds), _least(form.visit[old], bounds), role == TEMPORARY, -sizes))
    turns = turns[(np.isin(role, (TEMPORARY, *values.hosts)) & ~is_table & (sizes > 0))[turns]]
    home = np.full(len(role), NONE)
    lists = new[np.concatenate((values.victims.values, values.operands.values))]
    loops.fill_results(table, bounds, turns, role, lists, zeros(5, len(role)), zeros(len(old)), home)

    victims = values.victims.values
    is_direct = values.is_direct & ((values.pair[victims] == NONE) | made_sync[victims])
    in_heap = ((role == TEMPORARY) & ~is_table & (sizes > 0) & (home == NONE))[table[BUFFER]]
    heights, top = _heaps(table, np.where(is_direct, new[victims], NONE), number, in_heap)
    host_bytes = sum(heights.pop(space, 0) for space in HOST_SPACES)
    heap, tables = heights.pop(DEVICE_SPACE, 0), sizes * (is_table & (role == TEMPORARY))
    lasting = tables * (_most((values.size * ~(values.is_async_only & (values.pair != NONE)))[old], bounds) > 0)
    main, windowless = (_with_tables(heap, each, values.has_reducers) for each in (tables, lasting))
    device_bytes = main + sum(heights.values())
    heap_bytes = table[SIZE] * (in_heap & ~np.isin(table[SPACE], HOST_SPACES))
    by_value = (column[new] for column in (table[START], _stops(table, top), heap_bytes, top))
    footprint = Footprint(device_bytes, host_bytes, window_bytes=main - windowless)
    return Allocation(footprint, device_bytes, values, time, form.birth, *by_value)


def _stops(table: Integers, top: Integers) -> Integers:
    """The first tick at which each value takes no room: that of its last use, if its user takes over its place."""
    by_place = np.lexsort((table[END], table[START], top))
    earlier, later = by_place[:-1], by_place[1:]
    stop = table[END] + 1
    stop[earlier] -= (top[earlier] == top[later]) & (table[END, earlier] == table[START, later])
    return integers(stop)


def united(buffer: Integers, joined: Integers) -> Integers:
    """Each value's buffer, once those of each row of `joined` are one. The second of a row gives its number."""
    parent: dict[int, int] = {}

    def root(each: int) -> int:
        while each in parent:
            each = parent[each]
        return each

    for result, operand in buffer[joined].tolist():
        if root(result) != root(operand):
            parent[root(result)] = root(operand)
    label = identity(len(buffer))
    label[list(parent)] = [root(each) for each in parent]
    return label[buffer]


def _bounds(keys: Integers) -> Integers:
    """Of the runs of equal keys."""
    return np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1], [True])))


def _most(column: Integers, bounds: Integers) -> Integers:
    return integers(np.maximum.reduceat(column, bounds[:-1]))


def _least(column: Integers, bounds: Integers) -> Integers:
    return -_most(-column, bounds)


def _table(
    values: HloValues, old: Integers, bounds: Integers, start: Integers, end: Integers, size: Integers
) -> Integers:
    """In a buffer, each value ends where the next one starts, and hands it the rest of its life."""
    buffer = np.repeat(identity(len(bounds) - 1), np.diff(bounds))
    lift = buffer * (int(end.max()) + 1)
    end = np.maximum.accumulate(end + lift) - lift
    end[:-1] = np.where(buffer[:-1] == buffer[1:], np.minimum(end[:-1], start[1:]), end[:-1])
    size, space = _most(size, bounds)[buffer], _most(values.space[old], bounds)[buffer]
    operands, victims = values.operands.offsets + len(values.victims.values), values.victims.offsets
    return np.stack((start, end, buffer, size, space, operands[old], operands[old + 1], victims[old], victims[old + 1]))


def _heaps(table: Integers, victims: Integers, number: Integers, in_heap: Flags) -> tuple[dict[int, int], Integers]:
    """The height of each memory space's heap, and each value's top. Others first fill the collectives' gaps."""
    heights, top = {}, zeros(len(number))
    waiting = in_heap.copy()
    for space in np.unique(table[SPACE, in_heap])[::-1].tolist():
        members = np.flatnonzero(waiting & (table[SPACE] == space))
        if not len(members):
            continue
        heights[space], offsets = _packed(table, victims, number, members)
        top[members] = offsets + table[SIZE, members]
        if space == COLLECTIVE_SPACE:
            guests = np.flatnonzero(waiting & (table[SPACE] == DEVICE_SPACE))
            waiting[_fill_gaps(table, number, members, offsets, heights[space], guests)] = False
    return heights, top


def _packed(table: Integers, victims: Integers, number: Integers, members: Integers) -> tuple[int, Integers]:
    """The height and the members' offsets. XLA packs by size and by length of life, and keeps the lower."""
    births = members[np.lexsort((number[members], table[END, members], table[START, members]))]
    deaths = births[np.argsort(table[END, births], kind="stable")]
    is_alone = integers(np.bincount(table[BUFFER])[table[BUFFER]] == 1)
    block, ticks = table[BUFFER].copy(), np.full((2, len(number)), NONE)
    loops.tick(table, births, deaths, victims, is_alone, block, ticks)

    grouped = births[np.argsort(block[births], kind="stable")]
    bounds = _bounds(block[grouped])
    founders, sizes = grouped[bounds[:-1]], _most(table[SIZE, grouped], bounds)
    first_life = ticks[LAST, founders] - ticks[FIRST, founders]
    whole_life = _most(ticks[LAST, grouped], bounds) - ticks[FIRST, founders]
    blocks = _merged(_Blocks(ticks[:, grouped], bounds, sizes))
    best = _pack(blocks, np.lexsort((number[founders], -first_life, -sizes)))
    height = int((best + sizes).max())
    by_life = _pack(blocks, np.lexsort((number[founders], -sizes, -whole_life)), give_up_at=height)
    best = by_life if (by_life + sizes).max() < height else best
    return int((best + sizes).max()), best[np.searchsorted(block[founders], block[members])]


def _merged(blocks: _Blocks) -> _Blocks:
    """Joins the ranges of a block that leave no tick between them, so that the packing has fewer to look at."""
    (first, last), bounds, sizes = blocks
    is_new = np.concatenate(([True], first[1:] > last[:-1] + 1, [True]))
    is_new[bounds] = True
    kept = np.flatnonzero(is_new)
    return _Blocks(np.stack((first[kept[:-1]], _most(last, kept))), np.searchsorted(kept, bounds), sizes)


def _pack(
    blocks: _Blocks,
    turns: Integers,
    fixed: Integers | None = None,
    ceiling: int = UNLIMITED,
    give_up_at: int = UNLIMITED,
) -> Integers:
    """Each block's offset. Those of the first blocks may be `fixed`."""
    (first, last), offsets = blocks.ranges, np.full(len(turns), NONE)
    if fixed is not None:
        offsets[: len(fixed)] = fixed
    born = np.argsort(first, kind="stable")
    ranges = np.stack((first, last, positions(born), np.searchsorted(first[born], last, "right") - 1))
    by_birth = zeros(4, len(born))
    by_birth[loops.DEATH] = last[born]
    loops.pack(ranges, *blocks[1:], turns, by_birth, zeros(5, len(turns) + 1), ceiling, give_up_at, offsets)
    return offsets


def _fill_gaps(
    table: Integers, number: Integers, hosts: Integers, offsets: Integers, height: int, guests: Integers
) -> Integers:
    """The guests that find room between the hosts. This goes by instructions, not by the heap's ticks."""
    if not len(guests):
        return guests
    bounds, count = _bounds(table[BUFFER, guests]), len(hosts)
    sizes = table[SIZE, guests[bounds[:-1]]]
    ranges = table[[START, END]][:, np.append(hosts, guests)]
    blocks = _Blocks(ranges, np.append(identity(count), count + bounds), np.append(table[SIZE, hosts], sizes))
    turns = np.lexsort((_least(number[guests], bounds), -sizes))
    found = _pack(blocks, np.append(identity(count), count + turns), offsets, height)[count:]
    return integers(guests[np.repeat(found != NONE, np.diff(bounds))])


def _aligned(sizes: Integers) -> Integers:
    return -(-sizes // ALIGNMENT) * ALIGNMENT


def _with_tables(heap: int, tables: Integers, has_reducers: bool) -> int:
    """The heap and each table are laid end to end, and all but the last are padded.

    The heap is the last, unless reducers have allocations after it: moving those away brings the largest table there.
    """
    parts = np.append(tables, heap)
    last = heap if heap and not (has_reducers and tables.any()) else int(tables.max(initial=0))
    return int(_aligned(parts).sum()) - -last % ALIGNMENT
