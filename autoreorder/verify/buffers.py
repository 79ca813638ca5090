"""Runs a program on its buffers, and finds what each operation really reads there."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from autoreorder.hlo.module import Module
from autoreorder.verify.programs import Listing, Operation, argument_offsets

SPOILED = -1  # stands for what is found in a buffer that two arrays need at once
_ADDEND = 2  # the operand that cuBLASLt scales by beta
_BETA_IS_NOT_ZERO = re.compile(r'"beta\\?"\s*:\s*-?[0.]*[1-9]')

Pairs = tuple[tuple[int, int], ...]


class Misuse(Enum):
    """Each value is a sentence about an operation and, for some, another."""

    RACE = "{other} must precede {name}: a buffer hazard"
    OWN_OPERAND = "{name} writes its result over an operand that it still reads: a buffer hazard"
    CONSTANT = "{name} overwrites a constant"
    ARGUMENT = "{name} overwrites an argument that is not donated"
    MEMORY_SPACE = "{name} takes an array to be in host memory that is on the device, or the reverse"


class Flaw(NamedTuple):
    misuse: Misuse
    operation: Operation
    other: Operation


class Addend(NamedTuple):
    """cuBLASLt runs in place, and then rounds otherwise, if it is the last to touch an addend that XLA may reuse."""

    is_last: bool
    is_reusable: bool


class CallerDemands(NamedTuple):
    """What a caller imposes on a program."""

    same_arguments: Pairs = ()
    homes: Pairs = ()  # a result, and the argument whose buffer it takes
    owns_results: bool = False  # each result needs a buffer to itself, as in the entry and in a loop's body


@dataclass(eq=False)
class Trace:
    program: Listing
    buffers: list[int] = field(default_factory=list)  # by array
    # By place in `reads` or in the results: the array that is found instead of the one that is meant.
    stale_reads: dict[Operation, dict[int, int]] = field(default_factory=dict)
    stale_results: dict[int, int] = field(default_factory=dict)
    final_arguments: dict[int, int] = field(default_factory=dict)  # what is left in those that it updates in place
    flaws: list[Flaw] = field(default_factory=list)
    addends: dict[Operation, Addend] = field(default_factory=dict)
    callees: dict[Operation, list[Trace]] = field(default_factory=dict)


def trace_entry(module: Module, program: Listing) -> Trace:
    entry = module.entry
    arguments = [(each.number, index) for each in entry.parameters for index, _ in each.shape.leaves()]
    numbers = {argument: number for number, argument in enumerate(arguments)}
    donated = module.donated
    results = enumerate(donated.get(index) for index, _ in entry.root.shape.leaves())
    homes = tuple((result, numbers[argument]) for result, argument in results if argument in numbers)
    trace = _Tracer(program, CallerDemands((), homes, owns_results=True), {}).trace
    kept = program.overwritten - {argument for _, argument in homes}
    for array in program.arrays if kept else ():
        if array.maker and array.buffer in kept:
            trace.flaws.append(Flaw(Misuse.ARGUMENT, array.maker, array.maker))
    return trace


class _Tracer:
    def __init__(
        self, program: Listing, setting: CallerDemands, known: dict[tuple[Listing, CallerDemands], Trace]
    ) -> None:
        self.program, self.known, self.arrays = program, known, program.arrays
        self.trace = trace = Trace(program)
        self.buffer = trace.buffers = self.placed(setting)
        self.holder: dict[int, int] = {}  # by buffer, the array last written to it
        self.pending: dict[int, list[Operation]] = {}  # by buffer, the async operations that have touched it
        self.last_touch: dict[int, int] = {}
        for operation in program.operations:
            if operation.kind != "view":
                self.run(operation)
        for result, array in enumerate(program.results):
            if self.holder.get(self.buffer[array], array) != array:
                trace.stale_results.setdefault(result, self.holder[self.buffer[array]])
        trace.final_arguments = {each: self.holder[self.buffer[each]] for each in sorted(program.overwritten)}
        lasting = {self.buffer[array] for array in (*range(program.argument_count), *program.results)}
        for gemm in filter(_adds_in_cublaslt, program.operations):
            addend = self.buffer[gemm.reads[_ADDEND]]
            is_last = self.last_touch[addend] <= gemm.end
            trace.addends[gemm] = Addend(is_last, is_last and addend not in lasting)

    def placed(self, setting: CallerDemands) -> list[int]:
        """Each array's buffer, once the caller's demands have joined some."""
        program, arrays = self.program, self.arrays
        moved = dict(setting.same_arguments)
        homes, taken = dict(setting.homes), set()
        for result, number in enumerate(program.results):
            array, home = arrays[number], homes.get(result)
            if not array.holds_data:
                continue
            maker = arrays[array.buffer].maker
            is_given = array.buffer != home if maker is None else maker.kind == "constant"
            if setting.owns_results and (is_given or array.buffer in taken):
                self.trace.stale_results[result] = SPOILED
            elif home is not None and maker is not None and maker.kind != "constant":
                moved.setdefault(array.buffer, moved.get(home, home))
                if array.maker and array.shape.on_host != arrays[home].shape.on_host:
                    self.note(Misuse.MEMORY_SPACE, array.maker)
            taken.add(array.buffer)
        return [moved.get(array.buffer, array.buffer) for array in arrays]

    def note(self, misuse: Misuse, operation: Operation, other: Operation | None = None) -> None:
        self.trace.flaws.append(Flaw(misuse, operation, other or operation))

    def run(self, operation: Operation) -> None:
        buffer, holder, arrays = self.buffer, self.holder, self.arrays
        read = [buffer[array] for array in operation.reads]
        for at, array in enumerate(operation.reads):
            maker = arrays[array].maker
            if holder.get(read[at], array) != array:
                self.trace.stale_reads.setdefault(operation, {})[at] = holder[read[at]]
            elif maker and maker.end > operation.begin and arrays[array].holds_data:
                self.note(Misuse.RACE, operation, maker)
        written = [buffer[array] for _, array in operation.writes]
        for place, (_, array) in zip(written, operation.writes, strict=True):
            if place != array:
                self.overwrite(operation, array, read)
            holder[place] = array
        for place in read + written:
            if self.last_touch.get(place, 0) < operation.end:
                self.last_touch[place] = operation.end
            if operation.done:
                self.pending.setdefault(place, []).append(operation)
        if operation.callees:
            self.call(operation, read)
        elif self.program.names_host_memory and self.mistakes_space(operation):
            self.note(Misuse.MEMORY_SPACE, operation)

    def mistakes_space(self, operation: Operation) -> bool:
        shapes = operation.operands
        if not any([each.on_host for each in shapes] + [self.arrays[each].shape.on_host for each in operation.reads]):
            return False
        stated = (leaf for shape in shapes for _, leaf in shape.leaves())
        return any(
            leaf.on_host != self.arrays[array].shape.on_host
            for leaf, array in zip(stated, operation.reads, strict=False)
        )

    def overwrite(self, operation: Operation, array: int, read: list[int]) -> None:
        place, first = self.buffer[array], self.arrays[self.arrays[array].buffer]
        self.pending[place] = [each for each in self.pending.get(place, ()) if each.end > operation.begin]
        for other in self.pending[place]:
            self.note(Misuse.RACE, operation, other)
        if first.maker and first.maker.kind == "constant":
            self.note(Misuse.CONSTANT, operation)
        if first.shape.on_host != self.arrays[array].shape.on_host:
            self.note(Misuse.MEMORY_SPACE, operation)
        if not operation.callees and read.count(place) > sum(read[at] == place for at in operation.updated):
            self.note(Misuse.OWN_OPERAND, operation)

    def call(self, caller: Operation, read: list[int]) -> None:
        traces = self.trace.callees[caller] = []
        for callee, first in zip(caller.callees, argument_offsets(caller), strict=True):
            given = caller.reads[first : first + callee.argument_count]
            spaces = zip(given, callee.arrays, strict=False)
            if any(self.arrays[array].shape.on_host != argument.shape.on_host for array, argument in spaces):
                self.note(Misuse.MEMORY_SPACE, caller)
            key = (callee, self.setting(caller, callee, read[first : first + callee.argument_count]))
            if key not in self.known:
                self.known[key] = _Tracer(*key, self.known).trace
            traces.append(self.known[key])
        if caller.kind == "while":
            changing = {read[at]: at for at in caller.updated}
            for at in (at for at, place in enumerate(read) if changing.get(place, at) != at):
                if self.arrays[caller.reads[at]].holds_data:
                    self.trace.stale_reads.setdefault(caller, {})[at] = SPOILED

    def setting(self, caller: Operation, callee: Listing, given: list[int]) -> CallerDemands:
        if caller.kind == "while":
            is_body = callee is caller.callees[-1]
            return (
                CallerDemands((), tuple((each, each) for each in range(len(given))), True)
                if is_body
                else CallerDemands()
            )
        first: dict[int, int] = {}
        same = tuple((at, first[place]) for at, place in enumerate(given) if first.setdefault(place, at) != at)
        written = ((result, self.buffer[array]) for result, array in caller.writes if 0 <= result < len(callee.results))
        return CallerDemands(same, tuple((result, first[place]) for result, place in written if place in first))


def _adds_in_cublaslt(operation: Operation) -> bool:
    if operation.kind != "custom-call" or len(operation.reads) <= _ADDEND:
        return False
    text = operation.work.attribute_text
    return "__cublas$lt$matmul" in text and _BETA_IS_NOT_ZERO.search(text) is not None
