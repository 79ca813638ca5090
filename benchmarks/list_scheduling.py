"""A greedy order, as a baseline to measure the search against."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from autoreorder.model.problem import DONE, NONE, Order, Problem
from autoreorder.model.timing import MAIN, forwards
from autoreorder.model.vectors import integers


def list_schedule(problem: Problem, priority: Sequence[float]) -> Order:
    """Never lets a stream stand idle while it could work, and prefers the lowest priority. It obeys only the edges."""
    nodes = problem.nodes
    missing = [len(node.predecessors) for node in nodes]
    ready: dict[int, list[tuple[float, int]]] = {stream: [] for stream in range(NONE, problem.arrays.stream_count)}
    arriving: list[tuple[int, int]] = []  # dones, by the end of their transfer
    free, finish = [0] * (problem.arrays.stream_count + 1), [0] * len(nodes)
    order: list[int] = []
    clock = 0

    def release(i: int) -> None:
        if nodes[i].role == DONE:
            heapq.heappush(arriving, (finish[nodes[i].partner], i))
        else:
            heapq.heappush(ready[NONE if nodes[i].blocks else nodes[i].stream], (priority[i], i))

    def choose() -> int:
        if arriving and arriving[0][0] <= clock:
            return heapq.heappop(arriving)[1]
        kernel = nodes[ready[NONE][0][1]] if ready[NONE] else None
        horizon = clock + (kernel.duration if kernel else 0)
        # A transfer is queued at the last moment, so that a more urgent one can still come first.
        for stream, idle_from in enumerate(free[:MAIN]):
            if ready[stream] and idle_from <= horizon:
                return heapq.heappop(ready[stream])[1]
        if arriving and not ready[NONE]:
            return heapq.heappop(arriving)[1]
        return heapq.heappop(next(filter(None, ready.values())))[1]

    for i in range(len(nodes)):
        if missing[i] == 0:
            release(i)
    while len(order) < len(nodes):
        order.append(i := choose())
        node = nodes[i]
        awaited = finish[node.partner] if node.role == DONE else 0
        clock, finish[i] = forwards(node, node.duration, clock, free[node.stream], awaited)
        free[node.stream] = finish[i]
        for later in problem.successors[i]:
            missing[later] -= 1
            if missing[later] == 0:
                release(later)
    return integers(order)
