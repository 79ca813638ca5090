"""The compiled loops of XLA's buffer assignment. `assignment.py` sorts for them, which keeps them quick to compile."""

from __future__ import annotations

import numpy as np

from autoreorder.model.compiled import compiled
from autoreorder.model.problem import NONE, UNLIMITED
from autoreorder.model.vectors import Integers

ALIGNMENT = 256  # XLA's kXlaAllocatedBufferAlignBytes

# Rows of the table that `fill_results` and `tick` get, with a column for each value.
START, END, BUFFER, SIZE, SPACE, OPERANDS_FROM, OPERANDS_TO, VICTIMS_FROM, VICTIMS_TO = range(9)
# Rows of the table of result allocations.
HEAD, ROOM, POOL, FREE_FROM, FREE_TO = range(5)
# Rows of the table of ranges: their ticks, their rank by birth, and the rank of the last range born before they end.
FIRST, LAST, RANK, LATEST_BORN = range(4)
# Rows of the table of ranges by birth. The second is the nearest earlier one that dies later.
DEATH, OUTLIVED_BY, FLOOR, TOP = range(4)
# Rows of the table of floors. The first three are in order of offset; PLACE has each number's place in that order.
OFFSET, NUMBER, FILLED_TO, PLACE, MARKS = range(5)


@compiled
def fill_results(
    values: Integers,
    bounds: Integers,
    turns: Integers,
    kinds: Integers,
    lists: Integers,
    allocations: Integers,
    following: Integers,
    home: Integers,
) -> None:
    """Gives each buffer in turn a `home` among the allocations of results, if one is free for all of its life.

    Buffer b has the values `bounds[b]` to `bounds[b + 1]`, in order of time. Its kind is 0 for a temporary, 1 for a
    result and 2 for a donated argument. `following` links the values of one allocation.
    """
    count = 0
    for turn in range(len(turns)):
        buffer = turns[turn]
        first, stop = bounds[buffer], bounds[buffer + 1]
        size, space, born, dead = values[SIZE, first], values[SPACE, first], values[START, first], values[END, stop - 1]
        found, reader, at = NONE, first, values[OPERANDS_FROM, first]
        newest = count - 1
        while found == NONE and kinds[buffer] != 2:
            # The allocations of its operands come first, and then all, from the newest.
            if reader < stop:
                if at == values[OPERANDS_TO, reader]:
                    reader += 1
                    at = values[OPERANDS_FROM, reader] if reader < stop else 0
                    continue
                tried = home[values[BUFFER, lists[at]]]
                at += 1
                if tried == NONE:
                    continue
            else:
                while newest >= 0 and (born < allocations[FREE_FROM, newest] or dead > allocations[FREE_TO, newest]):
                    newest -= 1
                if newest < 0:
                    break
                tried = newest
                newest -= 1
            is_free = allocations[POOL, tried] == space and allocations[ROOM, tried] >= size
            is_free = is_free and kinds[buffer] == 0  # two results both live to the end
            tenant = allocations[HEAD, tried]
            while is_free and tenant != NONE:
                for value in range(first, stop):
                    if values[START, value] > values[END, tenant] or values[START, tenant] > values[END, value]:
                        continue
                    victim, writer = tenant, value
                    if values[END, value] == values[START, tenant]:
                        victim, writer = value, tenant
                    may_overwrite = False
                    if values[END, victim] == values[START, writer]:
                        for listed in range(values[VICTIMS_FROM, writer], values[VICTIMS_TO, writer]):
                            may_overwrite |= lists[listed] == victim
                    is_free &= may_overwrite
                tenant = following[tenant]
            if is_free:
                found = tried
        if found == NONE and kinds[buffer] != 0:
            found = count
            count += 1
            allocations[HEAD, found], allocations[ROOM, found], allocations[POOL, found] = NONE, size, space
            allocations[FREE_FROM, found] = values[END, first] if kinds[buffer] == 2 else 0
            allocations[FREE_TO, found] = values[START, stop - 1]
        if found != NONE:
            home[buffer] = found
            for value in range(first, stop):
                following[value] = allocations[HEAD, found]
                allocations[HEAD, found] = value


