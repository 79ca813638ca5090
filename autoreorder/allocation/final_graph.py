"""The module as buffer assignment meets it: with no barriers, and in the orders by which XLA breaks ties."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from autoreorder.allocation.clock import Site
from autoreorder.hlo.flow import Flow
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.opcodes import caller_order
from autoreorder.model.problem import NONE

_WRAPPER = re.compile(r"async_computation(?:\.(\d{1,9}))?")


class FinalGraph(NamedTuple):
    """By position. An instruction that is gone has the rank NONE."""

    operands: list[tuple[int, ...]]
    rank: list[int]  # in post-order
    root: int


def final_graph(flow: Flow, simplifies_tuples: bool) -> FinalGraph:
    known, key = flow.computation.analyses, (FinalGraph, simplifies_tuples)
    if key not in known:
        known[key] = _final_graph(flow, simplifies_tuples)
    found: FinalGraph = known[key]
    return found


def _final_graph(flow: Flow, simplifies_tuples: bool) -> FinalGraph:
    instructions, operands, stand_in = flow.instructions, flow.operands.copy(), dict[int, int]()
    emptied: set[int] = set()  # they go once they have no user
    for at, each in enumerate(instructions) if simplifies_tuples or "opt-barrier" in flow.computation.opcodes else ():
        read = operands[at]
        if stand_in and not stand_in.keys().isdisjoint(read):
            read = operands[at] = tuple([stand_in.get(operand, operand) for operand in read])
        if each.opcode == "opt-barrier":
            stand_in[at] = read[0]
        elif simplifies_tuples and each.opcode == "get-tuple-element" and instructions[read[0]].opcode == "tuple":
            stand_in[at] = operands[read[0]][each.number]
            emptied.add(read[0])
        elif simplifies_tuples and each.opcode == "tuple" and _is_put_back_together(instructions, operands, at):
            stand_in[at] = operands[read[0]][0]
            emptied.update(read)
    root = stand_in.get(flow.root, flow.root)
    used, unused = {root}, []
    for at in reversed(range(len(instructions))):
        if at not in stand_in and (at in used or at not in emptied):
            unused += [] if at in used else [at]
            used.update(operands[at])
    earlier, left = operands.copy(), used.union(unused)
    for at in (at for at, each in enumerate(instructions) if each.control_predecessors):
        pinned = (flow.position[name] for name in reversed(instructions[at].control_predecessors))
        earlier[at] = *filter(left.__contains__, (stand_in.get(each, each) for each in pinned)), *operands[at]
    return FinalGraph(operands, _post_order(earlier, [*unused, root]), root)


def _is_put_back_together(instructions: tuple[Instruction, ...], operands: list[tuple[int, ...]], at: int) -> bool:
    """Whether a tuple lists all the elements of one other, in their order."""
    parts = operands[at]
    if not parts or any(instructions[part].opcode != "get-tuple-element" for part in parts):
        return False
    (whole,) = operands[parts[0]]
    is_alike = len(instructions[whole].shape.elements) == len(parts) and not instructions[at].control_predecessors
    return is_alike and all(
        operands[part] == (whole,) and instructions[part].number == n for n, part in enumerate(parts)
    )


def _post_order(earlier: list[tuple[int, ...]], stack: list[int]) -> list[int]:
    """On the stack, `~at` stands for an instruction all of whose predecessors are above it."""
    rank, is_new, count = [NONE] * len(earlier), [True] * len(earlier), 0
    while stack:
        at = stack.pop()
        if at < 0:
            rank[~at], count = count, count + 1
        elif is_new[at]:
            is_new[at] = False
            stack.append(~at)
            stack += earlier[at][::-1]
    return rank


Owner = tuple[Site, int]  # a computation: what the async start at a position wraps, or with NONE the site itself


class ComputationOrders:
    """Each has callees before their callers. `wrappers` has the positions of each site's async starts."""

    def __init__(
        self, module: Module, entry: Site, graph: Callable[[Site], FinalGraph], wrappers: dict[Site, set[int]]
    ) -> None:
        self.module, self.entry, self.graph, self.wrappers = module, entry, graph, wrappers

    def call_graph(self) -> list[Owner]:
        """Depth first, in the order in which each computation stores its callers. A body precedes its condition."""
        key = caller_order(self.module)
        return list(self._depth_first(self.entry, lambda site, at: key(site.flow.instructions[at]), bodies_first=True))

    def dataflow(self) -> list[Owner]:
        """Depth first by post-order, as the values of loops and conditionals are numbered."""
        return list(self._depth_first(self.entry, lambda *_: 0))

    def by_age(self) -> list[Owner]:
        """As before JAX 0.12.2: a computation moves to the end when it gains a callee. A proto has that order.

        Text has not, but the numbers in the names of XLA's wrappers tell most of it. Ours stand before their caller.
        """
        if self.module.origin:
            rank = {name: number for number, name in enumerate(self.module.computations)}
            return sorted(self.dataflow(), key=lambda part: (rank[_name(*part)], part[1] == NONE))
        stored, ages = caller_order(self.module), dict[Owner, int]()

        def guess(site: Site, at: int) -> tuple[float, ...]:
            return () if at in site.pairs or at in site.callees else stored(site.flow.instructions[at])

        parts = list(self._depth_first(self.entry, guess))
        for site, at in parts:
            if numbered := _WRAPPER.fullmatch(_name(site, at)):
                ages[site, at] = int(numbered[1] or 0)
            inner = [ages.get((site, at), NONE), *(ages[callee, NONE] for callee in site.callees.get(at, ()))]
            ages[site, NONE] = max(ages.get((site, NONE), NONE), *inner)
        return sorted(parts, key=lambda part: ages.get(part, ages[part[0], NONE]))

    def _depth_first(self, site: Site, key: Callable[[Site, int], Any], bodies_first: bool = False) -> Iterator[Owner]:
        rank = self.graph(site).rank
        for at in sorted(self.wrappers[site].union(site.callees), key=lambda at: (key(site, at), rank[at])):
            callees, is_loop = site.callees.get(at, []), site.flow.instructions[at].opcode == "while"
            for callee in callees[::-1] if is_loop and bodies_first else callees:
                yield from self._depth_first(callee, key, bodies_first)
            yield site, at
        yield site, NONE


def _name(site: Site, at: int) -> str:
    """Of a part's computation, or of the site's where a start has none of its own."""
    is_wrapper = at != NONE and site.flow.instructions[at].opcode == "async-start"
    return site.flow.instructions[at].called[0] if is_wrapper else site.flow.computation.name
