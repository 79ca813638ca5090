"""Proves that a stack can move: which slice each access takes is known, and none is read before it is written.

The fill is then dead, and each kernel sees through a window of one slice all that it saw in the stack.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.hlo.scalars import MAX_LISTED_TRIPS, Affine, Scalar, evaluated, in_iteration, scalars_of
from autoreorder.hlo.syntax import integers
from autoreorder.rewrites.stacks.slices import CONFIG_KEY, Rows, configured_offsets, counter_of, stacking
from autoreorder.rewrites.stacks.uses import UPDATE, Access, Slicing, Stack, Visit, filler_of, require

_LONGEST_PERIOD = 256  # rows, after which the writers' pattern repeats; it is the factor by which a loop was unrolled


def prove(module: Module, stack: Stack) -> None:
    """Sets each access's rows, or raises `UnprovedError`."""
    require(not stack.fault, stack.fault)
    slicings = [each for access in stack.accesses for each in (access.slicing, *access.slicing.updates)]
    stackings = {stacking(each.whole, each.axis) for each in slicings}
    require(len(stackings) == 1, "it is sliced along several dimensions")
    _, pieces, count, _ = stackings.pop()
    require(pieces == 1 or not stack.is_parked, "it is needed whole, and its slices are not contiguous")
    everything = Rows(0, 1, count, count)
    written = [everything] if stack.keeps_fill else []
    filler = filler_of(module, stack.home, stack.fill)
    has_filler = filler is not None and filler.shape.element_type == slicings[0].whole.element_type
    latest: list[int] = []  # the slices written since the last loop
    for event in stack.events:
        if isinstance(event, Access):
            event.rows = _rows(module, event, 1, count)
            _check_missed_writes(event, latest)
            _check_reads([event], written, has_filler)
            latest += [event.rows.first] if event.is_write else []
            continue
        latest = []
        is_written_inside = event.own != event.accesses and any(each.is_write for each in event.accesses)
        require(stack.keeps_fill or not is_written_inside, f"the loops inside {event.loop.name} write it")
        _check_loop(module, event, written, count, has_filler)
    if stack.is_parked and not stack.keeps_fill:
        require(all(_finds_written(everything, written, [], 0)), "a slice of the fill is needed after the loop")


def _check_loop(module: Module, visit: Visit, written: list[Rows], count: int, has_filler: bool) -> None:
    trips, counter = _trips(module, visit), counter_of(visit.loop)
    for access in visit.own:
        _check_missed_writes(access, [])
        access.rows = rows = _rows(module, access, trips, count)
        access.follows_write = any(each.reaches(rows.at(-1)) is not None for each in written)
        is_counted = not rows.stride or (counter and not rows.stride % counter.step)
        require(is_counted, f"the counter of {visit.loop.name} is not known")
    _check_reads(visit.own, written, has_filler)
    for inner in visit.events:
        if isinstance(inner, Visit):
            _check_loop(module, inner, written, count, has_filler)


def _trips(module: Module, visit: Visit) -> int:
    callers = [name for c in opcodes.sequences(module) for each in c.callers_but_fusions for name in each.called]
    is_own = all(callers.count(name) == 1 for name in visit.loop.called)
    require(is_own, f"{visit.loop.name} shares its body or its condition")
    trips = opcodes.trip_count(module, visit.loop) or 0
    require(trips or not visit.own, f"XLA does not know the trip count of {visit.loop.name}")
    return trips


def _check_missed_writes(access: Access, latest: list[int]) -> None:
    """A reader may have missed writes of other slices, since the last loop. It then takes the newest contents."""
    missed = access.missed_writes
    is_harmless = not access.is_write and missed <= len(latest) and access.rows.first not in latest[-missed:]
    require(not missed or is_harmless, f"{access.user.name} needs its older contents")


