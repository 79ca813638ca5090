"""XLA's values and buffers for a module (`hlo_dataflow_analysis.cc` and `hlo_alias_analysis.cc`), whatever its orders.

`storage.py` asks what an order must respect. This asks what XLA will allocate, so it keeps XLA's own distinctions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from autoreorder.allocation.assignment import COLLECTIVE_SPACE, DONATED, FIXED, RESULT, TEMPORARY
from autoreorder.allocation.call_sites import CallSites, Site
from autoreorder.allocation.memory_spaces import collective_memory
from autoreorder.allocation.overwriting import overwritable
from autoreorder.allocation.post_order import FinalGraph, final_graph
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index, Shape, tuple_of
from autoreorder.lowering.aliasing import Sharing, forced_sharing
from autoreorder.rewrites.async_pairs import Choice


@dataclass(eq=False, slots=True)
class Value:
    """An array, or a tuple's table of pointers."""

    site: Site
    maker: Instruction
    shape: Shape
    birth: int
    uses: list[int]
    elements: tuple[Value, ...] = ()
    role: int = TEMPORARY
    space: int = 0  # if it is not the layout's
    is_wrapped: bool = False  # it is made inside an async start
    is_async_only: bool = False
    operands: tuple[Value, ...] = ()
    victims: list[tuple[Value, bool]] = field(default_factory=list)  # and whether no view stands between
    same_as: Value | None = None  # what a loop hands through unchanged is one value
    shares_with: Value | None = None

    def at(self, index: Index) -> Value:
        return self.elements[index[0]].at(index[1:]) if index else self

    def parts(self, index: Index = ()) -> Iterator[tuple[Index, Value]]:
        yield index, self
        for step, element in enumerate(self.elements):
            yield from element.parts((*index, step))

    def live_until(self, point: int) -> None:
        self.uses.append(point)
        for element in self.elements:
            element.live_until(point)

    @property
    def original(self) -> Value:
        found = self
        while found.same_as:
            found = found.same_as
        return found

    @property
    def buffer(self) -> Value:
        """The one value that stands for all at its address."""
        found = self
        while found.shares_with:
            found.shares_with = found.shares_with.shares_with or found.shares_with
            found = found.shares_with
        return found

    def share(self, other: Value) -> None:
        if self.buffer is not other.buffer:
            self.buffer.shares_with = other.buffer


class ValueMaker:
    """What buffer assignment's analysis and rematerialization's have in common."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.values: list[Value] = []
        self.in_place: list[tuple[Value, Value]] = []  # (result, operand), unless the result's maker turns synchronous

    def define(self, site: Site, maker: Instruction, shape: Shape, birth: int) -> Value:
        value = Value(site, maker, shape, birth, [birth])
        self.values.append(value)
        if shape.is_tuple:
            value.elements = tuple([self.define(site, maker, element, birth) for element in shape.elements])
        return value

    def table(self, site: Site, maker: Instruction, shape: Shape, elements: tuple[Value, ...]) -> Value:
        birth = site.first[maker.name]
        self.values.append(Value(site, maker, shape, birth, [birth], elements))
        return self.values[-1]

    def wrapping(self, site: Site, start: Instruction, operands: list[Value], result: Value) -> Value:
        """The start's own value: tables, contexts, and its operands beside its result."""
        at, birth = opcodes.result_index(start), site.first[start.name]
        if not at:
            return result
        first, parts = len(self.values), []
        for step, shape in enumerate(start.shape.elements):
            if step == at[0]:
                parts.append(result)
            elif step != 1 - at[0] or start.opcode == "recv":
                parts.append(self.define(site, start, shape, birth))
            else:
                parts.append(self.table(site, start, shape, tuple(operands)) if shape.is_tuple else operands[0])
        whole = self.table(site, start, start.shape, tuple(parts))
        for value in self.values[first:]:
            value.is_async_only = True
        return whole

    def finished(self, site: Site, done: Instruction, pending: Value) -> Value:
        if done.opcode == "send-done":
            return self.define(site, done, done.shape, site.first[done.name])
        if done.opcode == "recv-done":
            return self.table(site, done, done.shape, (pending.elements[0], pending.elements[-1]))
        if pending.original.is_async_only:
            return pending.at(opcodes.result_index(pending.original.maker))
        if done.opcode == "all-reduce-done" and pending.shape.size_bytes == done.shape.size_bytes:
            return pending
        return pending.elements[0 if done.opcode == "copy-done" else 1]  # it was started before a loop


