"""Memory that no order can do without."""

from __future__ import annotations

import numpy as np

from autoreorder.model.problem import Problem, pairs
from autoreorder.model.simulator import Schedule
from autoreorder.model.vectors import Flags, identity

CUT_WORK = 200_000  # nodes in all the cuts that one purpose may take of one problem: about a fifth of a second


class MemoryFloor:
    """The nodes before any one node are closed under predecessors, so the least memory there is a minimum cut.

    The first arcs are the buffers, each from its maker to its user, or to a vertex of its own that leads to all its
    users. The last ones are the edges, backwards.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, arrays, count = problem, problem.arrays, len(problem)
        makers, listed = problem.buffers.maker, problem.buffers.users
        ends = np.where(listed.lengths == 1, listed.values[listed.offsets[:-1]], count + identity(len(makers)))
        users, shared = pairs(arrays.shared_uses)
        later, earlier = pairs(arrays.predecessors)
        self.tails = np.concatenate((makers, count + shared, later)).astype(np.int32)
        self.heads = np.concatenate((ends, users, earlier)).astype(np.int32)
        self.is_use = identity(len(self.heads)) < len(self.heads) - len(later)
        self.sink = count + len(problem.buffers)
        self.uncuttable = int(arrays.buffer_size.sum()) + 1
        self._cuts: dict[int, int] = {}

    def at(self, node: int, counts: Flags | None = None) -> int:
        """The bytes alive while `node` runs, in the order that has fewest. `counts` may leave buffers out."""
        from ortools.graph.python import max_flow

        sizes = self.problem.arrays.buffer_size
        capacities = np.full(len(self.heads), self.uncuttable, np.int64)
        capacities[: len(sizes)] = sizes if counts is None else np.where(counts, sizes, 0)
        # The node is the source. What leads into it, from a buffer that it uses or a successor, leads to the sink.
        heads = np.where((self.heads == node) & self.is_use, self.sink, self.heads)
        flow = max_flow.SimpleMaxFlow()
        flow.add_arcs_with_capacity(self.tails, heads, capacities)
        flow.add_arc_with_capacity(node, self.sink, 0)
        for later in self.problem.nodes.predecessors.transposed[node]:
            flow.add_arc_with_capacity(later, self.sink, self.uncuttable)
        status = flow.solve(node, self.sink)
        return int(flow.optimal_flow()) if status == flow.OPTIMAL else 0

    def of_peak(self, schedule: Schedule, tries: int = 4) -> int:
        """A floor for the peak of every order, taken at the nodes where this one stands highest."""
        floor = 0
        for at in np.argsort(-schedule.memory, kind="stable")[:tries].tolist():
            if schedule.memory[at] > floor:
                node = int(schedule.order[at])
                self._cuts[node] = self._cuts.get(node) or self.at(node)
                floor = max(floor, self._cuts[node])
        return floor