def _check_reads(accesses: Sequence[Access], written: list[Rows], has_filler: bool) -> None:
    """Of one loop's body, or of one access outside loops. Their writes are then added to `written`."""
    own = [each.rows for each in accesses if each.is_write]
    passed = 0
    for access in accesses:
        if access.rereads or not access.is_write:
            found = set(_finds_written(access.rows, written, own, passed))
            access.finds_fill = access.is_write and has_filler and found == {False}
            require(access.finds_fill or found == {True}, f"{access.user.name} reads a slice of the fill")
        passed += access.is_write
    written += own


def _finds_written(rows: Rows, written: list[Rows], own: list[Rows], passed: int) -> Iterator[bool]:
    """Whether a reader's slice has been written, in enough iterations to stand for all.

    Between the iterations in which it passes the end of a writer's rows, or passes a writer of its own loop, the answer
    repeats with the writers' period. The first `passed` of its own loop's writers stand before it in the body.
    """
    writers = written + own
    period = math.lcm(*(each.stride or 1 for each in writers))
    require(period <= _LONGEST_PERIOD, "its writers do not step evenly through it")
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
    rows = _rows_of(module, access, access.slicing, trips, count)
    skipped, reread = (
        [_rows_of(module, access, each, trips, count) for each in slicings]
        for slicings in (access.slicing.updates, access.rereads)
    )
    require(all(map(rows.avoids, skipped)) and set(reread) <= {rows}, f"{access.user.name} both reads and writes it")
    return rows


def _rows_of(module: Module, access: Access, slicing: Slicing, trips: int, count: int) -> Rows:
    """A kernel obeys the index and a memcpy the config, so the two must agree."""
    op, name = slicing.op, access.user.name
    unknown = f"the slice that {name} takes depends on data, or is not a multiple of its loop's counter"

    def row_in(iteration: int) -> int:
        index = _index(module, access, slicing, in_iteration(module, access.computation, iteration))
        require(index, unknown)
        assert index
        return Rows(index.first, total=count).at(0)

    rows = _by_form(_index(module, access, slicing, scalars_of(module).values[access.computation.name]), trips, count)
    if rows is None:
        require(1 < trips <= MAX_LISTED_TRIPS, unknown)
        first = row_in(0)
        rows = Rows(first, row_in(1) - first, trips, count)
        require(all(row_in(k) == rows.at(k) for k in range(2, trips)), f"{name} does not step evenly through it")
    if CONFIG_KEY in op.attribute_text:
        size, offsets = slicing.whole.size_bytes // count, configured_offsets(op, rows)
        agrees = offsets and all(min(max(at, 0), (count - 1) * size) == rows.at(k) * size for k, at in offsets.items())
        require(agrees, f"the index of {op.name} and its {CONFIG_KEY} do not name the same slice")
    return rows


def _by_form(index: Affine | None, trips: int, count: int) -> Rows | None:
    if index is None or (trips <= 1 and index.stride):
        return None
    low, high = (min(max(each, 0), count - 1) for each in (index.low, index.high))
    rows = Rows(low, 0, trips, count) if low == high else Rows(index.first, index.stride, trips, count)
    return rows if {low, high} == {rows.at(0), rows.at(trips - 1)} else None


def _index(module: Module, access: Access, slicing: Slicing, outside: dict[str, Scalar]) -> Affine | None:
    """`outside` has the scalars of the computation that launches the kernel."""
    op, axis = slicing.op, slicing.axis
    if op.opcode == "pad":
        index: Scalar | int = next(iter(integers(op.attribute("padding").split("x")[axis])), None)
    elif op.opcode == "slice":
        index = next(map(int, re.findall(r"\[(\d{1,19}):", op.attribute("slice"))[axis:]), None)
    else:
        values = evaluated(module, access.fused, [outside.get(name) for name in access.user.operands])
        index = next(map(values.get, op.operands[1 + (op.opcode == UPDATE) + axis :]), None)
    index = Affine(index, 0, index, index) if isinstance(index, int) else index
    return index if isinstance(index, Affine) else None
