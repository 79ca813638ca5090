"""Follows a stack from its fill through views, loops and kernels, to find all that holds, writes or reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.custom_calls import is_allocation
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index, Shape
from autoreorder.hlo.syntax import integers
from autoreorder.rewrites.stacks.slices import Rows, minor_to_major

UPDATE = "dynamic-update-slice"
_FILLING = frozenset({"bitcast", "broadcast", "constant", "copy", "tuple"})


class UnprovedError(Exception):
    """Its message says why a stack is left alone."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnprovedError(reason)


class Slicing(NamedTuple):
    """An instruction of a fusion that takes or writes one whole slice."""

    op: Instruction
    whole: Shape  # the stack, as `op` sees it
    axis: int
    updates: tuple[Slicing, ...] = ()  # between the stack and a read; they exist inside the kernel only


@dataclass(eq=False)
class Access:
    """One slice that a kernel, or an async copy, reads or writes."""

    computation: Computation
    user: Instruction
    last: Instruction  # its done, or itself
    number: int | None  # of the operand; None for a fill that writes the first slice itself
    fused: Computation
    slicing: Slicing
    result: Index | None  # where a writer's result has the stack
    missed_writes: int = 0  # a reader of a copy of the stack does not see what was written since
    rereads: tuple[Slicing, ...] = ()  # of a writer that first reads what it overwrites, as `.at[i].add` does
    # These are set by the proof.
    rows: Rows = field(default=Rows(0))
    finds_fill: bool = False  # all that it rereads is the fill
    follows_write: bool = False  # the slice before its first one holds data when its loop begins

    @property
    def is_write(self) -> bool:
        return self.result is not None

    @property
    def needs_load(self) -> bool:
        return not self.is_write or (bool(self.rereads) and not self.finds_fill)


@dataclass(eq=False)
class Visit:
    """A loop that carries the stack."""

    home: Computation
    loop: Instruction
    element: Index  # of the loop's state
    events: list[Access | Visit] = field(default_factory=list)  # of its body, in order

    @property
    def own(self) -> list[Access]:
        return [each for each in self.events if isinstance(each, Access)]

    @property
    def accesses(self) -> list[Access]:
        return _accesses_in(self.events)

    @property
    def takers(self) -> list[Instruction]:
        """What takes the stack out of the state after the loop."""
        return [each for each in flow_of(self.home).users_of(self.loop.name) if (each.number,) == self.element]


@dataclass
class Stack:
    home: Computation
    fill: Instruction
    events: list[Access | Visit] = field(default_factory=list)  # of `home`, in order
    holders: list[tuple[str, str, Index]] = field(default_factory=list)  # views, loops and parameters, by computation
    copies: list[str] = field(default_factory=list)  # of the fill itself, which are fills of other arrays
    fault: str = ""  # the first use that is not understood
    is_parked: bool = False  # it is on the host for its one loop alone, and `fill` is whatever that loop is given
    keeps_fill: bool = False  # what it holds at first is copied to the host

    @property
    def visits(self) -> list[Visit]:
        """Each loop comes before those inside it."""
        return list(_visits_in(self.events))

    @property
    def accesses(self) -> list[Access]:
        return _accesses_in(self.events)


def _visits_in(events: list[Access | Visit]) -> Iterator[Visit]:
    for each in events:
        if isinstance(each, Visit):
            yield each
            yield from _visits_in(each.events)


def _accesses_in(events: list[Access | Visit]) -> list[Access]:
    return [each for event in events for each in (event.accesses if isinstance(event, Visit) else [event])]


def fused_computation(module: Module, user: Instruction) -> Computation | None:
    """Of a fusion, bare or in either spelling of an async start. Its parameters stand for the user's operands."""
    work = opcodes.wrapped(module, user)
    if work.opcode not in ("fusion", "fusion-start") or not work.called:
        return None
    if work is not user and work.operands != tuple(each.name for each in module.callees(user)[0].parameters):
        return None
    return module.computations[work.called[0]]


def copied_parameter(fused: Computation, update: Slicing) -> Instruction | None:
    """The parameter that an update writes into the stack as it is."""
    source = fused.by_name[update.op.operands[1]]
    while source.opcode == "bitcast" and source.operands:
        source = fused.by_name[source.operands[0]]
    is_alike = source.shape.element_type == update.whole.element_type and not source.shape.on_host
    return source if source.opcode == "parameter" and is_alike else None


def is_fill(module: Module, computation: Computation, instruction: Instruction) -> bool:
    """Whether it may only give an array its first contents: one number, nothing, or a copy; and one slice at most."""
    if instruction.shape.is_tuple or instruction.shape.on_host:
        return False
    if instruction.opcode == "copy" or is_allocation(instruction):
        return True
    # Equal fills share one fusion.
    maker = computation.by_name[instruction.operands[0]] if instruction.opcode == "get-tuple-element" else instruction
    if maker.opcode != "fusion":
        return False
    (fused,) = module.callees(maker)
    is_plain = fused.opcodes <= _FILLING and (maker is instruction or fused.root.opcode == "tuple")
    return is_plain or fused.root.opcode == "pad"