class Dataflow(ValueMaker):
    def __init__(self, sites: CallSites, folds_tuples: bool, is_in_place: Choice, user_buffers: bool) -> None:
        """`is_in_place` tells whether a bare all-reduce, once split, overwrites its operand."""
        super().__init__(sites.module)
        self.is_in_place, self.user_buffers = is_in_place, user_buffers
        self.refilled: dict[Instruction, int] = {}  # by loop: the carried bytes that its body makes anew
        self.graph: Callable[[Computation], FinalGraph] = cache(lambda each: final_graph(each, folds_tuples))
        self._trace_entry(sites.sites[0])

    def _trace_entry(self, site: Site) -> None:
        arguments = [self.define(site, each, each.shape, site.beginning) for each in site.computation.parameters]
        result = self.trace(site, arguments)
        for _, value in result.parts():
            value.role = max(value.role, RESULT)
        for _, value in (part for argument in arguments for part in argument.parts()):
            value.role = FIXED
        results = dict(result.parts())
        for index, (number, inner) in self.module.donated.items():
            argument = dict(arguments[number].parts()).get(inner) if number < len(arguments) else None
            if argument and index in results:
                argument.role = DONATED
                results[index].share(argument)

    def trace(self, site: Site, arguments: list[Value]) -> Value:
        graph, found = self.graph(site.computation), {}
        for name, names in graph.operands.items():
            instruction = site.computation.by_name[name]
            try:
                if instruction.opcode == "parameter":
                    found[name] = arguments[instruction.number]
                else:
                    found[name] = self.result(site, instruction, [found[operand] for operand in names])
            except IndexError:
                raise self.module.error(instruction, "its shape does not fit its operands or its callee") from None
            found[name].live_until(site.last[name])
        found[graph.root].live_until(site.end)
        return found[graph.root]

    def result(self, site: Site, instruction: Instruction, operands: list[Value]) -> Value:
        opcode = instruction.opcode
        if opcode == "get-tuple-element":
            return operands[0].elements[instruction.number]
        if opcode == "tuple":
            return self.table(site, instruction, instruction.shape, tuple(operands))
        if opcode in opcodes.CONTROL_FLOW and instruction.name not in site.pairs:
            return self.called(site, instruction, operands)
        for operand in operands:
            operand.live_until(site.finish(instruction))
        if opcode in opcodes.FORWARDERS or opcodes.is_update(instruction):
            return operands[0]
        if opcode == "copy" and instruction.shape.is_tuple:
            return self.table(site, instruction, instruction.shape, operands[0].elements)
        if opcodes.is_done(instruction):
            return self.finished(site, instruction, operands[0])
        if opcodes.is_start(instruction) or instruction.name in site.pairs:
            return self.started(site, instruction, operands)
        return self.computed(site, instruction, operands)

    def computed(self, site: Site, instruction: Instruction, operands: list[Value]) -> Value:
        result = self.define(site, instruction, opcodes.result_shape(instruction), site.first[instruction.name])
        if instruction.opcode == "constant":
            for _, value in result.parts():
                value.role = FIXED
            return result
        if not result.elements:
            result.operands = tuple(operands)
        for index, (number, inner) in self.sharing(instruction).items():
            result.at(index).share(operands[number].at(inner))
        work = opcodes.wrapped(self.module, instruction)
        for value in collective_memory(instruction, work, operands, result.elements or (result,), self.user_buffers):
            value.space = COLLECTIVE_SPACE
        if instruction.name in site.pairs or not opcodes.is_start(instruction):
            self.note_victims(site, instruction, operands, result)
        return result

    def sharing(self, instruction: Instruction) -> Sharing:
        """What is in place whether or not it is asynchronous."""
        if opcodes.kind(self.module, instruction) == "all-reduce":
            return {}
        return forced_sharing(self.module, instruction, reduces_in_place=False)

    def note_victims(self, site: Site, instruction: Instruction, operands: list[Value], result: Value) -> None:
        sources = [site.computation.by_name[name] for name in self.graph(site.computation).operands[instruction.name]]
        for index, number in overwritable(self.module, instruction, [each.shape for each in sources]):
            source, victim = sources[number], operands[number]
            is_direct = victim.maker is source or site.dones.get(victim.maker.name) is source
            result.at(index).victims.append((victim, is_direct))

    def started(self, site: Site, start: Instruction, operands: list[Value]) -> Value:
        """A collective that may be split is traced as its start and its done in one."""
        first = len(self.values)
        if start.name in site.callees:
            result = self.called(site, start, operands)
        else:
            result = self.computed(site, start, operands)
        is_generic = start.opcode not in opcodes.POINT_TO_POINT and start.opcode != "copy-start"
        for value in self.values[first:]:
            value.uses.append(site.finish(start))
            value.is_wrapped |= is_generic and value.site is site
        if opcodes.kind(self.module, start) == "all-reduce":
            self.note_in_place(site, start, operands, result)
        is_bare = not opcodes.is_start(start)
        tables = [(result, result), tuple(operands)] if is_bare else []
        if result.elements and (is_bare or start.shape.elements[0].is_tuple):
            tables += [result.elements] * 2  # the start and the done each repeat the wrapped instruction's
        for elements in tables:
            self.table(site, start, tuple_of(), elements).is_async_only = True
        return self.wrapping(site, start, operands, result)

    def note_in_place(self, site: Site, start: Instruction, operands: list[Value], result: Value) -> None:
        if opcodes.is_start(start):
            is_in_place = not opcodes.result_index(start) or "operand_aliasing" in start.attribute_text
        else:
            is_in_place = self.is_in_place(site.computation, start)
        if is_in_place:
            self.in_place += zip(result.elements or (result,), operands, strict=False)

    def called(self, site: Site, caller: Instruction, operands: list[Value]) -> Value:
        callees, kind = site.callees[caller.name], opcodes.kind(self.module, caller)
        if kind == "call":
            return self.trace(callees[0], operands)
        if kind == "while":
            return self.looped(site, caller, operands[0])
        for operand in operands:
            operand.live_until(site.first[caller.name])
        branches = [self.trace(callee, [operands[1 + branch]]) for branch, callee in enumerate(callees)]
        result = self.define(site, caller, opcodes.result_shape(caller), site.first[caller.name])
        for index, value in result.parts():
            sources = [branch.at(index).original for branch in branches]
            for source in sources:
                value.share(source)
            if all(source is sources[0] for source in sources):
                value.same_as = sources[0]
        return result

    def looped(self, site: Site, loop: Instruction, initial: Value) -> Value:
        """An element that the body changes has new values at both parameters and at the loop, all in one buffer."""
        condition, body = site.callees[loop.name]
        tested, carried = (
            self.define(each, each.computation.parameters[0], initial.shape, each.beginning)
            for each in (condition, body)
        )
        self.trace(condition, [tested])
        returned = self.trace(body, [carried])
        result = self.define(site, loop, initial.shape, site.first[loop.name])
        initial.live_until(body.first[body.computation.parameters[0].name])
        self.refilled[loop] = sum(
            inner.shape.size_bytes
            for index, inner in carried.parts()
            if not inner.elements and returned.at(index).buffer is not inner.buffer
        )
        for index, inner in carried.parts():
            given, made = initial.at(index), returned.at(index)
            is_unchanged = made.original is inner
            made.share(given)
            for value in (tested.at(index), inner, result.at(index)):
                value.share(given)
                value.same_as = given if is_unchanged else None
        return result
