"""Cuts a window out of an order as a problem of its own, for an exact solver.

The rest of the order becomes a few stand-in nodes, so that the window's optimum is exactly the best that the whole can
do by reordering the window alone. Before it stand the transfers still in flight, with the time that they have left.
After it, a chain of kernels and dones reproduces the longest path from each stream and each open transfer to the end.
"""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.model.legality import is_glued
from autoreorder.model.problem import (
    DONE,
    KERNEL,
    NONE,
    START,
    Buffer,
    Node,
    Order,
    Problem,
    integers,
    positions,
    zeros,
)
from autoreorder.model.simulator import Schedule
from autoreorder.model.timing import MAIN, fill_tails_compiled
from autoreorder.solvers.task import Window


@dataclass(frozen=True, eq=False)
class Excerpt:
    """The identity order of `problem` is the window as it stands. Its time is the whole's, less `elapsed`."""

    problem: Problem
    window: Window
    originals: dict[int, int]  # for each node that is no stand-in, its number in the whole
    elapsed: int

    def spliced(self, whole: Order, order: Order) -> Order:
        result = whole.copy()
        result[self.window.low : self.window.high] = [self.originals[i] for i in order.tolist() if i in self.originals]
        return result


def widened(problem: Problem, order: Order, window: Window) -> Window:
    """So that neither end cuts a group, or parts a hinted node from its anchor."""
    low, high = window
    while low > 0 and is_glued(problem.arrays.nodes, order, low):
        low -= 1
    while high < len(order) and is_glued(problem.arrays.nodes, order, high):
        high += 1
    return Window(low, high)


def excerpt(problem: Problem, schedule: Schedule, window: Window) -> Excerpt:
    order, position = schedule.order.tolist(), positions(schedule.order).tolist()
    low, high = window
    elapsed = _clock_after(problem, schedule, order[low - 1]) if low else 0
    builder = _Builder()
    for start in order[:low]:
        node = problem.nodes[start]
        if _is_open(node, position, low):
            left = int(schedule.end[start]) - max(int(schedule.begin[start]), elapsed)
            builder.chain(node._replace(duration=max(left, 0), blocks=False, exempt=True), start)
    entry = builder.chain(Node(KERNEL))
    for old in order[low:high]:
        node = problem.nodes[old]
        inside = [builder.number[p] for p in node.predecessors if position[p] >= low or p == node.partner]
        builder.add(node._replace(predecessors=(entry, *inside)), old)
    originals = {builder.number[old]: old for old in order[low:high]}
    leave = builder.add(Node(KERNEL, predecessors=(entry, *originals)))
    _add_rest(builder, problem, order, position, high)
    buffers = _buffers(problem, position, window, builder.number, entry, leave)
    return Excerpt(Problem(builder.paired_nodes(), buffers, problem.max_in_flight), window, originals, elapsed)


def _clock_after(problem: Problem, schedule: Schedule, last: int) -> int:
    """The main stream's, once the node `last` is passed."""
    order = schedule.order[: positions(schedule.order)[last] + 1]
    arrays = problem.arrays
    on_main = order[(arrays.role[order] != START) | arrays.blocks[order]]
    return int(schedule.end[on_main[-1]]) if len(on_main) else 0


def _is_open(node: Node, position: list[int], boundary: int) -> bool:
    return node.role == START and (not node.blocks if node.partner == NONE else position[node.partner] >= boundary)


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.number: dict[int, int] = {}

    def add(self, node: Node, old: int = NONE) -> int:
        at = len(self.nodes)
        if node.role == DONE and old != NONE:
            node = node._replace(partner=self.number[node.partner])
        self.number |= {old: at} if old != NONE else {}
        self.nodes.append(node)
        return at

    def chain(self, node: Node, old: int = NONE) -> int:
        """Adds a stand-in that follows the last node."""
        earlier = {len(self.nodes) - 1, node.partner if node.role == DONE else NONE} - {NONE}
        return self.add(node._replace(predecessors=tuple(sorted(earlier)), group=NONE, hint=0), old)

    def paired_nodes(self) -> tuple[Node, ...]:
        dones = {node.partner: i for i, node in enumerate(self.nodes) if node.role == DONE}
        groups = {group: i for i, group in enumerate(sorted({node.group for node in self.nodes} - {NONE}))}
        return tuple(
            node._replace(
                partner=dones.get(i, NONE) if node.role == START else node.partner, group=groups.get(node.group, NONE)
            )
            for i, node in enumerate(self.nodes)
        )


def _add_rest(builder: _Builder, problem: Problem, order: list[int], position: list[int], boundary: int) -> None:
    arrays, count = problem.arrays, len(order)
    tails = zeros(count + 1, arrays.stream_count + 1)
    fill_tails_compiled(
        arrays.nodes, problem.durations, integers(order), integers([*position, count]), boundary, count, tails
    )
    *stream_tails, rest = tails[boundary].tolist()
    waits = [
        (int(tails[position[problem.nodes[old].partner], MAIN]), start)
        for old, start in builder.number.items()
        if problem.nodes[old].partner != NONE and _is_open(problem.nodes[old], position, boundary)
    ]
    streams = set(arrays.stream[order[boundary:]].tolist()) - {MAIN}
    waits += [(stream_tails[stream], builder.chain(Node(START, stream=stream))) for stream in sorted(streams)]
    for tail, start in sorted(waits, reverse=True):
        if tail < rest:
            builder.chain(Node(KERNEL, rest - tail))
        builder.chain(Node(DONE, partner=start, is_work=False))
        rest = tail
    builder.chain(Node(KERNEL, rest))


def _buffers(
    problem: Problem, position: list[int], window: Window, number: dict[int, int], entry: int, leave: int
) -> tuple[Buffer, ...]:
    """The stand-ins at either end see no more than the window's own first and last nodes do."""
    sizes: dict[tuple[int, tuple[int, ...]], int] = {}
    for size, maker, users in problem.buffers:
        if position[maker] >= window.high or (last := max(position[user] for user in users)) < window.low:
            continue
        inside = (leave,) if last >= window.high else tuple(number[u] for u in users if position[u] >= window.low)
        key = number[maker] if position[maker] >= window.low else entry, inside
        sizes[key] = sizes.get(key, 0) + size
    return tuple(Buffer(size, maker, users) for (maker, users), size in sizes.items() if size)