def filler_of(module: Module, computation: Computation, fill: Instruction) -> Instruction | None:
    """The constant that a fill repeats, if that is all it does."""
    element = None
    while fill.opcode in ("bitcast", "copy", "fusion", "get-tuple-element", "tuple") and not _retypes(
        computation, fill
    ):
        if fill.opcode == "fusion":
            computation = module.callees(fill)[0]
            fill = computation.root
        else:
            number = element if fill.opcode == "tuple" and element else 0
            element = fill.number if fill.opcode == "get-tuple-element" else None
            fill = computation.by_name[fill.operands[number]]
    source = computation.by_name[fill.operands[0]] if fill.opcode == "broadcast" else fill
    return source if source is not fill and source.opcode == "constant" and not source.shape.dimensions else None


def _retypes(computation: Computation, view: Instruction) -> bool:
    return view.opcode == "bitcast" and computation.operands_of(view)[0].shape.element_type != view.shape.element_type


def follow(module: Module, home: Computation, fill: Instruction) -> Stack:
    stack = Stack(home, fill)
    _Follower(module, stack).follow()
    return stack


def parked(home: Computation, loop: Instruction, element: int) -> Stack:
    """An array that is on the host during one loop, whose state must be a `tuple` instruction."""
    initial, visit = home.by_name[loop.operands[0]], Visit(home, loop, (element,))
    holders = [(home.name, each.name, visit.element) for each in (initial, loop)]
    return Stack(home, home.by_name[initial.operands[element]], [visit], holders, is_parked=True, keeps_fill=True)


def follow_in_loop(module: Module, home: Computation, loop: Instruction, element: int) -> Stack:
    stack = parked(home, loop, element)
    try:
        _Follower(module, stack).loop(stack.visits[0])
    except UnprovedError as error:
        stack.fault = stack.fault or str(error)
    return stack


_Held = dict[str, dict[Index, int]]  # where each instruction has the stack, and after how many writes


class _Follower:
    def __init__(self, module: Module, stack: Stack) -> None:
        self.module, self.stack = module, stack
        self.writes = 0

    def follow(self) -> None:
        home, fill = self.stack.home, self.stack.fill
        try:
            if fill.opcode == "fusion" and (fused := self.module.callees(fill)[0]).root.opcode == "pad":
                slicing = _slicing(fused, fused.root, fill)
                self.stack.events.append(Access(home, fill, fill, None, fused, slicing, ()))
                self.writes = 1
            elif fill.opcode == "get-tuple-element":
                twins = flow_of(home).users_of(fill.operands[0])
                is_alone = all(e.opcode == fill.opcode and (e is fill or e.number != fill.number) for e in twins)
                require(is_alone and home.root_name != fill.operands[0], "its fill has other users")
        except UnprovedError as error:
            self.stack.fault = str(error)
        held = self.sequence(home, {fill.name: {(): self.writes}}, self.stack.events)
        if home.root_name in held:
            self.stack.fault = self.stack.fault or f"it is a result of {home.name}"

    def sequence(self, computation: Computation, held: _Held, events: list[Access | Visit]) -> _Held:
        for user in computation.instructions:
            if held.keys().isdisjoint(user.operands):
                continue
            taken = [(n, index, w) for n, name in enumerate(user.operands) for index, w in held.get(name, {}).items()]
            if not taken:
                continue
            if user.opcode == "copy" and user.operands == (self.stack.fill.name,) and not self.writes:
                self.stack.copies.append(user.name)
                continue
            try:
                self.use(computation, user, taken, held, events)
            except UnprovedError as error:  # go on, to learn whether it is a stack at all
                self.stack.fault = self.stack.fault or str(error)
        return held

    def use(
        self,
        computation: Computation,
        user: Instruction,
        taken: list[tuple[int, Index, int]],
        held: _Held,
        events: list[Access | Visit],
    ) -> None:
        found = _viewed(computation, user, taken)
        if user.opcode == "while":
            require(len(taken) == 1, f"{user.name} carries it twice")
            require(taken[0][2] == self.writes, f"{user.name} needs its older contents")
            events.append(visit := Visit(computation, user, taken[0][1]))
            self.loop(visit)
            found = {visit.element: self.writes}
        if found:
            held[user.name] = found
            self.stack.holders += [(computation.name, user.name, index) for index in found]
        for number, index, writes in taken if found is None else ():
            require(not index, f"{user.name} takes all of it")
            for access in _accesses(self.module, computation, user, number):
                events.append(access)
                access.missed_writes = self.writes - writes
                if access.result is not None:
                    self.writes += 1
                    held.setdefault(access.last.name, {})[access.result] = self.writes

    def loop(self, visit: Visit) -> None:
        condition, body = self.module.callees(visit.loop)
        for callee in (condition, body):
            state = callee.parameters[0].name
            self.stack.holders.append((callee.name, state, visit.element))
            held = self.sequence(callee, {state: {visit.element: self.writes}}, visit.events)
            require(callee is body or not visit.events, f"the condition of {visit.loop.name} reads it")
        require(held.get(body.root_name) == {visit.element: self.writes}, f"{visit.loop.name} does not hand it on")


