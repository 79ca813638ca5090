"""Times that no order can beat, from the streams and the edges alone."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from autoreorder.model.compiled import compiled
from autoreorder.model.problem import DONE, NONE, START, UNLIMITED, Arrays, PackedLists, Problem, Records
from autoreorder.model.vectors import Flags, Integers, identity, zeros

# How far a node looks for the work that precedes it. It spans 30 unrolled layers, and keeps the time linear.
_REACH = 8192
_KNOWN: dict[bytes, int] = {}  # by a problem's key: each search of a step scales it anew, and asks again
_MOST_KNOWN = 4096


def lower_bound(problem: Problem) -> int:
    """Jackson's preemptive bound on each stream, with heads and tails that count the work of all streams."""
    if (bound := _KNOWN.get(problem.key)) is None:
        arrays, (heads, tails) = problem.arrays, heads_and_tails(problem)
        bound = max(one_at_a_time(heads[jobs], arrays.duration[jobs], tails[jobs]) for jobs in _machines(arrays))
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        _KNOWN[problem.key] = bound
    return bound


def heads_and_tails(problem: Problem) -> tuple[Integers, Integers]:
    """For each node, the least time before it can begin and after it ends. For a start, these are its transfer's."""
    arrays, count = problem.arrays, len(problem)

    def survey(edges: PackedLists, direction: int) -> Integers:
        lead, *scratch = *zeros(4, count), *zeros(2, arrays.stream_count)
        _survey(arrays.nodes, edges, direction, lead, *scratch)
        return np.asarray(lead)

    return survey(arrays.predecessors, 1), survey(arrays.successors, -1)


def on_main_stream(arrays: Arrays) -> Flags:
    """The nodes whose duration the main stream must sit through."""
    return np.asarray((arrays.role != START) | arrays.blocks)


def _machines(arrays: Arrays) -> Iterator[Integers]:
    nodes = identity(len(arrays.role))
    yield nodes[on_main_stream(arrays)]
    for stream in range(arrays.stream_count):
        yield nodes[arrays.stream == stream]


def one_at_a_time(heads: Integers, lengths: Integers, tails: Integers) -> int:
    """Jackson's rule: run the released job with the longest tail. It is optimal when jobs may be interrupted."""
    waiting = sorted(zip(heads.tolist(), lengths.tolist(), tails.tolist(), strict=True), reverse=True)
    released: list[tuple[int, int]] = []
    now = bound = 0
    while waiting or released:
        now = now if released else max(now, waiting[-1][0])
        while waiting and waiting[-1][0] <= now:
            _, length, tail = waiting.pop()
            heapq.heappush(released, (-tail, length))
        minus_tail, left = heapq.heappop(released)
        ran = min(left, waiting[-1][0] - now) if waiting else left
        now += ran
        if ran < left:
            heapq.heappush(released, (minus_tail, left - ran))
        else:
            bound = max(bound, now - minus_tail)
    return bound


@compiled
def _survey(
    nodes: Records,
    edges: PackedLists,
    direction: int,
    lead: Integers,
    at_main: Integers,
    seen_by: Integers,
    inside_of: Integers,
    load: Integers,
    least_lead: Integers,
) -> None:
    """Fills `lead` with heads, or with tails if `direction` is -1 and `edges` are the successors.

    `at_main` is the same for a node's instant on the main stream. Beyond the longest path, a node follows all the work
    among its ancestors: on each stream, any set of them takes its least lead plus its total length.
    """
    count, is_tail = len(lead), direction == -1  # every later transfer ends within the step
    for rank in range(count):
        i, best, mark = count - 1 - rank if is_tail else rank, 0, rank + 1
        for edge in range(edges[i], edges[i + 1]):
            other = nodes[edges[edge]]
            best = max(best, at_main[edges[edge]])
            if is_tail or other.role != START or other.blocks or other.partner == i:
                best = max(best, lead[edges[edge]] + other.duration)
        seen_by[i] = mark
        for stream in range(len(load)):
            load[stream], least_lead[stream] = 0, UNLIMITED
        # Only where paths join is there more to learn.
        degree = edges[i + 1] - edges[i]
        first = edges[edges[i]] if degree else i
        is_join = degree > 1 or (nodes[first].role == START and edges[first + 1] - edges[first] > 1)
        main_load, main_lead = 0, UNLIMITED
        for distance in range(min(_REACH, rank + 1) if is_join else 0):
            j = np.uint64(i - direction * distance)  # unsigned, which spares numba's test for a negative index
            if seen_by[j] != mark:
                continue
            other = nodes[j]
            for edge in range(edges[j], edges[j + np.uint64(1)]):
                seen_by[np.uint64(edges[np.uint64(edge)])] = mark
            if other.role == DONE:
                inside_of[other.partner] = mark
            if distance == 0 or other.duration == 0:
                continue
            if other.role != START or other.blocks:
                main_load, main_lead = main_load + other.duration, min(main_lead, lead[j])
                best = max(best, main_load + main_lead)
            if other.role == START and (is_tail or other.blocks or inside_of[j] == mark):
                load[other.stream] += other.duration
                least_lead[other.stream] = min(least_lead[other.stream], lead[j])
                best = max(best, load[other.stream] + least_lead[other.stream])
        node = nodes[i]
        at_main[i] = lead[i] = best
        if is_tail and node.role == START and not node.blocks:
            lead[i] = at_main[node.partner] if node.partner != NONE else 0
