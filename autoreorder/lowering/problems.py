"""From a computation's graph and groups to a problem that has a legal order, and the map that leads back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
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
from autoreorder.model.construct import construct, topological, with_annotations
from autoreorder.model.folding import Folding
from autoreorder.model.legality import Fault, faults
from autoreorder.model.lists import Lists
from autoreorder.model.problem import DONE, NONE, UNLIMITED, Nodes, Order, Problem
from autoreorder.model.simulator import simulate
from autoreorder.model.vectors import Integers, columns, identity, integers, positions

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
    return with_annotations(problem, positions(source.input_order))


def legal_order(problem: Problem, source: SourceMap) -> Order:
    """As close to the input's as all the rules allow."""
    return construct(problem, positions(source.input_order))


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
    queued = problem.with_fields(problem.table["is_work"], lane=NONE, clashes=0)
    found = faults(queued, source.input_order) & Fault.CLASH
    return [
        f"{module.place(first)}: {first.name} is in flight with a collective on another stream that shares more than "
        "one of its ranks, which can deadlock. A reorder keeps such collectives apart, even where that costs time"
        for first in map(source.instruction, np.flatnonzero(found)[:1].tolist())
    ]


def _with_excuses(problem: Problem, source: SourceMap) -> Problem:
    """`check` does not blame an order for what the input does too."""
    found = faults(as_written(problem), source.input_order) & (Fault.SHARED_TIME | Fault.CLASH)
    starts = (i if problem.nodes[i].role != DONE else problem.nodes[i].partner for i in np.flatnonzero(found).tolist())
    return problem.with_fields(list(starts), is_excused=True)


def grouped_problem(graph: Graph, groups: Groups, with_phases: bool) -> tuple[Problem, SourceMap]:
    """`with_phases` also orders the inside of each group: starts, compute, dones."""
    blocks, reasons = list(groups.values()), dict(graph.reasons)
    numbers = [group for group, nodes in enumerate(blocks) for _ in nodes]
    problem = graph.problem.with_fields([node for nodes in blocks for node in nodes], group=numbers, hint=0)
    edges = list(hint_edges(problem, blocks)) if blocks else []
    phases: Edges = []
    for members in blocks:
        if keeps_input_order(graph, members):
            edges += pairwise(members)
            added = (edge for edge in pairwise(members) if edge[0] not in problem.predecessors[edge[1]])
            reasons |= dict.fromkeys(added, Reason.GROUP_ORDER)
        elif with_phases:
            phases += phase_edges(problem, members)
    unfolded, number = _with_edges(problem, edges + phases)
    new = number.tolist()
    optional = graph.optional.union(edge for edge in phases if edge[0] not in problem.predecessors[edge[1]])
    folded, folding = _folded(unfolded, [(new[earlier], new[later]) for earlier, later in optional.difference(edges)])
    reasons = {(new[earlier], new[later]): reason for (earlier, later), reason in reasons.items()}
    return folded, SourceMap(graph, unfolded, folding, number, reasons, list(groups))


def _folded(problem: Problem, optional: Edges) -> tuple[Problem, Folding]:
    """Folding drops the edges that others imply, so it is done without the optional ones, which are then put back."""
    edges, needed = problem.nodes.predecessors, dict[int, tuple[int, ...]]()
    for earlier, later in optional:
        needed[later] = tuple(each for each in (needed[later] if later in needed else edges[later]) if each != earlier)
    folding = Folding(replace(problem, nodes=Nodes(problem.table, edges.with_lists(needed), {})))
    added: dict[int, Sequence[int]] = {}
    if problem.is_annotated and optional:  # a member of a group may be a view
        added = dict(enumerate(Folding(problem).problem.predecessors))
    else:
        for earlier, later in np.searchsorted(folding.kept, sorted(optional)).tolist():
            added[later] = *added.get(later, ()), earlier
    folded = folding.problem
    return folded.with_nodes({i: folded.nodes[i].after(earlier) for i, earlier in added.items()}), folding


def _with_edges(problem: Problem, edges: Edges) -> tuple[Problem, Integers]:
    """Also returns each node's new number: an edge against the input's order calls for new ones."""
    if not edges:
        return problem, identity(len(problem))
    given, added = problem.nodes.predecessors, columns(edges)
    earlier, later = np.append(given.values, added[0]), np.append(given.owners, added[1])
    joined = replace(problem, nodes=Nodes(problem.table, Lists.of_distinct(later, earlier, len(problem)), {}))
    old = integers(topological(joined.with_fields(identity(len(problem)), group=NONE), range(len(problem))))
    new, table = np.append(positions(old), NONE), problem.table[old]
    table["partner"] = new[table["partner"]]
    nodes = Nodes(table, Lists.of_distinct(new[later], new[earlier], len(problem)), {})
    return replace(problem, nodes=nodes, buffers=problem.buffers.renumbered(new)), new[:-1]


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
    return problem.with_fields(identity(len(problem)), blocks=problem.table["was_sync"])