def _viewed(
    computation: Computation, user: Instruction, taken: list[tuple[int, Index, int]]
) -> dict[Index, int] | None:
    """Where a view has the stack. None if `user` is no view.

    A copy counts as one: the two differ only in slices that are written later, and the proof checks those.
    """
    if user.opcode == "tuple":
        return {(number, *index): writes for number, index, writes in taken}
    if user.opcode == "get-tuple-element":
        return {index[1:]: writes for _, index, writes in taken if index[0] == user.number}
    is_copy = user.opcode == "copy" and not user.shape.is_tuple and user.shape == computation.operands_of(user)[0].shape
    if is_copy or user.opcode in ("bitcast", "opt-barrier"):
        return {index: writes for _, index, writes in taken}
    return None


def _accesses(module: Module, computation: Computation, user: Instruction, number: int) -> list[Access]:
    fused = fused_computation(module, user)
    require(fused and number < len(fused.parameters), f"{user.name} takes all of it")
    assert fused
    last = opcodes.dones_by_start(computation)[user.name] if opcodes.is_start(user) else user
    require(last is user or last.operands == (user.name,), f"{user.name} is updated before its done")
    ends = list(_ends(fused, fused.parameters[number], user))
    reads = [
        _slicing(fused, op, user)._replace(updates=tuple(_slicing(fused, each, user) for each in updates))
        for op, updates, index in ends
        if index is None
    ]
    if len(reads) == len(ends):
        require(reads, f"{user.name} takes no slice of it")
        is_plain = user.opcode == "fusion" and "operand_aliasing" not in user.attribute_text
        is_single = len(reads) == 1 and not reads[0].updates  # so its operands keep their numbers
        require(is_plain or is_single, f"{user.name} takes several slices")
        # The updates are dropped. Arithmetic that went with them might change how XLA tiles the kernel's sums.
        is_copied = all(copied_parameter(fused, update) for each in reads for update in each.updates)
        require(is_copied, f"{user.name} both reads and writes it")
        return [Access(computation, user, last, number, fused, each, None) for each in reads]
    results = [(updates, index) for _, updates, index in ends if index is not None]
    updates, index = results[0]
    require(updates and len(results) == 1, f"{user.name} takes all of it")
    require(len(updates) == 1, f"{user.name} writes several slices")
    written = _slicing(fused, updates[0], user)
    is_alike = all(not each.updates and each[1:3] == written[1:3] for each in reads)
    require(not reads or (is_alike and user.opcode == "fusion"), f"{user.name} both reads and writes it")
    takers = flow_of(computation).users_of(last.name)
    is_unpacked = all(each.opcode == "get-tuple-element" for each in takers) and computation.root is not last
    require(not index or (is_unpacked and any(e.number == index[0] for e in takers)), f"{user.name} is passed on whole")
    return [Access(computation, user, last, number, fused, written, index, rereads=tuple(reads))]


def _ends(
    fused: Computation, start: Instruction, kernel: Instruction
) -> Iterator[tuple[Instruction, tuple[Instruction, ...], Index | None]]:
    """Where the stack ends inside a fusion: in a read, or in a result. Each comes with the updates on the way."""
    waiting: list[tuple[Instruction, tuple[Instruction, ...]]] = [(start, ())]
    for value, before in waiting:
        if value is fused.root:
            yield value, before, ()
        for user in flow_of(fused).users_of(value.name):
            if user is fused.root and user.opcode == "tuple":
                yield from ((value, before, (n,)) for n, name in enumerate(user.operands) if name == value.name)
                continue
            is_slicing = user.opcode in ("bitcast", "dynamic-slice", "slice", UPDATE)
            require(is_slicing and value.name not in user.operands[1:], f"{kernel.name} takes all of it")
            if user.opcode in ("dynamic-slice", "slice"):
                yield user, before, None
            else:
                waiting.append((user, (*before, user) if user.opcode == UPDATE else before))


def _slicing(fused: Computation, op: Instruction, kernel: Instruction) -> Slicing:
    operands = [each.shape for each in fused.operands_of(op)]
    whole = op.shape if op.opcode in ("pad", UPDATE) else operands[0]
    part = operands[0] if op.opcode == "pad" else operands[1] if op.opcode == UPDATE and operands[1:] else op.shape
    rank = len(whole.dimensions)
    is_plain = sorted(minor_to_major(whole)) == list(range(rank)) and not re.search(r"[:<?]", whole.text)
    require(is_plain, "its layout is tiled, packed or dynamic")
    cut = [axis for axis in range(rank) if whole.dimensions[axis : axis + 1] != part.dimensions[axis : axis + 1]]
    is_one = len(cut) == 1 and len(part.dimensions) == rank and part.dimensions[cut[0]] == 1
    if op.opcode == "pad":
        sides = [side.split("_") for side in op.attribute("padding").split("x")]
        is_one = is_one and len(sides) == rank and all(integers(" ".join(s[2:])) in ((), (0,)) for s in sides)
        is_one = is_one and "-" not in op.attribute("padding")
    require(is_one, f"{kernel.name} takes something other than one whole slice")
    return Slicing(op, whole, cut[0])
