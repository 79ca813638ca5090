"""Cuts a window out of an order as a problem of its own, for an exact solver.

The rest of the order becomes a few stand-in nodes, so that the window's optimum is exactly the best that the whole can
do by reordering the window alone. Before it stand the transfers still in flight, with the time that they have left.
After it, a chain of kernels and dones reproduces the longest path from each stream and each open transfer to the end.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from autoreorder.model.bounds import on_main_stream
from autoreorder.model.legality import is_glued
from autoreorder.model.problem import DONE, KERNEL, NONE, START, Buffer, Buffers, Node, Nodes, Order, Problem, pairs
from autoreorder.model.simulator import Schedule
from autoreorder.model.timing import MAIN, fill_tails_compiled
from autoreorder.model.vectors import Flags, Integers, integers, positions, zeros
from autoreorder.solvers.task import Window


@dataclass(frozen=True, eq=False)
class Excerpt:
    """The identity order of `problem` is the window as it stands. Its time is the whole's, less `elapsed`."""

    problem: Problem
    window: Window
    originals: dict[int, list[int]]  # for each node that is no stand-in, the nodes of the whole that it joins
    elapsed: int

    def spliced(self, whole: Order, order: Order) -> Order:
        result = whole.copy()
        result[self.window.low : self.window.high] = [old for i in order.tolist() for old in self.originals.get(i, ())]
        return result


def widened(problem: Problem, order: Order, window: Window) -> Window:
    """So that neither end cuts a group, or parts a hinted node from its anchor."""
    low, high = window
    while low > 0 and is_glued(problem.arrays.nodes, order, low):
        low -= 1
    while high < len(order) and is_glued(problem.arrays.nodes, order, high):
        high += 1
    return Window(low, high)


def joinable(problem: Problem, order: Order, short: float) -> Flags:
    """By position: whether there is little reason to part a kernel from the one before it.

    That is so if it is the only user of that one, or is `short` and follows from it, or if both are short.
    """
    arrays, position = problem.arrays, positions(order)
    later, earlier = pairs(arrays.predecessors)
    follows = np.zeros(len(order), np.bool_)
    follows[position[later[position[later] == position[earlier] + 1]]] = True
    is_plain = ((arrays.role == KERNEL) & (arrays.group == NONE) & (arrays.hint == 0))[order]
    is_short, has_one_user = problem.durations[order] < short, np.bincount(earlier, minlength=len(order))[order] == 1
    joins = (follows[1:] & (has_one_user[:-1] | is_short[1:])) | (is_short[:-1] & is_short[1:])
    return np.append(False, joins & is_plain[:-1] & is_plain[1:])


def excerpt(schedule: Schedule, window: Window, joins: Flags | None = None) -> Excerpt:
    """Where `joins` says so, a kernel becomes one with that before it, and all their buffers count at once."""
    problem, order, arrays, (low, high) = schedule.problem, schedule.order, schedule.problem.arrays, window
    position, passed = np.append(positions(order), len(order)), order[:low]
    elapsed = int(schedule.end[passed[on_main_stream(arrays)[passed]]].max(initial=0))
    builder = _Builder()
    for start in passed[_is_open(problem, position, passed, low)].tolist():
        left = int(schedule.end[start]) - max(int(schedule.begin[start]), elapsed)
        builder.chain(problem.nodes[start]._replace(duration=max(left, 0), blocks=False, exempt=True), start)
    entry = builder.chain(Node(KERNEL))
    originals: dict[int, list[int]] = {}
    for at, old in enumerate(order[low:high].tolist(), low):
        node = problem.nodes[old]
        inside = {entry, *(builder.number[p] for p in node.predecessors if position[p] >= low or p == node.partner)}
        if joins is not None and joins[at] and at > low:
            first = builder.nodes.pop()
            inside = inside.union(first.predecessors) - {len(builder.nodes)}
            node = node._replace(duration=first.duration + node.duration)
        originals.setdefault(builder.add(node._replace(predecessors=tuple(sorted(inside))), old), []).append(old)
    leave = builder.add(Node(KERNEL, predecessors=(entry, *originals)))
    _add_rest(builder, problem, order, position, high)
    buffers = _buffers(schedule, position, window, builder.number, entry, leave)
    return Excerpt(
        Problem(Nodes.of(builder.paired_nodes()), Buffers.of(buffers), problem.max_in_flight),
        window,
        originals,
        elapsed,
    )


def _is_open(problem: Problem, position: Integers, nodes: Integers, boundary: int) -> Flags:
    return np.asarray(problem.arrays.opens_window[nodes] & (position[problem.arrays.partner[nodes]] >= boundary))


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


def _add_rest(builder: _Builder, problem: Problem, order: Order, position: Integers, boundary: int) -> None:
    arrays, olds = problem.arrays, integers(list(builder.number))
    tails = zeros(len(order) + 1, arrays.stream_count + 1)
    fill_tails_compiled(arrays.nodes, problem.durations, order, position, boundary, len(order), tails)
    *stream_tails, rest = tails[boundary].tolist()
    awaited = olds[_is_open(problem, position, olds, boundary) & (arrays.partner[olds] != NONE)].tolist()
    waits = [(int(tails[position[problem.nodes[old].partner], MAIN]), builder.number[old]) for old in awaited]
    streams = set(np.unique(arrays.stream[order[boundary:]]).tolist()) - {MAIN}
    waits += [(stream_tails[stream], builder.chain(Node(START, stream=stream))) for stream in sorted(streams)]
    for tail, start in sorted(waits, reverse=True):
        if tail < rest:
            builder.chain(Node(KERNEL, rest - tail))
        builder.chain(Node(DONE, partner=start, is_work=False))
        rest = tail
    builder.chain(Node(KERNEL, rest))


def _buffers(
    schedule: Schedule, position: Integers, window: Window, number: dict[int, int], entry: int, leave: int
) -> tuple[Buffer, ...]:
    """The stand-ins at either end see no more than the window's own first and last nodes do."""
    problem, (low, high) = schedule.problem, window
    touched = sorted({buffer for node in schedule.order[low:high].tolist() for buffer in problem.buffers_of[node]})
    sizes: Counter[tuple[int, tuple[int, ...]]] = Counter()
    sizes[entry, (leave,)] = int(schedule.memory[low])  # less, below, all that do not just pass
    for size, maker, users in (problem.buffers[buffer] for buffer in touched):
        sizes[entry, (leave,)] -= size if position[maker] <= low else 0
        inside = {leave if position[user] >= high else number[user] for user in users if position[user] >= low}
        last = (leave,) if leave in inside else tuple(sorted(inside))
        sizes[number[maker] if position[maker] >= low else entry, last] += size
    return tuple(Buffer(size, maker, users) for (maker, users), size in sizes.items() if size)