@compiled
def tick(
    values: Integers,
    births: Integers,
    deaths: Integers,
    lists: Integers,
    is_alone: Integers,
    block: Integers,
    ticks: Integers,
) -> None:
    """The heap's own clock, which moves at every allocation and release. Fills in `ticks[FIRST]` and `ticks[LAST]`.

    `block` comes as each value's buffer. A value that overwrites a dying operand joins that operand's block.
    """
    now, released = 0, 0
    for turn in range(len(births) + 1):
        time = values[START, births[turn]] if turn < len(births) else UNLIMITED
        while released < len(deaths) and values[END, deaths[released]] < time:
            if ticks[LAST, deaths[released]] == NONE:
                ticks[LAST, deaths[released]] = now
                now += 1
            released += 1
        if turn == len(births):
            break
        value = births[turn]
        for listed in range(values[VICTIMS_FROM, value], values[VICTIMS_TO, value]):
            victim = lists[listed]
            if victim == NONE or not is_alone[value] or not is_alone[victim] or values[END, victim] != time:
                continue
            if ticks[FIRST, victim] != NONE and ticks[LAST, victim] == NONE:
                ticks[LAST, victim] = now
                now += 1
                block[value] = block[victim]
                break
        ticks[FIRST, value] = now
        now += 1


@compiled
def pack(
    ranges: Integers,
    bounds: Integers,
    sizes: Integers,
    turns: Integers,
    by_birth: Integers,
    floors: Integers,
    ceiling: int,
    give_up_at: int,
    offsets: Integers,
) -> None:
    """Gives each block in turn the smallest gap that is free in all its ranges, or NONE if none is under `ceiling`.

    Block b has the ranges `bounds[b]` to `bounds[b + 1]`. One that comes with an offset keeps it. The packing ends with
    the first block that reaches `give_up_at`.

    A floor is an offset at which something lies. For each block, the floors that hold a range beside it get a mark,
    and only those are visited. Unsigned indices spare numba's test for negative ones.
    """
    death, outlived_by, floor, top = by_birth[DEATH], by_birth[OUTLIVED_BY], by_birth[FLOOR], by_birth[TOP]
    offset, number, filled_to = floors[OFFSET], floors[NUMBER], floors[FILLED_TO]
    place, marks = floors[PLACE], floors[MARKS]
    for rank in range(len(death)):
        earlier = rank - 1
        while earlier >= 0 and death[earlier] <= death[rank]:
            earlier = outlived_by[earlier]
        outlived_by[rank] = earlier
    count = 0
    for turn in range(len(turns)):
        block = turns[turn]
        first, stop, size, best = bounds[block], bounds[block + 1], sizes[block], offsets[block]
        if best == NONE:
            for own in range(first, stop):
                rank, born = ranges[LATEST_BORN, own], ranges[FIRST, own]
                while rank >= 0:
                    other = np.uint64(rank)
                    rank = outlived_by[other] if death[other] < born else rank - 1
                    if death[other] >= born and top[other]:
                        at = place[np.uint64(floor[other])]
                        filled_to[np.uint64(at)] = max(filled_to[np.uint64(at)], top[other])
                        marks[np.uint64(at >> 5)] |= 1 << (at & 31)
            best_gap, free = UNLIMITED + 1, 0
            for word in range((count >> 5) + 1):
                bits, marks[word] = marks[word], 0
                while bits:
                    lowest = np.float64(bits & -bits).view(np.int64)  # its exponent is the number of that bit
                    marked, bits = np.uint64((word << 5) + (lowest >> 52) - 1023), bits & (bits - 1)
                    gap = offset[marked] - free
                    if (size <= gap) & (gap < best_gap):
                        best, best_gap = free, gap
                    free, filled_to[marked] = max(free, filled_to[marked]), 0
            if size <= ceiling - free < best_gap:
                best = free
            offsets[block] = best
        if best + size >= give_up_at:
            return
        if best == NONE:
            continue
        at, above = 0, count
        while at < above:
            middle = (at + above) >> 1
            at, above = (middle + 1, above) if offset[middle] < best else (at, middle)
        if at == count or offset[at] != best:
            for higher in range(count, at, -1):
                moved, to = np.uint64(higher - 1), np.uint64(higher)
                offset[to], number[to], place[np.uint64(number[moved])] = offset[moved], number[moved], higher
            offset[at], number[at], place[count] = best, count, at
            count += 1
        for own in range(first, stop):
            floor[ranges[RANK, own]] = number[at]
            top[ranges[RANK, own]] = best + (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
