"""Makes a problem smaller without changing its optimum: views are folded away and implied edges dropped."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from autoreorder.model.lists import Lists
from autoreorder.model.problem import DONE, EARLY, NONE, VIEW, Nodes, Order, Problem
from autoreorder.model.vectors import identity, integers, positions

_ANCESTRY_BAND = 4096  # an edge longer than this many nodes is kept unseen, which keeps the work linear
_BAND_MASK = (1 << _ANCESTRY_BAND) - 1
_MOST_EDGES_FOR_A_VIEW = 256  # a wide tuple stays a node, where folding it would join every input to every reader


class Folding:
    """`problem` is the smaller one. `kept` has each of its nodes' number in `full`, and `number` is the way back."""

    def __init__(self, full: Problem) -> None:
        self.full, self._bits = full, list[int]()  # by node: bit k says that the node k before it is an ancestor
        kept, predecessors, stands_for = self._without_views()
        self.kept, self._stands_for = np.array(kept, np.int64), Lists.of(stands_for)
        self.number = np.full(len(full) + 1, NONE, np.int64)  # NONE for a view, and for NONE itself
        self.number[self.kept] = identity(len(kept))
        table = full.table[self.kept]
        table["partner"] = self.number[table["partner"]]
        dones = np.flatnonzero(table["role"] == DONE)
        for done, start in zip(dones.tolist(), table["partner"][dones].tolist(), strict=True):
            if start not in predecessors[done]:  # bounds follow a transfer along this edge
                predecessors[done] += (start,)
        buffers = full.buffers.renumbered(self.number)
        shared = np.flatnonzero(buffers.users.lengths > 1)
        users = buffers.users.taken(shared).tuples
        last = {i: self._reduce(each, max(each))[0] for i, each in zip(shared.tolist(), users, strict=True)}
        buffers = replace(buffers, users=buffers.users.with_lists(last))
        self.problem = replace(full, nodes=Nodes(table, Lists.of(predecessors), {}), buffers=buffers)
        del self._bits

    def _without_views(self) -> tuple[list[int], list[tuple[int, ...]], list[Collection[int]]]:
        """The nodes that stay, their predecessors, and for every node of `full` those of them that it stands for."""
        full, bits = self.full, self._bits
        is_view, edges = (full.table["role"] == VIEW).tolist(), full.nodes.predecessors
        is_view[-1] = is_view[-1] and not all(is_view)  # a problem is never empty
        readers = np.bincount(edges.values, minlength=len(full)).tolist()
        kept, predecessors, stands_for = list[int](), list[tuple[int, ...]](), list[Collection[int]]()
        for i, given in enumerate(edges.tuples):
            earlier = stands_for[given[0]] if len(given) == 1 else {each for p in given for each in stands_for[p]}
            count = len(earlier)
            if is_view[i] and (count * readers[i] <= count + readers[i] + _MOST_EDGES_FOR_A_VIEW or full.is_annotated):
                stands_for.append(earlier)
                continue
            direct, ancestors = self._reduce(earlier, len(kept))
            stands_for.append((len(kept),))
            kept.append(i)
            predecessors.append(direct)
            bits.append(ancestors & _BAND_MASK)
        return kept, predecessors, stands_for

    def _reduce(self, nodes: Collection[int], origin: int) -> tuple[tuple[int, ...], int]:
        """Those that are no ancestor of another, and the bits of all their ancestors, counted from `origin`."""
        direct, bits = [], 0
        for node in sorted(nodes, reverse=True):
            distance = origin - node
            if distance >= _ANCESTRY_BAND:
                direct.append(node)
            elif not bits >> distance & 1:
                direct.append(node)
                bits |= (self._bits[node] | 1) << distance
        return tuple(direct[::-1]), bits

    def fold(self, full_order: Order) -> Order:
        order = self.number[full_order]
        return integers(order[order != NONE])

    def unfold(self, order: Order) -> Order:
        """Views follow their operands at once, but wait their turn behind a node that is hinted to be early."""
        is_view, follows = self.number[:-1] == NONE, self._stands_for.most(positions(order), NONE)
        for at in np.flatnonzero(self.problem.table["hint"][order] == EARLY).tolist():
            waits = is_view & (follows == at - 1)
            needed = [int(self.kept[order[at]])]
            for node in needed:
                fresh = [each for each in self.full.predecessors[node] if waits[each]]
                waits[fresh] = False
                needed += fresh
            follows[waits] = at
        return integers(np.lexsort((is_view, follows)))
