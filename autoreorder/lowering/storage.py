"""Finds the storage behind every value of a sequence's `Flow`, and who reads and writes it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoreorder.hlo import opcodes, workspaces
from autoreorder.hlo.flow import Held, flow_of, leaves
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index
from autoreorder.lowering.aliasing import Sharing, Slot, forced_sharing, is_optionally_in_place
from autoreorder.model.lists import Lists
from autoreorder.model.vectors import Flags, Integers, identity, integers


class Touch(NamedTuple):
    """By position. An async operation touches its storage from its start to its done."""

    first: int
    last: int
    writes: bool


def analyze_storage(module: Module, agreed_workspaces: bool = False) -> dict[str, Storages]:
    """For every sequence, by name."""
    found: dict[str, Storages] = {}
    for computation in opcodes.sequences(module):
        found[computation.name] = Storages(module, computation, found, agreed_workspaces)
    found[module.entry_name].store_results_in(module.donated)
    for storages in reversed(found.values()):
        storages.pass_homes_to_callees(found)
    return found


class Storages:
    """Of one sequence. A storage has the number of its first value, and `of` has each value's storage.

    Arguments and results may also lie at one address, their `place`, because a caller keeps them there.
    """

    def __init__(
        self, module: Module, computation: Computation, callees: dict[str, Storages], agreed_workspaces: bool
    ) -> None:
        self.module, self.flow, self._agreed_workspaces = module, flow_of(computation), agreed_workspaces
        self.values = values = self.flow.values
        self.launched = [at for at, each in enumerate(self.flow.instructions) if each.opcode not in opcodes.VIEWS]
        self._source: dict[int, int] = {}  # by value: an earlier one in whose storage it lies
        self._writes: set[tuple[int, int]] = set()  # a position and a value that it overwrites
        self._idle: set[int] = set()  # the positions that hand their operands on, and touch nothing
        self._unused: list[int] = []  # the values by which a start's shape only repeats its operands
        self._read_in_flight: list[int] = []
        self._aliases: dict[int, list[int]] = {}  # by storage: all at its address, if there are others
        self._homes: set[int] = set()  # the results that overwrite an argument
        self._held_by_caller: set[Index] = set()  # of a loop's body: the elements of its state that are temporaries
        # All-reduces that XLA may run in place and need not, each with what it would then share.
        self.may_overwrite: dict[int, list[tuple[int, int]]] = {}
        for at in self.launched:
            try:
                self._trace(at, callees)
            except IndexError:
                cause = "its shape does not fit its operands or its callee"
                raise module.error(self.flow.instructions[at], cause) from None
        self._resolve()
        self._read_later = set(filter(self._is_read_later, self.may_overwrite))
        if in_place := [
            pair for at, pairs in self.may_overwrite.items() if at not in self._read_later for pair in pairs
        ]:
            self._source.update(in_place)
            self._resolve()

        given = (values.held_by(self.flow.position[each.name]) for each in computation.parameters)
        numbers = (each.number for each in computation.parameters)
        self.arguments = {(n, values.path[v]): v for n, held in zip(numbers, given, strict=True) for v in held}
        self.results = {index: self.of[value] for index, value in _indexed(values.held[self.flow.root])}
        slots = {storage: slot for slot, storage in self.arguments.items()}
        # What a caller needs to know: the results that are arguments, and the arguments that it updates in place.
        self.returned = {index: slots[storage] for index, storage in self.results.items() if storage in slots}
        self.written = {slots[self.of[value]] for _, value in self._writes if self.of[value] in slots}

    def _trace(self, at: int, callees: dict[str, Storages]) -> None:
        flow, held = self.flow, self.values.held
        each, operands = flow.instructions[at], flow.operands[at]
        opcode = each.opcode
        if opcode in opcodes.FORWARDERS or opcodes.is_update(each) or (opcode == "copy" and each.shape.is_tuple):
            self._idle.add(at)  # of a tuple, only the table of pointers is copied
            self._source.update(_matched(held[at], held[operands[0]]))
        elif opcode.endswith("-done"):
            self._finish(at, each, held[operands[0]])
        else:
            sharing, written = self.effects(each, callees)
            if sharing or written or opcodes.is_start(each):
                self._share(at, each, sharing, written)

    def _finish(self, at: int, done: Instruction, pending: Held) -> None:
        start = self.flow.start[at]
        if start != at:
            self._idle.add(at)
        elif done.opcode != "send-done":  # pipelined: the transfer has been under way since before this sequence
            self._writes.update((at, value) for value in leaves((pending,)))
        if done.opcode == "recv-done" and isinstance(pending, tuple):
            result: Held = pending[:1] + pending[2:]  # the data and the token, without the context
        elif start == at:
            result = _at(pending, (-1,) if done.opcode == "send-done" else (1,))
        else:
            result = _at(pending, opcodes.result_index(self.flow.instructions[start]))
        self._source.update(_matched(self.values.held[at], result))

    def _share(self, at: int, each: Instruction, sharing: Sharing, written: set[Slot]) -> None:
        values, inside = self.values, opcodes.result_index(each)
        operands = tuple([values.held[operand] for operand in self.flow.operands[at]])
        self._writes.update((at, v) for n, index in written for v in leaves((_at(operands, (n, *index)),)))
        made = dict(_indexed(_at(values.held[at], inside)))
        pairs = [
            pair
            for i, (n, inner) in sharing.items()
            if i in made
            for pair in _matched(made[i], _at(operands[n], inner))
        ]
        if sharing and is_optionally_in_place(self.module, each):
            self.may_overwrite[at] = pairs
        else:
            self._source.update(pairs)
        self._read_in_flight += [value for value in made.values() if inside and len(values.readers[value]) > 1]
        # A start's shape names its operands beside its result; any further element is a small context.
        repeated = _at(values.held[at], (1 - inside[0],)) if inside else ()
        if each.opcode == "send" or (self.flow.done[at] == at and each.opcode != "recv"):  # carried through a loop
            self._source.update(_matched(repeated, operands))
        else:
            self._unused += leaves((repeated,))

    def effects(self, instruction: Instruction, found: dict[str, Storages]) -> tuple[Sharing, set[Slot]]:
        """The results that it stores in operands, and the operand arrays that it overwrites."""
        sharing = forced_sharing(self.module, instruction)
        if not (sequences := opcodes.sequences_run_by(self.module, instruction)):
            return sharing, set(sharing.values())
        kind, callees = opcodes.kind(self.module, instruction), [found[each.name] for each in sequences]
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

    def _resolve(self) -> None:
        self.of = list(range(len(self.values.maker)))
        self._later_values: dict[int, list[int]] = {}  # by storage
        for value, source in sorted(self._source.items()):
            self.of[value] = self.of[source]
            self._later_values.setdefault(self.of[source], []).append(value)
        self._overwritten = {(at, self.of[value]) for at, value in self._writes}

    def _operand_storages(self, at: int) -> list[int]:
        return [self.of[value] for operand in self.flow.operands[at] for value in self.values.held_by(operand)]

    def _is_read_later(self, at: int) -> bool:
        """Whether an operand is a result, is given twice, or is touched once this has started."""
        given = self._operand_storages(at)
        if len(set(given)) < len(given) or not self._returned_storages.isdisjoint(given):
            return True
        return any(touch.last >= at != touch.first for storage in given for touch in self.touches(storage))

    @cached_property
    def _returned_storages(self) -> set[int]:
        return {self.of[value] for value in self.values.held_by(self.flow.root)}

    def maker(self, storage: int) -> Instruction:
        return self.flow.instructions[self.values.maker[storage]]

    @cached_property
    def size(self) -> list[int]:
        """By storage: its bytes on the device."""
        sizes = [0 if shape.on_host else shape.size_bytes for shape in self.values.shape]
        for value, shape in enumerate(self.values.shape) if self._agreed_workspaces else ():
            if shape.element_type in workspaces.TYPES and sizes[value]:
                sizes[value] = workspaces.agreed_bytes(self.module, self.maker(value), shape)
        for value in (*self._source, *self._unused):
            sizes[value] = 0
        return sizes

    @cached_property
    def is_temporary(self) -> Flags:
        """By storage: whether it is neither an argument, a constant nor a result of its sequence."""
        is_launched = np.zeros(len(self.flow.instructions), np.bool_)
        is_launched[self.launched] = True
        found: Flags = is_launched[self.values.maker]
        found[[*self._source, *self._unused, *self.results.values()]] = False
        return found

    def place(self, storage: int) -> int:
        """The one storage that stands for all at its address."""
        return self._aliases.get(storage, (storage,))[0]

    def touches(self, storage: int) -> list[Touch]:
        """Of everything that lives where this storage does, in the input's order."""
        writes: dict[int, bool] = {}
        for each in self._aliases.get(storage, (storage,)):
            if self.maker(each).opcode not in opcodes.VIEWS:
                writes[self.values.maker[each]] = True
            for value in (each, *self._later_values.get(each, ())):
                for at in self.values.readers[value]:
                    if at not in self._idle:
                        writes[at] = writes.get(at, False) or (at, each) in self._overwritten
        return [Touch(at, self.flow.done[at], writes[at]) for at in sorted(writes)]

    def contested(self) -> list[int]:
        """The places with more than one write. At any other, the operands alone put each read after the write."""
        overwritten = (storage for _, storage in self._overwritten)
        in_flight = (self.of[value] for value in self._read_in_flight)
        apart = (value for at in self._read_later for value, _ in self.may_overwrite[at])
        return sorted(set(map(self.place, (*overwritten, *self._aliases, *in_flight, *apart))))

    def last_touches(self) -> tuple[Integers, Lists]:
        """The temporaries that take room, and for each the positions at which its readers end, or else its maker."""
        reads, count = Lists.of(self.values.reads), len(self.of)
        counts = np.isin(reads.owners, list(self._idle), invert=True)
        storages, done = integers(self.of)[reads.values[counts]], integers(self.flow.done)
        unread = identity(count)[np.bincount(storages, minlength=count) == 0]
        ends = done[np.append(reads.owners[counts], integers(self.values.maker)[unread])]
        chosen = np.flatnonzero(self.is_temporary & (integers(self.size) > 0))
        return chosen, Lists.of_distinct(np.append(storages, unread), ends, count).taken(chosen)

    def carries(self) -> Iterator[tuple[int, list[int], int]]:
        """Of a loop's body: the bytes of each array of its state that stands empty for a while, the positions at which
        the reads of the old one end, and that of the new one's maker."""
        for index in sorted(self._held_by_caller):
            old, new = self.arguments[0, index], self.results[index]
            if self._aliases.get(old) != [old, new] or old in self._returned_storages or not self.size[new]:
                continue
            values, maker = (old, *self._later_values.get(old, ())), self.values.maker[new]
            readers = {at for value in values for at in self.values.readers[value]} - self._idle
            if maker not in readers and self.maker(new).opcode not in opcodes.VIEWS:
                yield self.size[new], sorted(self.flow.done[at] for at in readers), maker

    def split_in_place(self) -> set[Instruction]:
        """Only an all-reduce that XLA itself made synchronous is known to have been given its operand to overwrite.

        Since then, rematerialization may have given that operand a later reader. Its operands must be its own.
        """
        return {
            each
            for at in self.may_overwrite.keys() - self._read_later
            if (each := self.flow.instructions[at]).opcode == "all-reduce" and opcodes.is_marked_sync(each)
            if not any(self.maker(s).opcode in opcodes.VIEWS or s in self._homes for s in self._operand_storages(at))
        }

    def _join(self, storage: int, other: int) -> None:
        if self.place(storage) != self.place(other):
            joined = [*self._aliases.get(other, (other,)), *self._aliases.get(storage, (storage,))]
            self._aliases |= dict.fromkeys(joined, joined)

    def store_results_in(self, sharing: Sharing) -> None:
        for index, slot in sharing.items():
            if index in self.results and slot in self.arguments and self.results[index] != self.arguments[slot]:
                self._homes.add(self.results[index])
                self._join(self.results[index], self.arguments[slot])

    def pass_homes_to_callees(self, found: dict[str, Storages]) -> None:
        """What the caller keeps in one place is one array in the callee: two arguments, or a result and an argument.

        A loop body's result always overwrites its argument.
        """
        for caller in self.flow.computation.callers_but_fusions:
            callees = [found[each.name] for each in opcodes.sequences_run_by(self.module, caller)]
            at, kind = self.flow.position[caller.name], opcodes.kind(self.module, caller)
            if kind == "while":
                callees[-1].store_results_in({index: (0, index) for index in callees[-1].results})
                is_inner = self.flow.computation is not self.module.entry
                state = _indexed(self.values.held[at])
                callees[-1]._held_by_caller = {i for i, v in state if is_inner or self.is_temporary[self.of[v]]}
                continue
            for branch, callee in enumerate(callees):
                operands = self.flow.operands[at][
                    slice(branch + 1, branch + 2) if kind == "conditional" else slice(None)
                ]
                given = callee.join_arguments([self._places(self.values.held[operand]) for operand in operands])
                results = self._places(_at(self.values.held[at], opcodes.result_index(caller)))
                callee.store_results_in({index: given[place] for index, place in results.items() if place in given})

    def _places(self, held: Held) -> dict[Index, int]:
        return {index: self.place(self.of[value]) for index, value in _indexed(held)}

    def join_arguments(self, operands: list[dict[Index, int]]) -> dict[int, Slot]:
        """`operands` has their places in the caller. Returns the first argument at each."""
        given: dict[int, Slot] = {}
        for number, operand in enumerate(operands):
            for index, place in operand.items():
                first = given.setdefault(place, (number, index))
                if first in self.arguments and (number, index) in self.arguments:
                    self._join(self.arguments[number, index], self.arguments[first])
        return given


def _indexed(held: Held, prefix: Index = ()) -> Iterator[tuple[Index, int]]:
    if isinstance(held, int):
        yield prefix, held
    else:
        for step, element in enumerate(held):
            yield from _indexed(element, (*prefix, step))


def _matched(made: Held, source: Held) -> Iterator[tuple[int, int]]:
    return zip(leaves((made,)), leaves((source,)), strict=False)


def _at(held: Held, index: Index) -> Held:
    for step in index:
        if isinstance(held, int):
            raise IndexError(step)
        held = held[step]
    return held
