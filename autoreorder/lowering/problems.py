"""From a computation's graph and groups to a problem that has a legal order, and the map that leads back."""

from __future__ import annotations

import heapq
from itertools import pairwise

import numpy as np

from autoreorder.errors import NoLegalOrderError
from autoreorder.hlo.module import Module
from autoreorder.lowering.edges import Reason
from autoreorder.lowering.graph import Graph
from autoreorder.lowering.group_edges import hint_edges, keeps_input_order, phase_edges
from autoreorder.lowering.groups import Groups
from autoreorder.lowering.lanes import pinned_as_written
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.construct import construct, with_annotations
from autoreorder.model.folding import fold
from autoreorder.model.legality import Fault, faults
from autoreorder.model.problem import DONE, NONE, UNLIMITED, Integers, Node, Order, Problem, integers, positions
from autoreorder.model.simulator import simulate

Edges = list[tuple[int, int]]

_RULES = {
    Fault.IN_FLIGHT: "--max-in-flight",
    Fault.CLASH: "the need to keep collectives apart that share ranks and not a stream",
    Fault.SHARED_TIME | Fault.GROUP: "a synchronous collective's need to run alone",
}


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
    warnings += _clashes_as_written(graph.module, bare, source)
    if groups and graph.dependencies.target.phases_groups:
        phased, phased_source = grouped_problem(graph, groups, with_phases=True)
        order = legal_order(phased, phased_source)
        # XLA itself gives up "starts, compute, dones" at its limits, and so do we where that would cost memory.
        room = simulate(bare, annotated_order(bare, source)).peak if graph.module.is_scheduled else UNLIMITED
        if not faults(phased, order).any() and simulate(phased, order).peak <= room:
            return _with_excuses(phased, phased_source), phased_source
    return _with_impossible_rules_lifted(graph.module, _with_excuses(bare, source), source, warnings), source


def _clashes_as_written(module: Module, problem: Problem, source: SourceMap) -> list[str]:
    """XLA itself lets a fused all-reduce run beside others, so that is mended without a word."""
    if not problem.has_lanes:
        return []
    queued = {
        i: node._replace(lane=NONE, clashes=0) for i, node in enumerate(problem.nodes) if node.clashes and node.is_work
    }
    found = faults(problem.with_nodes(queued), source.input_order) & Fault.CLASH
    return [
        f"{module.place(first)}: {first.name} is in flight with a collective on another stream that shares more than "
        "one of its ranks, which can deadlock. A reorder keeps such collectives apart, even where that costs time"
        for first in map(source.instruction, np.flatnonzero(found)[:1].tolist())
    ]


def _with_excuses(problem: Problem, source: SourceMap) -> Problem:
    """`check` does not blame an order for what the input does too."""
    found = faults(as_written(problem), source.input_order) & (Fault.SHARED_TIME | Fault.CLASH)
    starts = (i if problem.nodes[i].role != DONE else problem.nodes[i].partner for i in np.flatnonzero(found).tolist())
    return problem.with_nodes({i: problem.nodes[i]._replace(is_excused=True) for i in starts})


def grouped_problem(graph: Graph, groups: Groups, with_phases: bool) -> tuple[Problem, SourceMap]:
    """`with_phases` also orders the inside of each group: starts, compute, dones."""
    blocks, reasons = list(groups.values()), dict(graph.reasons)
    max_in_flight = min(graph.dependencies.target.max_in_flight or UNLIMITED, UNLIMITED)
    problem = Problem(tuple(graph.nodes), tuple(graph.buffers), max_in_flight)
    problem = problem.with_nodes(
        {node: graph.nodes[node]._replace(group=group, hint=0) for group, nodes in enumerate(blocks) for node in nodes}
    )
    edges = list(hint_edges(problem, blocks)) if blocks else []
    phases: Edges = []
    for members in blocks:
        if keeps_input_order(graph, members):
            edges += pairwise(members)
            added = (edge for edge in pairwise(members) if edge[0] not in graph.nodes[edge[1]].predecessors)
            reasons |= dict.fromkeys(added, Reason.GROUP_ORDER)
        elif with_phases:
            phases += phase_edges(problem, members)
    unfolded, old = _with_edges(problem, edges + phases)
    new = positions(old).tolist()
    optional = graph.optional.union(edge for edge in phases if edge[0] not in problem.nodes[edge[1]].predecessors)
    folded, kept = _folded(unfolded, [(new[earlier], new[later]) for earlier, later in optional.difference(edges)])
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


def _folded(problem: Problem, optional: Edges) -> tuple[Problem, Integers]:
    """Folding drops the edges that others imply, so it is done without the optional ones, which are then put back."""
    needed: dict[int, Node] = {}
    for earlier, later in optional:
        node = needed.get(later, problem.nodes[later])
        needed[later] = node._replace(predecessors=tuple(each for each in node.predecessors if each != earlier))
    folded, kept = fold(problem.with_nodes(needed))
    added: dict[int, list[int]] = {}
    if problem.is_annotated and optional:  # a member of a group may be a view
        added = {i: list(node.predecessors) for i, node in enumerate(fold(problem)[0].nodes)}
    else:
        for earlier, later in np.searchsorted(kept, sorted(optional)).tolist():
            added.setdefault(later, []).append(earlier)
    return folded.with_nodes({i: folded.nodes[i].after(earlier) for i, earlier in added.items()}), kept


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
        start = nodes[node].partner if nodes[node].role == DONE else node
        hinted = np.flatnonzero(found & Fault.HINT).tolist()
        if hinted:
            node, instruction = hinted[0], source.instruction(hinted[0])
            lifted = nodes[node]._replace(hint=0)
            warnings.append(f"{module.place(instruction)}: {instruction.name}: its schedule hint cannot be met")
        elif found[node] & Fault.CLASH and nodes[node].is_excused:
            problem = pinned_as_written(problem, node)
            continue
        elif found[node] == Fault.SHARED_TIME and nodes[start].is_excused and not nodes[start].exempt:
            node, lifted = start, nodes[start]._replace(exempt=True)
        else:
            rule = next(words for fault, words in _RULES.items() if found[node] & fault)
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
