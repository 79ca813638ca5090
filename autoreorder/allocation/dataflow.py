"""XLA's values and buffers for a module (`hlo_dataflow_analysis.cc` and `hlo_alias_analysis.cc`), whatever its orders.

`lowering/storage.py` asks what an order must respect. This asks what XLA will allocate, so it keeps XLA's own
distinctions: a tuple's table of pointers is a value too, and a value reaches into the computations that are called.
"""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property, lru_cache

import numpy as np

from autoreorder.allocation.assignment import COLLECTIVE_SPACE, DONATED, FIXED, RESULT, Births, HloValues, united
from autoreorder.allocation.clock import Clock, Site
from autoreorder.allocation.final_graph import ComputationOrders, FinalGraph, Owner, final_graph
from autoreorder.allocation.overwriting import collective_memory, overwritable
from autoreorder.allocation.rules import AllocationRules
from autoreorder.allocation.values import ValueMaker
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Shape, tuple_of
from autoreorder.lowering.aliasing import forced_sharing
from autoreorder.model.lists import Lists
from autoreorder.model.problem import NONE
from autoreorder.model.vectors import Integers, columns, identity, integers, positions, zeros
from autoreorder.rewrites.async_pairs import InstructionFilter

_POSITIONS = 1 << 32  # more than any computation has instructions
_EMPTY = tuple_of()


