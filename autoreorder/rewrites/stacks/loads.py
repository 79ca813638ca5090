"""Decides which readers of a stack share a window, and which copies cross the back edge of their loop."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.rewrites.stacks.slices import Rows
from autoreorder.rewrites.stacks.uses import Access, Stack, Visit

_LATE_SHARE = 4  # a store is worth delaying only if over a quarter of the body comes before it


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


def plan_loads(module: Module, events: list[Access | Visit], visit: Visit | None = None) -> list[Load]:
    """In the order of their first readers."""
    loads: list[Load] = []
    current: dict[Rows, Load] = {}  # readers of one slice share its window, until a write or a loop
    for event in events:
        if isinstance(event, Visit):
            loads, current = loads + plan_loads(module, event.events, event), {}
        elif event.is_write:
            loads, current = loads + [Load([event], visit)] * event.needs_load, {}
        elif event.rows in current:
            current[event.rows].readers.append(event)
        else:
            loads.append(current.setdefault(event.rows, Load([event], visit)))
    own = [each for each in loads if each.visit is visit]
    if visit and own and not any(each.is_write for each in visit.accesses) and may_grow(module, visit):
        own[0].prefetch = _prefetch(own[0], len(own) > 1)
    return loads


def late_writers(module: Module, stack: Stack) -> list[Access]:
    """The last writer of each loop that only writes, if much of the body may come before what it writes."""
    found = []
    for visit in stack.visits if not stack.is_parked else ():
        if visit.own and not any(each.needs_load or each.rereads for each in visit.accesses):
            writer = visit.own[-1]
            found += [writer] if writer.rows.stride and _comes_late(writer) and may_grow(module, visit) else []
    return found


def _comes_late(writer: Access) -> bool:
    """Whether its slice is made after an inner loop, or after a good share of the body's launches."""
    flow = flow_of(writer.computation)
    made = max(flow.position[name] for name in sources_of(writer))
    launches = [at for at, each in enumerate(flow.instructions) if not opcodes.launches_nothing(each)]
    earlier = [flow.instructions[at].opcode for at in launches if at <= made]
    return "while" in earlier or len(earlier) * _LATE_SHARE > len(launches)


def sources_of(writer: Access) -> tuple[str, ...]:
    """What must have run before its store. An async writer is a copy, which the store replaces."""
    others = (name for number, name in enumerate(writer.user.operands) if number != writer.number)
    return tuple(others) if opcodes.is_start(writer.user) else (writer.user.name,)


def may_grow(module: Module, visit: Visit) -> bool:
    """Whether the loop can carry a window or a second stack beside this one."""
    return len(visit.element) == 1 and has_plain_state(module, visit.home, visit.loop)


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
    """The cheapest form that leaves the copy half of the body to hide behind."""
    work = _work(load.readers[0].computation)
    total = max(work.values())
    if has_others or 2 * max(work[each.last.name] for each in load.readers) <= total:
        return Prefetch.IN_PLACE
    first = load.readers[0]
    earlier = work[first.user.name] - _bytes_written(first.computation, first.user)
    return None if 2 * earlier >= total else Prefetch.STAGED


def _work(body: Computation) -> dict[str, int]:
    """How much of the body is done after each instruction. Bytes written stand in for time."""
    return dict(zip(body.names, accumulate(_bytes_written(body, each) for each in body.instructions), strict=True))


def _bytes_written(body: Computation, instruction: Instruction) -> int:
    """An array that it hands on in the shape of an operand may be a stack, of which it writes little."""
    if opcodes.launches_nothing(instruction) or opcodes.is_start(instruction):
        return 0
    given = {each.shape.size_bytes for each in body.operands_of(instruction)}
    return sum(each.size_bytes for _, each in instruction.shape.leaves() if each.size_bytes not in given)
