"""Finds the storage behind every array of a sequence, and who reads and writes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from autoreorder.hlo import opcodes, workspaces
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index, Shape
from autoreorder.lowering.aliasing import Sharing, Slot, forced_sharing, is_optionally_in_place


class Touch(NamedTuple):
    """An async operation touches its storage from its start to its done."""

    first: Instruction
    last: Instruction
    writes: bool


@dataclass(eq=False, slots=True)
class Storage:
    maker: Instruction
    shape: Shape
    size: int  # on the device
    is_temporary: bool  # neither an argument, a constant nor a result of its sequence
    touches: list[Touch] = field(default_factory=list)
    homes: tuple[Storage, ...] = ()  # the arguments that this result overwrites
    alias_of: Storage | None = None  # another array at the same address

    @property
    def place(self) -> Storage:
        """The one array that stands for all at this address."""
        found = self
        while found.alias_of:
            found = found.alias_of
        return found

    def share_address_with(self, other: Storage) -> None:
        if self.place is not other.place:
            self.place.alias_of = other.place


Value: TypeAlias = "Storage | tuple[Value, ...]"


@dataclass(eq=False)
class Storages:
    """Of one sequence. `returned` and `written` are what a caller needs to know."""

    all: list[Storage] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    arguments: dict[Slot, Storage] = field(default_factory=dict)
    results: dict[Index, Storage] = field(default_factory=dict)
    returned: Sharing = field(default_factory=dict)  # results that are arguments
    written: set[Slot] = field(default_factory=set)  # arguments that it updates in place
    # All-reduces that XLA may run in place and need not. Those whose operand is read later it cannot.
    may_overwrite: set[Instruction] = field(default_factory=set)
    read_later: set[Instruction] = field(default_factory=set)

    def split_in_place(self) -> set[Instruction]:
        """Only an all-reduce that XLA itself made synchronous is known to have been given its operand to overwrite.

        Since then, rematerialization may have given that operand a later reader.
        """
        marked = (each for each in self.may_overwrite if each.opcode == "all-reduce" and opcodes.is_marked_sync(each))
        return set(filter(self._owns_operands, marked))

    def _owns_operands(self, all_reduce: Instruction) -> bool:
        """Whether they are temporaries of their own, which nothing needs afterwards."""
        arrays = [storage for name in all_reduce.operands for _, storage in leaves(self.values[name])]
        is_own = all(each.maker.opcode not in ("parameter", "constant") and not each.homes for each in arrays)
        return is_own and all_reduce not in self.read_later


def analyze_storage(module: Module, agreed_workspaces: bool = False) -> dict[str, Storages]:
    """For every sequence, by name."""
    found: dict[str, Storages] = {}
    sequences = opcodes.sequences(module)
    for computation in sequences:
        reductions = {each for each in computation.instructions if is_optionally_in_place(module, each)}
        storages = _Tracer(module, computation, found, agreed_workspaces, reductions).trace()
        read_later = _read_later(computation, storages, reductions)
        if read_later != reductions:
            storages = _Tracer(module, computation, found, agreed_workspaces, read_later).trace()
        storages.may_overwrite, storages.read_later = reductions, read_later
        found[computation.name] = storages
    _store_results_in(found[module.entry_name], module.donated)
    for computation in reversed(sequences):
        _pass_homes_to_callees(module, computation, found)
    return found


def _read_later(computation: Computation, storages: Storages, reductions: set[Instruction]) -> set[Instruction]:
    """Those with an operand that is a result, is given twice, or is touched once they have started."""
    if not reductions:
        return set()
    position = {instruction: at for at, instruction in enumerate(computation.instructions)}
    results, found = set(storages.results.values()), set()
    for each in reductions:
        for storage in (storage for name in each.operands for _, storage in leaves(storages.values[name])):
            if storage in results or sum(position[touch.last] >= position[each] for touch in storage.touches) > 1:
                found.add(each)
    return found


def leaves(value: Value, prefix: Index = ()) -> Iterator[tuple[Index, Storage]]:
    if isinstance(value, Storage):
        yield prefix, value
    else:
        for step, element in enumerate(value):
            yield from leaves(element, (*prefix, step))


def _at(value: Value, index: Index) -> Value:
    for step in index:
        if isinstance(value, Storage):
            raise IndexError(step)
        value = value[step]
    return value


class _Tracer:
    def __init__(
        self,
        module: Module,
        computation: Computation,
        callees: dict[str, Storages],
        agreed_workspaces: bool,
        apart: set[Instruction],
    ) -> None:
        """The all-reduces that are `apart` get buffers of their own."""
        self.apart = apart
        self.module, self.computation, self.callees = module, computation, callees
        self.agreed_workspaces = agreed_workspaces
        self.dones = opcodes.dones_by_start(computation)
        self.starts = {done.name: computation.by_name[name] for name, done in self.dones.items()}
        self.found = Storages()

    def trace(self) -> Storages:
        found = self.found
        for instruction in self.computation.instructions:
            try:
                found.values[instruction.name] = self.value(instruction)
            except IndexError:
                raise self.module.error(instruction, "its shape does not fit its operands or its callee") from None
        for parameter in self.computation.parameters:
            found.arguments |= {(parameter.number, i): s for i, s in leaves(found.values[parameter.name])}
        slots = {storage: slot for slot, storage in found.arguments.items()}
        found.results = dict(leaves(found.values[self.computation.root_name]))
        for storage in found.results.values():
            storage.is_temporary = False
        found.returned = {index: slots[storage] for index, storage in found.results.items() if storage in slots}
        found.written = {slot for storage, slot in slots.items() if any(touch.writes for touch in storage.touches)}
        return found

    def value(self, instruction: Instruction) -> Value:
        opcode = instruction.opcode
        operands = [self.found.values[name] for name in instruction.operands]
        if opcode == "get-tuple-element":
            return _at(operands[0], (instruction.number,))
        if opcode == "tuple":
            return tuple(operands)
        if opcode in opcodes.FORWARDERS or opcodes.is_update(instruction):
            return operands[0]
        if opcode == "copy" and instruction.shape.is_tuple:  # only the table of pointers is copied
            return operands[0]
        if opcodes.is_done(instruction):
            return self.finished(instruction, operands[0])
        return self.computed(instruction, operands)

    def finished(self, done: Instruction, pending: Value) -> Value:
        start = self.starts.get(done.name)
        if start is None:  # pipelined: the transfer has been under way since before this sequence
            for _, storage in leaves(pending):
                storage.touches.append(Touch(done, done, done.opcode != "send-done"))
            if done.opcode not in ("send-done", "recv-done"):
                return _at(pending, (1,))
        if done.opcode == "recv-done" and isinstance(pending, tuple):
            return pending[:1] + pending[2:]  # the data and the token, without the context
        return pending if start is None else _at(pending, opcodes.result_index(start))

    def computed(self, instruction: Instruction, operands: list[Value]) -> Value:
        last = self.dones.get(instruction.name, instruction)
        sharing, written = self.effects(instruction)
        read = Touch(instruction, last, False)
        for number, operand in enumerate(operands):
            for index, storage in leaves(operand):
                storage.touches.append(Touch(instruction, last, True) if (number, index) in written else read)
        shared = {index: _at(operands[number], inner) for index, (number, inner) in sharing.items()}
        at = opcodes.result_index(instruction)
        if not at:
            return self.build(instruction, last, instruction.shape, (), shared)
        # A start's shape names its operands beside its result; any further element is a small context.
        parts = []
        for step, shape in enumerate(instruction.shape.elements):
            if step != 1 - at[0]:
                parts.append(self.build(instruction, last, shape, (), shared if step == at[0] else {}))
            elif instruction.opcode == "send":
                parts.append(operands[0])
            elif last is instruction and instruction.opcode != "recv":  # carried through a loop, to its done
                parts.append(tuple(operands))
            else:
                parts.append(Storage(instruction, shape, 0, False))
        return tuple(parts)

    def build(
        self, maker: Instruction, last: Instruction, shape: Shape, index: Index, shared: dict[Index, Value]
    ) -> Value:
        if shape.is_tuple:
            return tuple([self.build(maker, last, each, (*index, i), shared) for i, each in enumerate(shape.elements)])
        return shared[index] if index in shared else self.allocate(maker, last, shape)

    def allocate(self, maker: Instruction, last: Instruction, shape: Shape) -> Storage:
        is_given = maker.opcode in ("parameter", "constant")
        size = 0 if shape.on_host else shape.size_bytes
        if self.agreed_workspaces and size:
            size = workspaces.agreed_bytes(self.module, maker, shape)
        storage = Storage(maker, shape, size, not is_given, [] if is_given else [Touch(maker, last, True)])
        self.found.all.append(storage)
        return storage

    def effects(self, instruction: Instruction) -> tuple[Sharing, set[Slot]]:
        """The results that it stores in operands, and the operand arrays that it overwrites."""
        sharing = forced_sharing(self.module, instruction)
        callees = [self.callees[c.name] for c in opcodes.sequences_run_by(self.module, instruction)]
        if not callees:
            return {} if instruction in self.apart else sharing, set(sharing.values())
        kind = opcodes.kind(self.module, instruction)
        written: set[Slot] = set()
        for branch, callee in enumerate(callees):
            shift = branch + 1 if kind == "conditional" else 0
            written |= {(number + shift, index) for number, index in callee.written}
            if kind != "while":
                sharing |= {at: (number + shift, index) for at, (number, index) in callee.returned.items()}
        if kind == "while":
            written |= {slot for index, slot in sharing.items() if callees[-1].returned.get(index) != slot}
        elif kind == "conditional":  # another branch may fill what one branch hands through
            written |= set(sharing.values())
        return sharing, written


def _store_results_in(storages: Storages, sharing: Sharing) -> None:
    for index, slot in sharing.items():
        result, argument = storages.results.get(index), storages.arguments.get(slot)
        if result and argument and result is not argument and argument not in result.homes:
            result.homes += (argument,)
            result.share_address_with(argument)


def _pass_homes_to_callees(module: Module, computation: Computation, found: dict[str, Storages]) -> None:
    """What the caller keeps in one place is one array in the callee: two arguments, or a result and an argument.

    A loop body's result always overwrites its argument.
    """
    values = found[computation.name].values
    for caller in computation.instructions:
        callees = opcodes.sequences_run_by(module, caller)
        if not callees:
            continue
        kind = opcodes.kind(module, caller)
        if kind == "while":
            body = found[callees[-1].name]
            _store_results_in(body, {index: (0, index) for index in body.results})
            continue
        results = list(leaves(_at(values[caller.name], opcodes.result_index(caller))))
        for branch, callee in enumerate(callees):
            operands = caller.operands[branch + 1 : branch + 2] if kind == "conditional" else caller.operands
            given = _join_arguments(found[callee.name], [values[operand] for operand in operands])
            _store_results_in(found[callee.name], {i: given[s.place] for i, s in results if s.place in given})


def _join_arguments(callee: Storages, operands: list[Value]) -> dict[Storage, Slot]:
    """Returns the first argument at each of the caller's places."""
    given: dict[Storage, Slot] = {}
    for number, operand in enumerate(operands):
        for index, storage in leaves(operand):
            first = given.setdefault(storage.place, (number, index))
            if first in callee.arguments and (number, index) in callee.arguments:
                callee.arguments[number, index].share_address_with(callee.arguments[first])
    return given
