"""The edges that scheduling groups add: their inner order, and hints whose anchor is a member."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from autoreorder.lowering.graph import Graph
from autoreorder.model.problem import DONE, EARLY, LATE, NONE, START, VIEW, Nodes, Problem

_KEEP_ORDER = "keep_original_sequence_order_in_group"
_STARTS, _COMPUTE, _DONES = range(3)


def keeps_input_order(graph: Graph, members: list[int]) -> bool:
    return all(graph.instructions[node].frontend_attributes.get(_KEEP_ORDER) == "true" for node in members)


def phase_edges(problem: Problem, members: list[int]) -> Iterator[tuple[int, int]]:
    """Starts, then compute, then dones, as far as dependencies allow."""
    nodes = problem.nodes
    reaches = {member: _reached(problem, member, members[-1]).intersection(members) for member in members}
    windows = sum(nodes[m].role == START and nodes[m].communicates and not nodes[m].blocks for m in members)
    # Windows may stay open across the whole group only if nothing in it forbids them to share time.
    may_share = (
        windows <= problem.max_in_flight
        and not any(nodes[m].blocks and nodes[m].communicates for m in members)
        and not any(nodes[a].clashes_with(nodes[b]) for a, b in combinations(members, 2))
    )
    for phases in ((_STARTS, _COMPUTE), (_COMPUTE, _DONES), (_STARTS, _DONES)):
        earlier_ones, later_ones = ([m for m in members if _phase(nodes, m) == phase] for phase in phases)
        for earlier in earlier_ones:
            for later in later_ones:
                on_network = sum(not nodes[each].is_work for each in (earlier, later))
                if on_network > may_share or earlier in reaches[later] or later in reaches[earlier]:
                    continue
                for member, reached in reaches.items():
                    if member == earlier or earlier in reached:
                        reached |= reaches[later] | {later}
                yield earlier, later


def _phase(nodes: Nodes, member: int) -> int:
    node = nodes[member]
    if node.role == START and not node.blocks:
        return _STARTS
    return _DONES if node.role == DONE and not nodes[node.partner].blocks else _COMPUTE


def _reached(problem: Problem, source: int, last: int) -> set[int]:
    found = {source}
    for node in range(source + 1, last + 1):
        if not found.isdisjoint(problem.predecessors[node]):
            found.add(node)
    return found - {source}


def hint_edges(problem: Problem, groups: list[list[int]]) -> Iterator[tuple[int, int]]:
    """A group outranks a hint: where a hinted node's anchor is a member, the whole group is its anchor."""
    for hinted in problem.table["hint"].nonzero()[0].tolist():
        node, seen, waiting = problem.nodes[hinted], {hinted}, [hinted]
        for at in waiting:
            fresh = set(problem.nodes[at].predecessors if node.hint == EARLY else problem.successors[at]) - seen
            seen |= fresh
            waiting += [each for each in fresh if problem.nodes[each].role == VIEW]
        for group in sorted({problem.nodes[anchor].group for anchor in seen} - {NONE}):
            yield from ((hinted, member) if node.hint == LATE else (member, hinted) for member in groups[group])
