"""From a computation's graph and groups to a problem that has a legal order, and the map that leads back."""

from __future__ import annotations

import heapq
from itertools import pairwise

import numpy as np

from autoreorder.errors import NoLegalOrderError
from autoreorder.hlo.module import Module
from autoreorder.lowering.edges import Reason
from autoreorder.lowering.graph import Graph, carried_arrays
from autoreorder.lowering.group_edges import hint_edges, keeps_input_order, phase_edges
from autoreorder.lowering.groups import Groups
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.construct import construct, with_annotations
from autoreorder.model.folding import fold
from autoreorder.model.legality import Fault, faults
from autoreorder.model.problem import DONE, NONE, UNLIMITED, Integers, Order, Problem, integers, positions
from autoreorder.model.simulator import simulate

Edges = list[tuple[int, int]]


def annotated_order(problem: Problem, source: SourceMap) -> Order:
    """The input's order with its groups and hints applied, where it breaks one."""
    if not (faults(problem, source.input_order) & (Fault.GROUP | Fault.HINT)).any():
        return source.input_order
    return with_annotations(problem, positions(source.input_order).tolist())


def legal_order(problem: Problem, source: SourceMap) -> Order:
    """As close to the input's as all the rules allow."""
    return construct(problem, positions(source.input_order).tolist())


def solvable_problem(graph: Graph, groups: Groups, warnings: list[str]) -> tuple[Problem, SourceMap]:
    """Its `legal_order` has no fault."""
    bare, source = grouped_problem(graph, groups, with_phases=False)
    if groups:
        phased, phased_source = grouped_problem(graph, groups, with_phases=True)
        order = legal_order(phased, phased_source)
        # XLA itself gives up "starts, compute, dones" at its limits, and so do we where that would cost memory.
        room = simulate(bare, annotated_order(bare, source)).peak if graph.module.is_scheduled else UNLIMITED
        if not faults(phased, order).any() and simulate(phased, order).peak <= room:
            return phased, phased_source
    return _with_impossible_rules_lifted(graph.module, bare, source, warnings), source


def grouped_problem(graph: Graph, groups: Groups, with_phases: bool) -> tuple[Problem, SourceMap]:
    """`with_phases` also orders the inside of each group: starts, compute, dones."""
    blocks, reasons = list(groups.values()), dict(graph.reasons)
    max_in_flight = min(graph.dependencies.options.max_in_flight or UNLIMITED, UNLIMITED)
    problem = Problem(tuple(graph.nodes), tuple(graph.buffers), max_in_flight, tuple(carried_arrays(graph)))
    problem = problem.with_nodes(
        {node: graph.nodes[node]._replace(group=group, hint=0) for group, nodes in enumerate(blocks) for node in nodes}
    )
    edges = list(hint_edges(problem, blocks)) if blocks else []
    for members in blocks:
        if keeps_input_order(graph, members):
            edges += pairwise(members)
            added = (edge for edge in pairwise(members) if edge[0] not in graph.nodes[edge[1]].predecessors)
            reasons |= dict.fromkeys(added, Reason.GROUP_ORDER)
        elif with_phases:
            edges += phase_edges(problem, members)
    unfolded, old = _with_edges(problem, edges)
    folded, kept = fold(unfolded)
    new = positions(old).tolist()
    source = SourceMap(
        computation=graph.computation,
        unfolded=unfolded,
        kept=kept,
        instructions=[graph.instructions[node] for node in old.tolist()],
        unfolded_input=integers(new),
        reasons={(new[earlier], new[later]): reason for (earlier, later), reason in reasons.items()},
        arrays=[(storage.maker, storage.shape) if storage else None for storage in graph.storages],
        streams=graph.streams,
        group_ids=list(groups),
    )
    return folded, source


def _with_edges(problem: Problem, edges: Edges) -> tuple[Problem, Integers]:
    """Also returns each node's old number: an edge against the input's order calls for new ones."""
    if not edges:
        return problem, np.arange(len(problem), dtype=np.int64)
    before = [set(node.predecessors) for node in problem.nodes]
    after = [set(later) for later in problem.successors]
    for earlier, later in edges:
        before[later].add(earlier)
        after[earlier].add(later)
    missing = [len(each) for each in before]
    ready = [node for node, count in enumerate(missing) if count == 0]
    old: list[int] = []
    while ready:
        old.append(heapq.heappop(ready))
        for later in after[old[-1]]:
            missing[later] -= 1
            if missing[later] == 0:
                heapq.heappush(ready, later)
    new = {node: i for i, node in enumerate(old)} | {NONE: NONE}
    nodes = tuple(
        problem.nodes[i]._replace(
            predecessors=tuple(sorted(new[p] for p in before[i])), partner=new[problem.nodes[i].partner]
        )
        for i in old
    )
    return problem.renumbered(nodes, new), integers(old)


def _with_impossible_rules_lifted(module: Module, problem: Problem, source: SourceMap, warnings: list[str]) -> Problem:
    """Drops a hint that cannot be met, and lets a collective share time where it does in the input and must."""
    while (found := faults(problem, legal_order(problem, source))).any():
        node = int(np.flatnonzero(found)[0])
        nodes, instruction = problem.nodes, source.instruction(node)
        hinted = np.flatnonzero(found & Fault.HINT).tolist()
        if hinted:
            node, instruction = hinted[0], source.instruction(hinted[0])
            lifted = nodes[node]._replace(hint=0)
            warnings.append(f"{module.place(instruction)}: {instruction.name}: its schedule hint cannot be met")
        elif found[node] == Fault.SHARED_TIME and _shares_time_as_written(problem, source, node):
            node = nodes[node].partner if nodes[node].role == DONE else node
            lifted = nodes[node]._replace(exempt=True)
        else:
            rule = (
                "--max-in-flight" if found[node] & Fault.IN_FLIGHT else "a synchronous collective's need to run alone"
            )
            raise NoLegalOrderError(
                f"{module.place(instruction)}: {instruction.name}: no order was found in which its control edges and "
                f"scheduling groups agree with {rule}"
            )
        problem = problem.with_nodes({node: lifted})
    return problem


def as_written(problem: Problem) -> Problem:
    """Collectives block as they do in the input, and the caution switches do not apply."""
    changed = {
        i: node._replace(blocks=node.was_sync) for i, node in enumerate(problem.nodes) if node.blocks != node.was_sync
    }
    return problem.with_nodes(changed)


def _shares_time_as_written(problem: Problem, source: SourceMap, node: int) -> bool:
    found = faults(as_written(problem), source.input_order)
    halves = {node, problem.nodes[node].partner} - {NONE}
    return any(found[half] & Fault.SHARED_TIME for half in halves)