class Dataflow(ValueMaker):
    def __init__(
        self, clock: Clock, rules: AllocationRules, is_final: bool, is_in_place: InstructionFilter, user_buffers: bool
    ) -> None:
        """`is_in_place` tells whether a bare all-reduce, once split, overwrites its operand."""
        super().__init__(clock)
        self.rules, self.is_in_place, self.user_buffers = rules, is_in_place, user_buffers
        self._simplifies_tuples = not (rules.is_before_0_12 or is_final)
        self._uses: list[tuple[Integers, Integers]] = []  # values, and points until which they live with their elements
        self._more_uses: list[tuple[int, int]] = []
        self._in_flight: list[tuple[int, int]] = []  # a value alone, and the start until whose done it lives
        self._operands: list[tuple[Integers, Integers]] = []  # results, and those whose allocations they try first
        self._victims: list[tuple[int, int, bool]] = []  # a result, an operand, and whether no view stands between
        self._shares_with: dict[int, int] = {}
        self._roles: dict[int, int] = {}
        self._pooled: list[int] = []  # those in the collectives' memory space
        self._births: dict[int, int] = {}  # of those that are not born at their maker's first point
        self._wrapped: set[int] = set()  # those that are made inside an async start
        self._wrappers: dict[Site, set[int]] = defaultdict(set)
        self._phis: dict[Owner, list[int]] = {}  # by loop or conditional: the values in which others meet
        self._refilled: dict[Owner, int] = {}  # by loop: the carried bytes that its body makes anew
        self._trace_entry(clock.sites[0])

    def _graph(self, site: Site) -> FinalGraph:
        return final_graph(site.flow, self._simplifies_tuples)

    def _buffer(self, value: int) -> int:
        """The one value that stands for all at its address."""
        shares = self._shares_with
        while value in shares:
            shares[value] = shares.get(shares[value], shares[value])
            value = shares[value]
        return value

    def _share(self, value: int, other: int) -> None:
        if (own := self._buffer(value)) != (other := self._buffer(other)):
            self._shares_with[own] = other

    def _argument(self, site: Site, parameter: Instruction, shape: Shape) -> int:
        value = self.define(site.base + site.flow.position[parameter.name], shape)
        self._births |= dict.fromkeys(range(value, len(self.maker)), site.beginning)
        return value

    def _trace_entry(self, site: Site) -> None:
        arguments = [self._argument(site, each, each.shape) for each in site.flow.computation.parameters]
        given, results = len(self.maker), dict(self.parts(self._trace(site, arguments)))
        self._roles = dict.fromkeys(results.values(), RESULT) | self._roles | dict.fromkeys(range(given), FIXED)
        for index, (number, inner) in self.module.donated.items():
            argument = dict(self.parts(arguments[number])).get(inner) if number < len(arguments) else None
            if argument is not None and index in results:
                self._roles[argument] = DONATED
                self._share(results[index], argument)

    def _trace(self, site: Site, arguments: list[int]) -> int:
        (operands, rank, root), elements = self._graph(site), self.elements
        held, readers, computed = [NONE] * len(rank), list[int](), list[int]()
        try:
            for at, each in enumerate(site.flow.instructions):
                opcode = each.opcode
                if rank[at] == NONE:
                    continue
                if opcode == "get-tuple-element":
                    held[at] = elements[held[operands[at][0]]][each.number]
                elif opcode == "bitcast":
                    held[at] = held[operands[at][0]]
                elif opcode == "parameter":
                    held[at] = arguments[each.number]
                elif at in site.callees and opcode in opcodes.CONTROL_FLOW and at not in site.pairs:
                    held[at] = self._called(site, at, [held[operand] for operand in operands[at]])
                else:
                    readers.append(at)
                    held[at] = self._result(site, at, each, [held[operand] for operand in operands[at]], computed)
        except IndexError:
            raise self.module.error(each, "its shape does not fit its operands or its callee") from None
        values, listed, is_left = integers(held), Lists.of(operands), integers(rank) != NONE
        read, (made, results) = listed.taken(integers(readers)), integers(computed).reshape(-1, 2).T
        finish = self.clock.finish[site.base + integers(readers)]
        self._uses += (values[is_left], site.last[is_left]), (values[read.values], finish[read.owners])
        self._more_uses.append((held[root], site.end))
        tried = listed.taken(made)
        self._operands.append((results[tried.owners], values[tried.values]))
        return held[root]

    def _result(self, site: Site, at: int, each: Instruction, operands: list[int], computed: list[int]) -> int:
        """`computed` gains the position and the value of each array that is a whole result."""
        opcode, maker = each.opcode, site.base + at
        if opcode == "tuple":
            return self.table(maker, each.shape, tuple(operands))
        if opcode in opcodes.FORWARDERS or opcodes.is_update(each):
            return operands[0]
        if opcode == "copy" and each.shape.is_tuple:
            return self.table(maker, each.shape, self.elements[operands[0]])
        if opcode.endswith("-done"):
            return self.finished(maker, operands[0])
        first, is_start = len(self.maker), opcodes.is_start(each)
        if at in site.callees:
            result = self._called(site, at, operands)
        else:
            result = self.define(maker, opcodes.result_shape(each) if is_start else each.shape)
            computed += () if self.elements[result] else (at, result)
            self._note_sharing(site, at, each, operands, result)
        return self._started(site, at, operands, result, first) if is_start or at in site.pairs else result

    def _note_sharing(self, site: Site, at: int, each: Instruction, operands: list[int], result: int) -> None:
        if each.opcode == "constant":
            self._roles |= dict.fromkeys(range(result, len(self.maker)), FIXED)
            return
        sharing = forced_sharing(self.module, each, reduces_in_place=False)
        if sharing and opcodes.kind(self.module, each) != "all-reduce":  # that one only while it is asynchronous
            for index, (number, inner) in sharing.items():
                self._share(self.at(result, index), self.at(operands[number], inner))
        if each.opcode != "fusion":
            results = self.elements[result] or (result,)
            self._pooled += collective_memory(self.module, each, operands, results, self.user_buffers)
        if each.opcode == "fusion" or at in site.pairs or not opcodes.is_start(each):
            for index, number in overwritable(self.module, each, site.flow.computation):
                # A done is a view of what its start made, unless the two become one synchronous collective.
                source, maker = self._graph(site).operands[at][number], self.maker[operands[number]] - site.base
                is_adjacent = maker in (source, site.flow.start[source])
                is_direct = is_adjacent and (maker in site.pairs or not opcodes.is_start(site.flow.instructions[maker]))
                self._victims.append((self.at(result, index), operands[number], is_direct))

    def _started(self, site: Site, at: int, operands: list[int], result: int, first: int) -> int:
        """A collective that may be split is traced as its start and its done in one. Its values begin at `first`."""
        start, maker, made = site.flow.instructions[at], site.base + at, range(first, len(self.maker))
        self._in_flight += [(value, maker) for value in made]
        if start.opcode not in opcodes.POINT_TO_POINT and start.opcode != "copy-start":
            self._wrapped.update(value for value in made if self.maker[value] == maker)
            self._wrappers[site].add(at)
        is_bare, results = not opcodes.is_start(start), self.elements[result]
        if opcodes.kind(self.module, start) == "all-reduce" and (
            self.is_in_place(site.flow.computation, start)
            if is_bare
            else not opcodes.result_index(start) or "operand_aliasing" in start.attribute_text
        ):
            self.in_place += zip(results or (result,), operands, strict=False)
        tables = [(result, result), tuple(operands)] if is_bare else []
        if results and (is_bare or start.shape.elements[0].is_tuple):
            tables += [results] * 2  # the start and the done each repeat the wrapped instruction's
        self.async_only.update([self.table(maker, _EMPTY, elements) for elements in tables])
        return self.wrapping(maker, operands, result)

    def _called(self, site: Site, at: int, operands: list[int]) -> int:
        caller, callees = site.flow.instructions[at], site.callees[at]
        if (kind := opcodes.kind(self.module, caller)) == "call":
            return self._trace(callees[0], operands)
        if kind == "while":
            return self._looped(site, at, operands[0])
        self._more_uses += [(operand, int(site.first[at])) for operand in operands]
        branches = [self._trace(callee, [operands[1 + branch]]) for branch, callee in enumerate(callees)]
        result = self.define(site.base + at, opcodes.result_shape(caller))
        self._phis[site, at] = list(range(result, len(self.maker)))
        for index, value in self.parts(result):
            sources = [self.original(self.at(branch, index)) for branch in branches]
            for source in sources:
                self._share(value, source)
            if len(set(sources)) == 1:
                self.same_as[value] = sources[0]
        return result

    def _looped(self, site: Site, at: int, initial: int) -> int:
        """An element that the body changes has new values at both parameters and at the loop, all in one buffer."""
        (condition, body), shape = site.callees[at], self.shape[initial]
        tested, carried = (self._argument(e, e.flow.computation.parameters[0], shape) for e in (condition, body))
        parameters = range(tested, len(self.maker))
        self._trace(condition, [tested])
        returned = self._trace(body, [carried])
        result = self.define(site.base + at, shape)
        self._phis[site, at] = [*parameters, *range(result, len(self.maker))]
        self._more_uses.append((initial, int(self.clock.first[self.maker[carried]])))
        parts = [(inner, self.at(initial, index), self.at(returned, index)) for index, inner in self.parts(carried)]
        remade = (inner for inner, _, made in parts if self._buffer(made) != self._buffer(inner))
        self._refilled[site, at] = sum(self.shape[inner].size_bytes for inner in remade if not self.elements[inner])
        for inner, given, made in parts:
            copies = [inner + whole - carried for whole in (tested, carried, result)]  # all three are laid out alike
            if self.original(made) == inner:
                self.same_as |= dict.fromkeys(copies, given)
            for value in (made, *copies):
                self._share(value, given)
        return result

    @cached_property
    def kept(self) -> Integers:
        """The values that XLA has: those that are the same as no other."""
        return np.flatnonzero(~self.flags(set(self.same_as)))

    def as_arrays(self, size: Integers) -> HloValues:
        kept, count, clock = self.kept, len(self.kept), self.clock
        number = zeros(len(self.maker))
        number[kept] = identity(count)
        number[list(self.same_as)] = number[list(map(self.original, self.same_as))]
        makers, role, space = integers(self.maker), zeros(count), zeros(count)
        np.maximum.at(role, number[list(self._roles)], integers(list(self._roles.values())))
        spaces = integers([_layout_space(shape.text) if "S(" in shape.text else 0 for shape in self.shape])
        spaces[self._pooled] = COLLECTIVE_SPACE
        is_table = np.array([shape.is_tuple for shape in self.shape], np.bool_)
        np.maximum.at(space, number, spaces * ~is_table)
        birth = clock.first[makers]
        birth[list(self._births)] = list(self._births.values())
        used, points = self.with_elements(*map(np.concatenate, zip(*self._uses, columns(self._more_uses), strict=True)))
        flying, starts = columns(self._in_flight)
        used = np.concatenate((number, number[used], number[flying]))
        results, operands = map(np.concatenate, zip(*self._operands, strict=True))
        writers, victims, is_direct = columns(self._victims, 3)
        return HloValues(
            *self._forms(makers, birth),
            size=size[kept],
            is_async_only=self.flags(self.async_only)[kept],
            pair=clock.pair[makers[kept]],
            buffer=number[united(identity(len(makers)), columns(self._shares_with.items()).T)[kept]],
            role=role,
            space=space,
            is_table=is_table[kept],
            uses=Lists.of_distinct(used, np.concatenate((birth, points, clock.finish[starts])), count),
            operands=Lists.of_pairs(number[results], number[operands], count),
            victims=Lists.of_pairs(number[writers], number[victims], count),
            is_direct=is_direct[np.argsort(number[writers], kind="stable")] > 0,
            in_place=number[columns(self.in_place).T],
            has_reducers=_has_reducers(self.module),
            hosts=(RESULT,) * self.rules.fills_results + (DONATED,) * self.rules.fills_donated,
        )

    def _forms(self, makers: Integers, birth: Integers) -> tuple[Births, Births]:
        """Of the kept values. A collective that is made synchronous stands where its done did."""
        clock, kept, is_old = self.clock, self.kept, self.rules.is_before_0_12
        orders = ComputationOrders(self.module, clock.sites[0], self._graph, self._wrappers)
        called = orders.call_graph()
        phis = [value for part in orders.dataflow() for value in self._phis.get(part, ())]
        rank = np.concatenate([self._graph(site).rank for site in clock.sites])
        is_wrapped, is_pair = self.flags(self._wrapped), clock.pair[makers] != NONE
        places = np.stack((rank[makers], rank[np.where(is_pair, clock.done[makers], makers)]))
        is_inside = np.stack((is_wrapped, is_wrapped & ~is_pair))

        def owners(order: list[Owner]) -> Integers:
            """By form and value: its computation's place in the order."""
            own, wrapped = zeros(2, len(rank))
            for number, (site, at) in enumerate(order):
                if at == NONE:
                    own[site.base : site.base + len(site.first)] = number
                else:
                    wrapped[site.base + at] = number
            return integers(np.where(is_inside, wrapped[makers], own[makers]))

        ids = owners(orders.by_age() if self.rules.numbers_by_age else called) * _POSITIONS + places
        ids[:, phis] = len(called) * _POSITIONS + identity(len(phis))
        number = positions(np.argsort(ids[:, kept], axis=None, kind="stable")).reshape(2, -1)
        births = np.stack((birth, np.where(is_pair, clock.finish[makers], birth)))
        fields = [
            each[:, kept] for each in (births, integers(is_inside) * is_old, places - owners(called) * _POSITIONS)
        ]
        asynchronous, synchronous = (Births(*each) for each in zip(*fields, number, strict=True))
        return asynchronous, synchronous

    def reusable_bytes(self) -> int:
        """The most by which live bytes can exceed XLA's allocation, so that a floor of one bounds the other.

        XLA may keep temporaries in results, write over an operand, and use what a call holds while it stands empty.
        """

        def idle(site: Site) -> int:
            found, flow = [0], site.flow
            for at, callees in site.callees.items():
                given = sum(flow.instructions[each].shape.size_bytes for each in (at, *flow.operands[at]))
                found.append(self._refilled.get((site, at), given) + max(map(idle, callees)))
            return sum(found) if any(flow.done[at] != at or at in site.pairs for at in site.callees) else max(found)

        overwritten: dict[int, int] = defaultdict(int)
        for result in {result for result, _, _ in self._victims}:
            overwritten[self.maker[result]] += self.shape[result].size_bytes
        donated, rules = self.module.donated, self.rules
        arrays = ((at in donated, leaf) for at, leaf in self.module.entry.root.shape.leaves() if not leaf.on_host)
        hosts = (leaf for is_donated, leaf in arrays if (rules.fills_donated if is_donated else rules.fills_results))
        return sum(leaf.size_bytes for leaf in hosts) + idle(self.clock.sites[0]) + max(overwritten.values(), default=0)


@lru_cache(maxsize=1 << 12)
def _layout_space(shape_text: str) -> int:
    stated = re.search(r"S\((\d{1,9})\)", shape_text)
    return int(stated[1]) if stated else 0


def _has_reducers(module: Module) -> bool:
    callers = (each.opcode for body in module.computations.values() if body.called for each in body.prototype.callers)
    return any(opcode.split("-")[0] not in {*opcodes.CONTROL_FLOW, "async", "fusion"} for opcode in callers)
