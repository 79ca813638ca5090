"""Judges whether one module is a legal reordering of another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.lowering.edges import Reason
from autoreorder.lowering.equivalence import PLUMBING, Comparison
from autoreorder.lowering.graph import Graph
from autoreorder.lowering.group_edges import keeps_input_order
from autoreorder.lowering.groups import Groups
from autoreorder.lowering.lower import grouped_graphs
from autoreorder.lowering.problems import as_written, grouped_problem
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.legality import Fault, broken_edges, faults
from autoreorder.model.problem import DONE, NONE, START, Order, Problem, identity, integers, positions
from autoreorder.options import Options
from autoreorder.rewrites.inlining import inline_calls
from autoreorder.rewrites.streams import clear_inside_stream_calls


def find_faults(original: Module, reordered: Module, options: Options) -> list[str]:
    """Each broken rule as a sentence."""
    calls = {each.name for c in opcodes.sequences(reordered) for each in c.instructions if each.opcode == "call"}
    prepared = inline_calls(clear_inside_stream_calls(original), calls)
    return list(_faults(prepared, grouped_graphs(prepared, options, []), reordered))


def _faults(original: Module, graphs: Iterable[tuple[Graph, Groups]], reordered: Module) -> Iterator[str]:
    if original.donated != reordered.donated:
        yield "input_output_alias was changed"
    for key in ("num_partitions", "replica_count") if not (original.origin or reordered.origin) else ():
        if original.attributes.get(key, "1") != reordered.attributes.get(key, "1"):  # a proto has neither
            yield f"{key} was changed"
    if original.is_scheduled and not reordered.is_scheduled:
        yield "is_scheduled=true is missing, so XLA would not keep the order"
    comparison = Comparison(original, reordered)
    for graph, groups in graphs:
        old = graph.computation
        new = reordered.entry if old is original.entry else reordered.computations.get(old.name)
        if new is None:
            yield f"computation {old.name} is missing"
        elif differences := list(comparison.differences(old, new)):
            yield from differences
        else:
            yield from _order_faults(graph, groups, new, comparison.added_starts(old, new))


def _order_faults(graph: Graph, groups: Groups, new: Computation, starts: dict[str, Instruction]) -> Iterator[str]:
    grouped, source = grouped_problem(graph, groups, with_phases=False)
    order = _order_of(graph, new, starts)
    name = [instruction.name for instruction in graph.instructions]
    problem = Problem(tuple(graph.nodes), (), grouped.max_in_flight)
    position = positions(order)
    kept_orders = [
        e
        for each in groups.values()
        if keeps_input_order(graph, each)
        for e in pairwise(each)
        if e[0] not in graph.nodes[e[1]].predecessors
    ]
    graph.reasons |= dict.fromkeys(kept_orders, Reason.GROUP_ORDER)
    for edge in broken_edges(problem, order) + [(a, b) for a, b in kept_orders if position[a] > position[b]]:
        if (reason := graph.reasons.get(edge, "a data dependency")) is not Reason.ROUNDING:
            yield f"{name[edge[0]]} must precede {name[edge[1]]}: {reason}"
    for gemm, others in graph.dependencies.addend_users():
        nodes = [graph.last[each.name] for each in (gemm, *others)]
        if (max(nodes) == nodes[0]) != (position[nodes].argmax() == 0):
            yield f"{gemm.name} must be the last to touch its addend exactly if it was: {Reason.ROUNDING}"
    yield from _network_faults(graph, problem, order, new, starts)
    annotated = source.fold(source.unfolded_input[order])
    if (annotated != source.input_order).any():  # an order that was left alone is not blamed for the input's faults
        yield from _annotation_faults(grouped, source, annotated)


def _order_of(graph: Graph, new: Computation, starts: dict[str, Instruction]) -> Order:
    """Plumbing that the other module spells differently is taken to follow its predecessors at once."""
    written_at = {instruction.name: at for at, instruction in enumerate(new.instructions)}
    place: list[int] = []
    for node, instruction in enumerate(graph.instructions):
        name = instruction.name
        if instruction.is_implicit or (instruction.opcode in PLUMBING and name not in written_at):
            place.append(max((place[earlier] for earlier in graph.nodes[node].predecessors), default=0))
        else:
            place.append(written_at[starts[name].name if name in starts and graph.first[name] == node else name])
    return integers(np.argsort(place, kind="stable"))


def _network_faults(
    graph: Graph, problem: Problem, order: Order, new: Computation, starts: dict[str, Instruction]
) -> Iterator[str]:
    blocking = {}
    for start, node in enumerate(graph.nodes):
        if node.role == START:
            name = graph.instructions[start].name
            now = starts.get(name) or new.by_name[name]
            blocking[start] = node._replace(blocks=not opcodes.is_start(now) or opcodes.is_marked_sync(now))
    found = faults(problem.with_nodes(blocking), order)
    inherited = faults(as_written(problem), identity(len(order))) & Fault.SHARED_TIME
    excused = {_start_of(graph, node) for node in np.flatnonzero(inherited).tolist()}
    crowded = dict.fromkeys(_start_of(graph, node) for node in np.flatnonzero(found & Fault.SHARED_TIME).tolist())
    for start in (start for start in crowded if start not in excused):
        yield f"{graph.instructions[start].name} shares time with another collective, and one of them is synchronous"
    for start in np.flatnonzero(found & Fault.IN_FLIGHT).tolist():
        yield f"{graph.instructions[start].name} starts with {problem.max_in_flight} collectives in flight already"
    position, work_before = positions(order), np.cumsum(problem.arrays.is_work[order])
    for start, node in blocking.items():
        if not graph.nodes[start].blocks or node.blocks:
            continue
        # With no partner, it was split although it may not be.
        if node.partner == NONE or work_before[position[node.partner] - 1] > work_before[position[start]]:
            yield f"{graph.instructions[start].name} must be synchronous"


def _start_of(graph: Graph, node: int) -> int:
    return graph.nodes[node].partner if graph.nodes[node].role == DONE else node


def _annotation_faults(problem: Problem, source: SourceMap, order: Order) -> Iterator[str]:
    if not problem.is_annotated:
        return
    found = faults(problem, order)
    for group in sorted({problem.nodes[node].group for node in np.flatnonzero(found & Fault.GROUP).tolist()}):
        members = ", ".join(
            dict.fromkeys(source.instruction(i).name for i, n in enumerate(problem.nodes) if n.group == group)
        )
        yield f"scheduling group {source.group_ids[group]} is not one block: {members}"
    for node in np.flatnonzero(found & Fault.HINT).tolist():
        hinted = source.instruction(node)
        yield f"{hinted.name} is not where schedule={hinted.attribute('schedule')} puts it"
