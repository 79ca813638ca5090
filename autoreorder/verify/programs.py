"""A sequence as the operations that it launches and the arrays that they read and write.

Views are gone, an async pair is one operation, and an update in place makes a new array in its operand's buffer.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import NamedTuple, TypeAlias

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.limits import MAX_INSTRUCTIONS
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index, Shape
from autoreorder.verify.aliasing import updated_operands

Tree: TypeAlias = "int | tuple[Tree, ...]"  # arrays, by number, nested as a shape is

CONTEXT = -1  # stands for the number of a result where a start writes a token or its own bookkeeping
_SAME_AS_OPERAND = frozenset({"add-dependency", "bitcast", "domain", "opt-barrier"})
# XLA makes a collective synchronous if its window holds only these and other collectives' starts and dones.
_NO_WORK = frozenset({"bitcast", "constant", "get-tuple-element", "parameter"})


class UseBeforeDefinitionError(Exception):
    """The sequence cannot be run at all. The message is the fault."""


@dataclass(eq=False, slots=True)
class Operation:
    instruction: Instruction  # of a pair, the start
    work: Instruction  # what a start wraps, or else the instruction
    kind: str  # the work's opcode, `call` for a start that wraps several, `view` for a view with a control edge
    home: Computation  # of the work
    reads: list[int]
    begin: int
    end: int
    done: Instruction | None = None
    # Pairs of a result's number and its array. A caller numbers the arguments that it overwrites after its results.
    writes: list[tuple[int, int]] = field(default_factory=list)
    updated: tuple[int, ...] = ()  # the places in `reads` that it must overwrite
    callees: tuple[Listing, ...] = ()
    has_idle_window: bool = False

    @property
    def operands(self) -> list[Shape]:
        return [] if self.kind == "view" else [self.home.by_name[name].shape for name in self.work.operands]


class Array(NamedTuple):
    buffer: int  # the first array that lived there
    shape: Shape
    maker: Operation | None  # None for an argument
    holds_data: bool  # unlike a token or a start's context


@dataclass(eq=False)
class Listing:
    """The arguments are the first arrays."""

    computation: Computation
    argument_count: int = 0
    arrays: list[Array] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    overwritten: set[int] = field(default_factory=set)  # arguments
    control_edges: list[tuple[Operation, Operation]] = field(default_factory=list)
    broken_edges: list[tuple[str, str]] = field(default_factory=list)
    names_host_memory: bool = False

    def argument_under(self, result: int) -> int | None:
        """The argument in whose buffer a result is, if any."""
        buffer = self.arrays[self.results[result]].buffer
        return buffer if buffer < self.argument_count else None


class Programs:
    """`named` are the views to keep as operations. With `flatten`, a call that may be inlined is."""

    def __init__(self, module: Module, named: Container[str], flatten: bool) -> None:
        self.module, self.named, self.flatten = module, named, flatten
        self._found: dict[str, Listing] = {}
        if flatten:
            _refuse_explosion(module)

    def of(self, computation: Computation) -> Listing:
        if computation.name not in self._found:
            self._found[computation.name] = _Builder(self, computation).program
        return self._found[computation.name]


def may_be_inlined(instruction: Instruction) -> bool:
    if instruction.opcode != "call":
        return False
    asked = instruction.frontend_attributes
    has_own_stream = opcodes.STREAM_ATTRIBUTE in asked or opcodes.GROUP_LAUNCH_ATTRIBUTE in asked
    return not has_own_stream and asked.get("inlineable") not in ("false", "xla_late")


def _refuse_explosion(module: Module) -> None:
    sizes: dict[str, int] = {}
    for computation in opcodes.sequences(module):
        calls = filter(may_be_inlined, computation.callers)
        sizes[computation.name] = len(computation.instructions) + sum(sizes[call.called[0]] for call in calls)
    if max(sizes.values()) > 4 * MAX_INSTRUCTIONS:  # calls and parameters count here, and not once they are inlined
        raise InputError(f"{module.source}: inlined, it has more instructions than the limit of {MAX_INSTRUCTIONS:,}")


def _flat(trees: list[Tree] | tuple[Tree, ...]) -> list[int]:
    found: list[int] = []
    for tree in trees:
        if isinstance(tree, int):
            found.append(tree)
        else:
            found += _flat(tree)
    return found


def _nested(shape: Shape, arrays: Iterator[int]) -> Tree:
    return tuple([_nested(element, arrays) for element in shape.elements]) if shape.is_tuple else next(arrays)


def _element(tree: Tree, index: Index) -> Tree:
    for step in index:
        if isinstance(tree, int):
            raise IndexError(step)
        tree = tree[step]
    return tree


class _Scope(NamedTuple):
    """One computation, or one copy of a callee that is flattened into it."""

    computation: Computation
    arguments: list[Tree]
    after: list[Operation]  # the control predecessors of the call
    trees: dict[str, Tree]
    operations: dict[str, Operation]


class _Builder:
    def __init__(self, programs: Programs, computation: Computation) -> None:
        self.programs, self.module = programs, programs.module
        self.program = program = Listing(computation)
        self.clock = self.last_work = 0
        shapes = [each.shape for each in computation.parameters]
        numbers = iter([self.allocate(leaf, None) for shape in shapes for _, leaf in shape.leaves()])
        program.argument_count = len(program.arrays)
        scope = self.run(computation, [_nested(shape, numbers) for shape in shapes], [])
        program.results = _flat([scope.trees[computation.root_name]])

    def run(self, computation: Computation, arguments: list[Tree], after: list[Operation]) -> _Scope:
        scope = _Scope(computation, arguments, after, {}, {})
        trees = scope.trees
        self.program.names_host_memory |= any(each.shape.on_host for each in computation.instructions)
        for instruction in computation.instructions:
            self.clock += 1
            try:
                operands = [trees[name] for name in instruction.operands]
            except KeyError as missing:
                fault = f"{missing.args[0]} must precede {instruction.name}: a data dependency"
                raise UseBeforeDefinitionError(fault) from None
            try:
                trees[instruction.name] = self.step(scope, instruction, operands)
            except (IndexError, StopIteration):
                raise self.module.error(instruction, "its shape does not fit its operands or its callee") from None
            if instruction.control_predecessors:
                self.note_control_edges(scope, instruction)
        return scope

    def note_control_edges(self, scope: _Scope, instruction: Instruction) -> None:
        later = scope.operations.get(instruction.name)
        for name in instruction.control_predecessors:
            if name not in scope.trees:
                self.program.broken_edges.append((name, instruction.name))
            elif later and name in scope.operations:
                self.program.control_edges.append((scope.operations[name], later))

    def step(self, scope: _Scope, instruction: Instruction, operands: list[Tree]) -> Tree:
        opcode = instruction.opcode
        if opcode == "get-tuple-element":
            tree = _element(operands[0], (instruction.number,))
        elif opcode == "fusion" and not (instruction.shape.is_tuple or updated_operands(self.module, instruction)):
            return self.plain_kernel(scope, instruction, operands)
        elif opcode in _SAME_AS_OPERAND or (opcode == "copy" and instruction.shape.is_tuple):
            tree = operands[0]
        elif opcode == "tuple":
            tree = tuple(operands)
        elif opcode == "parameter":
            tree = scope.arguments[instruction.number]
        else:
            return self.launch(scope, instruction, operands)
        if opcode not in _NO_WORK:
            self.last_work = self.clock
        if instruction.name in self.programs.named:
            view = Operation(instruction, instruction, "view", scope.computation, _flat([tree]), self.clock, self.clock)
            self.program.operations.append(view)
            scope.operations[instruction.name] = view
        return tree

    def plain_kernel(self, scope: _Scope, fusion: Instruction, operands: list[Tree]) -> int:
        """What `launch` would do, by the shortest way. Most operations are such."""
        now = self.last_work = self.clock
        operation = Operation(fusion, fusion, "fusion", scope.computation, _flat(operands), now, now)
        self.enter(scope, operation)
        operation.writes.append((0, array := self.allocate(fusion.shape, operation)))
        return array

    def enter(self, scope: _Scope, operation: Operation) -> None:
        self.program.operations.append(operation)
        scope.operations[operation.instruction.name] = operation
        for earlier in scope.after:
            self.program.control_edges.append((earlier, operation))

    def launch(self, scope: _Scope, instruction: Instruction, operands: list[Tree]) -> Tree:
        if instruction.opcode.endswith(("-done", "-update")):
            start = scope.operations.get(instruction.operands[0])
            if start and opcodes.is_start(start.instruction) and start.done is None:
                scope.operations[instruction.name] = start
                return self.finish(start, instruction, operands[0]) if opcodes.is_done(instruction) else operands[0]
        if self.programs.flatten and may_be_inlined(instruction):
            return self.splice(scope, instruction, operands)
        operation, given = self.operation(scope, instruction, operands)
        self.enter(scope, operation)
        if operation.kind not in _NO_WORK and operation.kind not in opcodes.COLLECTIVES:
            self.last_work = self.clock
        results = (
            self.call(operation, given) if operation.kind in opcodes.CONTROL_FLOW else self.compute(operation, given)
        )
        return (
            self.pending(operation, results) if opcodes.is_start(instruction) else _nested(instruction.shape, results)
        )

    def splice(self, scope: _Scope, call: Instruction, operands: list[Tree]) -> Tree:
        self.last_work = self.clock
        after = [scope.operations[name] for name in call.control_predecessors if name in scope.operations]
        inner = self.run(self.module.computations[call.called[0]], operands, scope.after + after)
        self.last_work = self.clock
        if (root := inner.operations.get(inner.computation.root_name)) and root.kind != "view":
            scope.operations[call.name] = root
        return inner.trees[inner.computation.root_name]

    def operation(self, scope: _Scope, instruction: Instruction, given: list[Tree]) -> tuple[Operation, list[Tree]]:
        """Also returns the operands in the order in which the work takes them."""
        work, home, kind = instruction, scope.computation, instruction.opcode.removesuffix("-start")
        if instruction.opcode == "async-start":
            body, kind = self.module.computations[instruction.called[0]], "call"
            if len(body.instructions) == len(body.parameters) + 1 and body.root.opcode not in opcodes.VIEWS:
                work, home, kind = body.root, body, body.root.opcode
                given = [given[each.number] for each in body.operands_of(work)]
        return Operation(instruction, work, kind, home, _flat(given), self.clock, self.clock), given

    def compute(self, operation: Operation, given: list[Tree]) -> Iterator[int]:
        instruction, work = operation.instruction, operation.work
        sources = updated_operands(self.module, work)
        if work is not instruction:
            sources |= updated_operands(self.module, instruction)
        if opcodes.is_done(instruction):  # its start is in another iteration
            return self.finish_apart(operation, given[0])
        results = []
        for index, shape in opcodes.result_shape(instruction).leaves():
            under = None
            if index in sources:
                number, inner = sources[index]
                (under,) = _flat([_element(given[number], inner)])[:1]
                operation.updated += (operation.reads.index(under),)
            results.append(self.allocate(shape, operation, under, holds_data=operation.kind != "send"))
        operation.writes = list(enumerate(results))
        return iter(results)

    def finish_apart(self, operation: Operation, pending: Tree) -> Iterator[int]:
        at = {"all-reduce-done": (), "copy-done": (0,), "recv-done": (0,)}.get(operation.kind, (1,))
        filled = chain([] if operation.kind == "send-done" else _flat([_element(pending, at)]), repeat(None))
        leaves = operation.instruction.shape.leaves()
        results = [self.allocate(shape, operation, under) for (_, shape), under in zip(leaves, filled, strict=False)]
        operation.writes, operation.updated = list(enumerate(results)), tuple(range(len(operation.reads)))
        return iter(results)

    def call(self, operation: Operation, given: list[Tree]) -> Iterator[int]:
        """A result that the callee only hands through is the same array."""
        operation.callees = callees = tuple(map(self.programs.of, self.module.callees(operation.work)))
        reads, shapes = operation.reads, [shape for _, shape in opcodes.result_shape(operation.instruction).leaves()]
        under: dict[int, int] = {}  # by result, its place in `reads`
        overwritten: set[int] = set()
        for callee, first in zip(callees, argument_offsets(operation), strict=True):
            overwritten |= {first + argument for argument in callee.overwritten}
            if operation.kind != "while":
                found = enumerate(map(callee.argument_under, range(len(callee.results))))
                under |= {result: first + argument for result, argument in found if argument is not None}
        if operation.kind == "while":
            under = {result: result for result in range(len(shapes))}
            overwritten |= {result for result in under if callees[-1].results[result] != result}
        elif operation.kind == "conditional":  # one branch may fill what another hands through
            overwritten |= set(under.values())
        for result, (number, index) in _stated(self.module, operation).items():
            under[result] = reads.index(_flat([_element(given[number], index)])[0])
            overwritten.add(under[result])
        results, rewritten = [], {}
        for result, shape in enumerate(shapes):
            at = under.get(result)
            if at is None or (at in overwritten and at not in rewritten):
                results.append(self.allocate(shape, operation, None if at is None else reads[at]))
                operation.writes.append((result, results[-1]))
                rewritten[at] = results[-1]
            else:
                results.append(rewritten.get(at, reads[at]))
        for at in sorted(overwritten - rewritten.keys()):
            spoiled = self.allocate(self.program.arrays[reads[at]].shape, operation, reads[at])
            operation.writes.append((len(shapes) + at, spoiled))
        operation.updated = tuple(sorted(overwritten))
        return iter(results)

    def pending(self, start: Operation, results: Iterator[int]) -> Tree:
        """A start's shape holds its result, its operands again, and context."""
        instruction = start.instruction
        at = opcodes.result_index(instruction)
        if not at:
            return _nested(instruction.shape, results)
        parts = []
        for number, shape in enumerate(instruction.shape.elements):
            if number == at[0]:
                parts.append(_nested(shape, results))
            elif number == 1 - at[0] and start.kind != "recv":
                parts.append(_nested(shape, chain(start.reads, self.contexts(start, shape))))
            else:
                parts.append(_nested(shape, self.contexts(start, shape)))
        return tuple(parts)

    def contexts(self, start: Operation, shape: Shape) -> Iterator[int]:
        for _, leaf in shape.leaves():
            start.writes.append((CONTEXT, self.allocate(leaf, start, holds_data=False)))
            yield start.writes[-1][1]

    def finish(self, start: Operation, done: Instruction, pending: Tree) -> Tree:
        start.done, start.end = done, self.clock
        if start.kind in opcodes.COLLECTIVES:
            start.has_idle_window = self.last_work < start.begin
        else:
            self.last_work = self.clock
        results = [] if start.kind == "send" else _flat([_element(pending, opcodes.result_index(start.instruction))])
        token = _flat([pending])[-1:] if start.kind in opcodes.POINT_TO_POINT else []
        return _nested(done.shape, iter(results + token))

    def allocate(self, shape: Shape, maker: Operation | None, under: int | None = None, holds_data: bool = True) -> int:
        arrays = self.program.arrays
        holds_data = holds_data and shape.size_bytes > 0
        buffer = arrays[under].buffer if under is not None and holds_data else len(arrays)
        if maker and buffer < self.program.argument_count:
            self.program.overwritten.add(buffer)
        arrays.append(Array(buffer, shape, maker, holds_data))
        return len(arrays) - 1


def argument_offsets(caller: Operation) -> list[int]:
    """Where in its `reads` each callee's arguments begin. A conditional reads its selector first."""
    if caller.kind != "conditional":
        return [0] * len(caller.callees)
    offsets = [1]
    for branch in caller.callees[:-1]:
        offsets.append(offsets[-1] + branch.argument_count)
    return offsets


def _stated(module: Module, caller: Operation) -> dict[int, tuple[int, Index]]:
    """The aliasing that a start around a call states, by the result's number."""
    sources = updated_operands(module, caller.instruction)
    leaves = opcodes.result_shape(caller.instruction).leaves() if sources else ()
    return {number: sources[index] for number, (index, _) in enumerate(leaves) if index in sources}
