"""Judges whether an order honours the user's scheduling groups and hints. All else is the verifier's to judge."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Module
from autoreorder.lowering.edges import Reason
from autoreorder.lowering.graph import Graph
from autoreorder.lowering.group_edges import keeps_input_order
from autoreorder.lowering.groups import Groups
from autoreorder.lowering.lower import grouped_graphs
from autoreorder.lowering.problems import grouped_problem
from autoreorder.model.legality import Fault, faults
from autoreorder.model.problem import Order, integers, positions
from autoreorder.rewrites.inlining import inline_calls
from autoreorder.rewrites.streams import clear_inside_stream_calls
from autoreorder.target import Target

# A malformed value of the last is an error, here as in a search.
_MARKS = (opcodes.GROUP_ATTRIBUTE, "schedule=SCHEDULE_", "_xla_send_recv_validation")


def annotation_faults(original: Module, reordered: Module, target: Target) -> list[str]:
    """Each as a sentence. Instructions are found by name, so a sequence that has lost one is not judged."""
    if not _is_annotated(original):
        return []
    calls = {each.name for c in opcodes.sequences(reordered) for each in c.instructions if each.opcode == "call"}
    prepared = inline_calls(clear_inside_stream_calls(original), calls)
    found: list[str] = []
    for graph, groups in grouped_graphs(prepared, target, []):
        old = graph.computation
        new = reordered.entry if old is prepared.entry else reordered.computations.get(old.name)
        if new and (order := _order_in(new, graph)) is not None:
            found += _faults(graph, groups, order)
    return found


def _is_annotated(module: Module) -> bool:
    text = "".join([each.attribute_text for c in opcodes.sequences(module) for each in c.instructions])
    return any(mark in text for mark in _MARKS)


def _order_in(new: Computation, graph: Graph) -> Order | None:
    """A view that the other module spells differently is taken to follow its predecessors at once."""
    written_at = {instruction.name: at for at, instruction in enumerate(new.instructions)}
    starts = {done.name: start for start, done in opcodes.dones_by_start(new).items()}
    place: list[int] = []
    for node, instruction in enumerate(graph.instructions):
        name = instruction.name
        if instruction.is_implicit or (name not in written_at and instruction.opcode in opcodes.VIEWS):
            place.append(max((place[earlier] for earlier in graph.nodes[node].predecessors), default=0))
        elif name not in written_at:
            return None
        else:
            is_split = name in starts and not opcodes.is_done(instruction) and graph.first[name] == node
            place.append(written_at[starts[name] if is_split else name])
    return integers(np.argsort(place, kind="stable"))


def _faults(graph: Graph, groups: Groups, order: Order) -> Iterator[str]:
    position = positions(order)
    for members in (each for each in groups.values() if keeps_input_order(graph, each)):
        for a, b in pairwise(members):
            if position[a] > position[b]:
                yield f"{graph.instructions[a].name} must precede {graph.instructions[b].name}: {Reason.GROUP_ORDER}"
    problem, source = grouped_problem(graph, groups, with_phases=False)
    folded = source.fold(source.unfolded_input[order])
    if not problem.is_annotated or (folded == source.input_order).all():  # the input is not blamed for its own faults
        return
    found = faults(problem, folded)
    for group in sorted({problem.nodes[node].group for node in np.flatnonzero(found & Fault.GROUP).tolist()}):
        names = dict.fromkeys(source.instruction(i).name for i, n in enumerate(problem.nodes) if n.group == group)
        yield f"scheduling group {source.group_ids[group]} is not one block: {', '.join(names)}"
    for node in np.flatnonzero(found & Fault.HINT).tolist():
        hinted = source.instruction(node)
        yield f"{hinted.name} is not where schedule={hinted.attribute('schedule')} puts it"
