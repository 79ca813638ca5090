"""One sequence, ready to be solved: its problem, a legal order to start from, and the way back to instructions."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from autoreorder.errors import NoLegalOrderError
from autoreorder.hlo.module import Instruction
from autoreorder.lowering.edges import Reason
from autoreorder.lowering.graph import Graph, carried_arrays
from autoreorder.lowering.group_edges import hint_edges, keeps_input_order, phase_edges
from autoreorder.lowering.groups import Groups
from autoreorder.model.construct import construct, with_annotations
from autoreorder.model.folding import Shrunk, shrink
from autoreorder.model.legality import Fault, faults
from autoreorder.model.problem import DONE, NONE, UNLIMITED, Integers, Order, Problem, integers, positions
from autoreorder.model.simulator import simulate

Edges = list[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Sequence:
    """Nodes have three numberings: the graph's, `shrunk.full`'s, which groups may permute, and `problem`'s."""

    graph: Graph
    group_ids: list[int]  # the user's id of each group
    shrunk: Shrunk
    graph_node: Integers  # by node of `shrunk.full`

    @property
    def problem(self) -> Problem:
        return self.shrunk.problem

    @property
    def written_order(self) -> Order:
        return self.shrunk.project(positions(self.graph_node))

    def instruction(self, node: int) -> Instruction:
        """Of a node of `problem`. Both halves of a collective that may be split have the same."""
        return self.graph.instructions[int(self.graph_node[self.shrunk.kept[node]])]

    def numbers(self) -> list[int]:
        """For each node of the graph, its number in `problem`, or NONE for a view."""
        return list(self.shrunk.number[positions(self.graph_node)].tolist())

    def annotated_order(self) -> Order:
        """The input's order with its groups and hints applied, where it breaks one."""
        written = self.written_order
        if not (faults(self.problem, written) & (Fault.GROUP | Fault.HINT)).any():
            return written
        return with_annotations(self.problem, positions(written).tolist())

    def legal_order(self) -> Order:
        return construct(self.problem, positions(self.written_order).tolist())


def bare_sequence(graph: Graph, groups: Groups) -> Sequence:
    """With every rule that the checker enforces, but no say in the inner order of groups."""
    return _sequence(graph, groups, with_phases=False)


def solvable_sequence(graph: Graph, groups: Groups, warnings: list[str]) -> Sequence:
    """Its `legal_order` has no fault."""
    bare = bare_sequence(graph, groups)
    if groups:
        phased = _sequence(graph, groups, with_phases=True)
        order = phased.legal_order()
        # XLA itself gives up "starts, compute, dones" at its limits, and so do we where that would cost memory.
        room = simulate(bare.problem, bare.annotated_order()).peak if graph.module.is_scheduled else UNLIMITED
        if not faults(phased.problem, order).any() and simulate(phased.problem, order).peak <= room:
            return phased
    return _with_impossible_rules_lifted(bare, warnings)


def _sequence(graph: Graph, groups: Groups, with_phases: bool) -> Sequence:
    blocks = list(groups.values())
    max_in_flight = min(graph.dependencies.rules.max_in_flight or UNLIMITED, UNLIMITED)
    problem = Problem(tuple(graph.nodes), tuple(graph.buffers), max_in_flight, tuple(carried_arrays(graph)))
    problem = problem.with_nodes(
        {node: graph.nodes[node]._replace(group=group, hint=0) for group, nodes in enumerate(blocks) for node in nodes}
    )
    edges = list(hint_edges(problem, blocks)) if blocks else []
    for members in blocks:
        if keeps_input_order(graph, members):
            edges += pairwise(members)
            graph.reasons |= {
                (a, b): Reason.GROUP_ORDER for a, b in pairwise(members) if a not in graph.nodes[b].predecessors
            }
        elif with_phases:
            edges += phase_edges(problem, members)
    full, graph_node = _with_edges(problem, edges)
    return Sequence(graph, list(groups), shrink(full), graph_node)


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


def _with_impossible_rules_lifted(sequence: Sequence, warnings: list[str]) -> Sequence:
    """Drops a hint that cannot be met, and lets a collective share time where it does in the input and must."""
    module = sequence.graph.module
    while (found := faults(sequence.problem, sequence.legal_order())).any():
        node = int(np.flatnonzero(found)[0])
        nodes, instruction = sequence.problem.nodes, sequence.instruction(node)
        hinted = np.flatnonzero(found & Fault.HINT).tolist()
        if hinted:
            node, instruction = hinted[0], sequence.instruction(hinted[0])
            lifted = nodes[node]._replace(hint=0)
            warnings.append(f"{module.place(instruction)}: {instruction.name}: its schedule hint cannot be met")
        elif found[node] == Fault.SHARED_TIME and _shares_time_as_written(sequence, node):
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
        shrunk = sequence.shrunk
        sequence = replace(sequence, shrunk=replace(shrunk, problem=shrunk.problem.with_nodes({node: lifted})))
    return sequence


def as_written(problem: Problem) -> Problem:
    """Collectives block as they do in the input, and the caution switches do not apply."""
    changed = {
        i: node._replace(blocks=node.was_sync) for i, node in enumerate(problem.nodes) if node.blocks != node.was_sync
    }
    return problem.with_nodes(changed)


def _shares_time_as_written(sequence: Sequence, node: int) -> bool:
    found = faults(as_written(sequence.problem), sequence.written_order)
    halves = {node, sequence.problem.nodes[node].partner} - {NONE}
    return any(found[half] & Fault.SHARED_TIME for half in halves)
