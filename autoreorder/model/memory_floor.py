"""Memory that no order can do without."""

from __future__ import annotations

import numpy as np

from autoreorder.model.problem import Problem, integers
from autoreorder.model.simulator import Schedule


class MemoryFloor:
    """The nodes before any one node are closed under predecessors, so the least memory there is a minimum cut."""

    def __init__(self, problem: Problem) -> None:
        self.problem, count = problem, len(problem)
        uncuttable = sum(buffer.size for buffer in problem.buffers) + 1
        arcs = [
            (later, earlier, uncuttable) for later, node in enumerate(problem.nodes) for earlier in node.predecessors
        ]
        for vertex, (size, maker, users) in enumerate(problem.buffers, count):
            arcs.append((maker, users[0] if len(users) == 1 else vertex, size))
            arcs += [(vertex, user, uncuttable) for user in users if len(users) > 1]
        self.tails, self.heads, self.capacities = integers(arcs).reshape(-1, 3).T  # type: ignore[arg-type]
        self.sink = count + len(problem.buffers)
        self.uncuttable = uncuttable

    def at(self, node: int) -> int:
        """The bytes alive while `node` runs, in the order that has fewest."""
        from ortools.graph.python import max_flow

        # The node is the source. What leads into it, from a buffer that it uses or a successor, leads to the sink.
        is_edge = (self.tails < len(self.problem)) & (self.capacities == self.uncuttable)
        heads = np.where((self.heads == node) & ~is_edge, self.sink, self.heads)
        flow = max_flow.SimpleMaxFlow()
        flow.add_arcs_with_capacity(self.tails.astype(np.int32), heads.astype(np.int32), self.capacities.copy())
        flow.add_arc_with_capacity(node, self.sink, 0)
        for later in self.problem.successors[node]:
            flow.add_arc_with_capacity(later, self.sink, self.uncuttable)
        status = flow.solve(node, self.sink)
        return int(flow.optimal_flow()) if status == flow.OPTIMAL else 0

    def of_peak(self, schedule: Schedule, tries: int = 4) -> int:
        """A floor for the peak of every order, taken at the nodes where this one stands highest."""
        floor = 0
        for at in np.argsort(-schedule.memory, kind="stable")[:tries].tolist():
            if schedule.memory[at] > floor:
                floor = max(floor, self.at(int(schedule.order[at])))
        return floor
