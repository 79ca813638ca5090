"""Decides which readers of a stack share a window, and which windows are loaded an iteration ahead."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.rewrites.stacks.slices import Rows
from autoreorder.rewrites.stacks.uses import Access, Stack, Visit


class Prefetch(Enum):
    """An async copy ends in the iteration in which it starts, so a slice needed early is carried by the loop."""

    IN_PLACE = auto()  # into the carried window, once its last reader has run
    STAGED = auto()  # into a window of its own, which is copied to the carried one at the end of the body


@dataclass
class Load:
    readers: list[Access]  # in order
    visit: Visit | None
    prefetch: Prefetch | None = None

    @property
    def rows(self) -> Rows:
        return self.readers[0].rows


def plan_loads(module: Module, stack: Stack) -> list[Load]:
    """In the order of their first readers."""
    loads: list[Load] = []
    outside: list[Access] = []
    for event in stack.events:
        if isinstance(event, Access):
            outside.append(event)
            continue
        inside = _grouped(event.accesses, event)
        is_only_read = inside and all(each.result is None for each in event.accesses)
        if is_only_read and len(event.element) == 1 and has_plain_state(module, stack.home, event.loop):
            inside[0].prefetch = _prefetch(inside[0], len(inside) > 1)
        loads += _grouped(outside, None) + inside
        outside = []
    return loads + _grouped(outside, None)


def _grouped(accesses: list[Access], visit: Visit | None) -> list[Load]:
    """Readers of one slice share its window until the stack is next written."""
    loads: list[Load] = []
    current: dict[Rows, Load] = {}
    for access in accesses:
        if access.result is not None:
            current = {}
            continue
        if access.rows not in current:
            current[access.rows] = Load([], visit)
            loads.append(current[access.rows])
        current[access.rows].readers.append(access)
    return loads


def has_plain_state(module: Module, home: Computation, loop: Instruction) -> bool:
    """Whether the loop's state can be changed: it is built in one place, and only ever taken apart."""
    condition, body = module.callees(loop)
    initial = home.by_name[loop.operands[0]]
    if not initial.opcode == body.root.opcode == "tuple":
        return False
    states = ((home, loop), (body, body.parameters[0]), (condition, condition.parameters[0]), (body, body.root))
    return (
        home.root is not loop
        and home.root is not initial
        and all(each is loop for each in home.instructions if initial.name in each.operands)
        and all(
            i.opcode == "get-tuple-element" for c, state in states for i in c.instructions if state.name in i.operands
        )
    )


def _prefetch(load: Load, has_others: bool) -> Prefetch | None:
    """The cheapest form that leaves the copy half of the body to hide behind. Bytes written stand in for time."""
    instructions = load.readers[0].computation.instructions
    sizes = (_bytes_written(load.readers[0].computation, each) for each in instructions)
    work = dict(zip(instructions, accumulate(sizes), strict=True))
    total = work[instructions[-1]]
    if has_others or 2 * max(work[each.last] for each in load.readers) <= total:
        return Prefetch.IN_PLACE
    earlier = instructions[instructions.index(load.readers[0].user) - 1]
    return None if 2 * work[earlier] >= total else Prefetch.STAGED


def _bytes_written(body: Computation, instruction: Instruction) -> int:
    """An array that it hands on in the shape of an operand may be a stack, of which it writes little."""
    if opcodes.launches_nothing(instruction) or opcodes.is_start(instruction):
        return 0
    given = {each.shape.size_bytes for each in body.operands_of(instruction)}
    return sum(each.size_bytes for _, each in instruction.shape.leaves() if each.size_bytes not in given)
