"""Makes a problem smaller without changing its optimum: views are folded away and implied edges dropped."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from autoreorder.model.problem import (
    DONE,
    EARLY,
    NONE,
    VIEW,
    Integers,
    Order,
    Problem,
    identity,
    integers,
)

_ANCESTRY_BAND = 4096  # an edge longer than this many nodes is kept unseen, which keeps the work linear
_BAND_MASK = (1 << _ANCESTRY_BAND) - 1
_MOST_EDGES_FOR_A_VIEW = 256  # a wide tuple stays a node, where folding it would join every input to every reader


def unfold(full: Problem, kept: Integers, order: Order) -> Order:
    """An order of `full`, from one of the problem that `fold` made of it.

    Views follow their operands at once, but wait their turn behind a node that is hinted to be early.
    """
    nodes, successors = full.nodes, full.successors
    is_folded = np.isin(identity(len(full)), kept, invert=True).tolist()
    missing = [len(node.predecessors) for node in nodes]
    ready = [i for i, count in enumerate(missing) if count == 0 and is_folded[i]]
    emitted: dict[int, None] = {}

    def emit(node: int) -> None:
        if node in emitted:
            return
        emitted[node] = None
        for later in successors[node]:
            missing[later] -= 1
            if missing[later] == 0 and is_folded[later]:
                heapq.heappush(ready, later)

    for node in kept[order].tolist():
        if nodes[node].hint == EARLY:
            for view in _pending_ancestors(full, node, emitted):
                emit(view)
        else:
            while ready:
                emit(heapq.heappop(ready))
        emit(node)
    while ready:
        emit(heapq.heappop(ready))
    return integers(list(emitted))


def _pending_ancestors(problem: Problem, node: int, emitted: dict[int, None]) -> list[int]:
    found: set[int] = set()
    waiting = [node]
    while waiting:
        fresh = {p for p in problem.nodes[waiting.pop()].predecessors if p not in emitted} - found
        found |= fresh
        waiting += fresh
    return sorted(found)


def fold(full: Problem) -> tuple[Problem, Integers]:
    """The smaller problem, and for each of its nodes the number in `full`."""
    kept, predecessors = _without_views(full)
    number = {node: i for i, node in enumerate(kept)} | {NONE: NONE}
    ancestry = _Ancestry()
    nodes = []
    for old, earlier in zip(kept, predecessors, strict=True):
        node = full.nodes[old]
        partner = number[node.partner]
        direct = ancestry.add(earlier)
        if node.role == DONE and partner not in direct:  # bounds follow a transfer along this edge
            direct = (*direct, partner)
        nodes.append(node._replace(predecessors=direct, partner=partner))
    problem = full.renumbered(nodes, number)
    buffers = tuple(buffer._replace(users=ancestry.last_of(buffer.users)) for buffer in problem.buffers)
    return replace(problem, buffers=buffers), integers(kept)


def _without_views(full: Problem) -> tuple[list[int], list[set[int]]]:
    """The nodes that stay, and for each its predecessors among them, in their new numbers."""
    kept: list[int] = []
    predecessors: list[set[int]] = []
    stands_for: list[set[int]] = []
    for i, node in enumerate(full.nodes):
        if len(node.predecessors) == 1:
            earlier = stands_for[node.predecessors[0]]
        else:
            earlier = set().union(*(stands_for[p] for p in node.predecessors))
        readers = len(full.successors[i])
        is_wide = len(earlier) * readers > len(earlier) + readers + _MOST_EDGES_FOR_A_VIEW and not full.is_annotated
        is_last_chance = not kept and i == len(full) - 1  # a problem is never empty
        if node.role == VIEW and not is_wide and not is_last_chance:
            stands_for.append(earlier)
        else:
            stands_for.append({len(kept)})
            kept.append(i)
            predecessors.append(earlier)
    return kept, predecessors


class _Ancestry:
    """For each node so far, a bit set in which bit k says that the node k before it is an ancestor."""

    def __init__(self) -> None:
        self.bits: list[int] = []

    def add(self, predecessors: Iterable[int]) -> tuple[int, ...]:
        """Appends a node, and returns those of its predecessors that the others do not imply."""
        direct, bits = self._reduce(predecessors, len(self.bits))
        self.bits.append(bits & _BAND_MASK)
        return direct

    def last_of(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """Those that are no ancestor of another."""
        distinct = set(nodes)
        return tuple(distinct) if len(distinct) == 1 else self._reduce(distinct, max(distinct))[0]

    def _reduce(self, nodes: Iterable[int], origin: int) -> tuple[tuple[int, ...], int]:
        direct, bits = [], 0
        for node in sorted(nodes, reverse=True):
            distance = origin - node
            if distance >= _ANCESTRY_BAND:
                direct.append(node)
            elif not bits >> distance & 1:
                direct.append(node)
                bits |= (self.bits[node] | 1) << distance
        return tuple(reversed(direct)), bits
