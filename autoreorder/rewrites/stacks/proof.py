"""Proves that a stack can move: which slice each access takes is known, and none is read before it is written.

The fill is then dead, and each kernel sees through a window of one slice all that it saw in the stack.
"""

from __future__ import annotations

import re

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.scalars import MOST_TRIPS, Run, Scalars, Value
from autoreorder.hlo.syntax import integers
from autoreorder.rewrites.stacks.slices import CONFIG_KEY, Rows, configured_offset, counter_of, stacking
from autoreorder.rewrites.stacks.uses import UPDATE, Access, Slicing, Stack, Visit, require


def prove(module: Module, stack: Stack, scalars: Scalars) -> None:
    """Sets each access's rows, or raises `UnprovedError`."""
    require(not stack.fault, stack.fault)
    slicings = [each for access in stack.accesses for each in (access.slicing, *access.slicing.updates)]
    stackings = {stacking(each.whole, each.axis) for each in slicings}
    require(len(stackings) == 1, "it is sliced along several dimensions")
    _, pieces, count, _ = stackings.pop()
    require(pieces == 1 or not stack.is_parked, "it is needed whole, and its slices are not contiguous")
    runs = scalars.runs(stack.home)
    written = set(range(count) if stack.is_parked else ())
    latest: list[int] = []  # the slices written since the last loop
    for event in stack.events:
        if isinstance(event, Access):
            event.rows = _rows(event, [[run] for run in runs], scalars, count)
            _replay([event], 1, written, count)
            _check_missed_writes(event, latest)
            latest += [event.rows.first] if event.result is not None else []
            continue
        latest = []
        trips = _trips(module, event)
        for access in event.accesses:
            _check_missed_writes(access, latest)
            access.rows = _rows(access, [run.iterations.get(event.loop.name, []) for run in runs], scalars, count)
            counter = counter_of(event.loop)
            require(counter and not access.rows.stride % counter.step, f"the counter of {event.loop.name} is not known")
        _replay(event.accesses, trips, written, count)


def _trips(module: Module, visit: Visit) -> int:
    callers = sum(visit.loop.called[1] in each.called for c in opcodes.sequences(module) for each in c.callers)
    conditions = sum(visit.loop.called[0] in each.called for c in opcodes.sequences(module) for each in c.callers)
    require(callers == conditions == 1, f"{visit.loop.name} shares its body or its condition")
    trips = opcodes.trip_count(module, visit.loop) or 0
    require(trips or not visit.accesses, f"XLA does not know the trip count of {visit.loop.name}")
    require(trips <= MOST_TRIPS[0], f"{visit.loop.name} has more iterations than the limit of {MOST_TRIPS[0]:,}")
    return trips


def _check_missed_writes(access: Access, latest: list[int]) -> None:
    """A reader may have missed writes of other slices, since the last loop. It then takes the newest contents."""
    missed = access.missed_writes
    is_harmless = access.result is None and missed <= len(latest) and access.rows.first not in latest[-missed:]
    require(not missed or is_harmless, f"{access.user.name} needs its older contents")


def _replay(accesses: list[Access], trips: int, written: set[int], count: int) -> None:
    for iteration in range(trips):
        for access in accesses:
            row = access.rows.at(iteration, count)
            require(access.result is not None or row in written, f"{access.user.name} reads a slice of the fill")
            written.add(row)


def _rows(access: Access, runs: list[list[Run]], scalars: Scalars, count: int) -> Rows:
    """`runs` has the iterations of each run of the loop, or each run by itself outside one."""
    name = access.user.name
    found = {tuple(_row(access, run, k, scalars, count) for k, run in enumerate(iterations)) for iterations in runs}
    require(len(found) == 1 and all(found), f"the slice that {name} takes is not known before the step")
    taken = found.pop()
    rows = Rows(taken[0], taken[1] - taken[0] if taken[1:] else 0)
    require(all(rows.at(k, count) == row for k, row in enumerate(taken)), f"{name} does not step evenly through it")
    return rows


def _row(access: Access, run: Run, iteration: int, scalars: Scalars, count: int) -> int:
    user = access.user
    values = scalars.inside(access.fused, [run.values.get(name) for name in user.operands])
    row = _index(access.slicing, values, iteration, user, count)
    updated = {_index(each, values, iteration, user, count) for each in access.slicing.updates}
    require(row not in updated, f"{user.name} both reads and writes it")
    return row


def _index(slicing: Slicing, values: dict[str, Value], iteration: int, user: Instruction, count: int) -> int:
    """A kernel obeys the index and a memcpy the config, so the two must agree."""
    op, axis = slicing.op, slicing.axis
    if op.opcode == "pad":
        index: Value = next(iter(integers(op.attribute("padding").split("x")[axis])), None)
    elif op.opcode == "slice":
        index = next(map(int, re.findall(r"\[(\d{1,19}):", op.attribute("slice"))[axis:]), None)
    else:
        index = next(map(values.get, op.operands[1 + (op.opcode == UPDATE) + axis :]), None)
    require(isinstance(index, int), f"the slice that {user.name} takes is not known before the step")
    assert isinstance(index, int)
    row = Rows(index).at(0, count)
    if CONFIG_KEY in op.attribute_text:
        offset, size = configured_offset(op, iteration), slicing.whole.size_bytes // count
        agrees = offset is not None and min(max(offset, 0), (count - 1) * size) == row * size
        require(agrees, f"the index of {op.name} and its {CONFIG_KEY} do not name the same slice")
    return row
