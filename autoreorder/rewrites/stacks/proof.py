"""Proves that a stack can move: which slice each access takes is known, and none is read before it is written.

The fill is then dead, and each kernel sees through a window of one slice all that it saw in the stack.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.scalars import Affine, Scalar, evaluated, scalars_of
from autoreorder.hlo.syntax import integers
from autoreorder.rewrites.stacks.slices import CONFIG_KEY, Rows, configured_offsets, counter_of, stacking
from autoreorder.rewrites.stacks.uses import UPDATE, Access, Slicing, Stack, Visit, require

_LONGEST_PERIOD = 256  # rows, after which the writers' pattern repeats; it is the factor by which a loop was unrolled


def prove(module: Module, stack: Stack) -> None:
    """Sets each access's rows, or raises `UnprovedError`."""
    require(not stack.fault, stack.fault)
    slicings = [each for access in stack.accesses for each in (access.slicing, *access.slicing.updates)]
    stackings = {stacking(each.whole, each.axis) for each in slicings}
    require(len(stackings) == 1, "it is sliced along several dimensions")
    _, pieces, count, _ = stackings.pop()
    require(pieces == 1 or not stack.is_parked, "it is needed whole, and its slices are not contiguous")
    written = [Rows(0, 1, count, count)] if stack.is_parked else []
    latest: list[int] = []  # the slices written since the last loop
    for event in stack.events:
        if isinstance(event, Access):
            event.rows = _rows(module, event, 1, count)
            _check_missed_writes(event, latest)
            _check_reads([event], written)
            latest += [event.rows.first] if event.result is not None else []
            continue
        latest = []
        trips, counter = _trips(module, event), counter_of(event.loop)
        for access in event.accesses:
            _check_missed_writes(access, latest)
            access.rows = _rows(module, access, trips, count)
            require(counter and not access.rows.stride % counter.step, f"the counter of {event.loop.name} is not known")
        _check_reads(event.accesses, written)


def _trips(module: Module, visit: Visit) -> int:
    callers = [name for c in opcodes.sequences(module) for each in c.callers_but_fusions for name in each.called]
    is_own = all(callers.count(name) == 1 for name in visit.loop.called)
    require(is_own, f"{visit.loop.name} shares its body or its condition")
    trips = opcodes.trip_count(module, visit.loop) or 0
    require(trips or not visit.accesses, f"XLA does not know the trip count of {visit.loop.name}")
    return trips


def _check_missed_writes(access: Access, latest: list[int]) -> None:
    """A reader may have missed writes of other slices, since the last loop. It then takes the newest contents."""
    missed = access.missed_writes
    is_harmless = access.result is None and missed <= len(latest) and access.rows.first not in latest[-missed:]
    require(not missed or is_harmless, f"{access.user.name} needs its older contents")


def _check_reads(accesses: Sequence[Access], written: list[Rows]) -> None:
    """Of one loop's body, or of one access outside loops. Their writes are then added to `written`."""
    own = [each.rows for each in accesses if each.result is not None]
    passed = 0
    for access in accesses:
        if access.result is None:
            found = _finds_written(access, written, own, passed)
            require(all(found), f"{access.user.name} reads a slice of the fill")
        passed += access.result is not None
    written += own


def _finds_written(reader: Access, written: list[Rows], own: list[Rows], passed: int) -> Iterator[bool]:
    """Whether its slice has been written, in enough iterations to stand for all.

    Between the iterations in which it passes the end of a writer's rows, or passes a writer of its own loop, the answer
    repeats with the writers' period. The first `passed` of its own loop's writers stand before it in the body.
    """
    rows, writers = reader.rows, written + own
    period = math.lcm(*(each.stride or 1 for each in writers))
    require(period <= _LONGEST_PERIOD, f"what {reader.user.name} reads is not written in even steps")
    ends = {0, rows.total - 1, *(each.at(k) for each in writers for k in (0, each.trips - 1))}
    turns = {0, *((row - rows.first) // rows.stride for row in ends if rows.stride)}
    for each in own:
        turns.update(each.reaches(row) or 0 for row in (0, rows.total - 1))
        turns.add((each.first - rows.first) // (rows.stride - each.stride) if rows.stride != each.stride else 0)
    for iteration in {k for turn in turns for k in range(max(turn - 1, 0), min(turn + period + 3, rows.trips))}:
        row = rows.at(iteration)
        yield any(each.reaches(row) is not None for each in written) or any(
            (first := each.reaches(row)) is not None and first < iteration + (n < passed) for n, each in enumerate(own)
        )


def _rows(module: Module, access: Access, trips: int, count: int) -> Rows:
    outside = scalars_of(module).values[access.computation.name]
    values = evaluated(module, access.fused, [outside.get(name) for name in access.user.operands])
    rows = _index(access.slicing, values, access.user, trips, count)
    for update in access.slicing.updates:
        require(rows.avoids(_index(update, values, access.user, trips, count)), _both(access))
    return rows


def _both(access: Access) -> str:
    return f"{access.user.name} both reads and writes it"


def _index(slicing: Slicing, values: dict[str, Scalar], user: Instruction, trips: int, count: int) -> Rows:
    """A kernel obeys the index and a memcpy the config, so the two must agree."""
    op, axis = slicing.op, slicing.axis
    if op.opcode == "pad":
        index: Scalar | int = next(iter(integers(op.attribute("padding").split("x")[axis])), None)
    elif op.opcode == "slice":
        index = next(map(int, re.findall(r"\[(\d{1,19}):", op.attribute("slice"))[axis:]), None)
    else:
        index = next(map(values.get, op.operands[1 + (op.opcode == UPDATE) + axis :]), None)
    index = Affine(index, 0, index, index) if isinstance(index, int) else index
    unknown = f"the slice that {user.name} takes depends on data, or is not a multiple of its loop's counter"
    require(isinstance(index, Affine) and (trips > 1 or not index.stride), unknown)
    assert isinstance(index, Affine)
    rows = Rows(index.first, index.stride, trips, count)
    low, high = (min(max(each, 0), count - 1) for each in (index.low, index.high))
    rows = Rows(low, 0, trips, count) if low == high else rows
    require({low, high} == {rows.at(0), rows.at(trips - 1)}, f"{user.name} does not step evenly through it")
    if CONFIG_KEY in op.attribute_text:
        size, offsets = slicing.whole.size_bytes // count, configured_offsets(op, rows)
        agrees = offsets and all(min(max(at, 0), (count - 1) * size) == rows.at(k) * size for k, at in offsets.items())
        require(agrees, f"the index of {op.name} and its {CONFIG_KEY} do not name the same slice")
    return rows
