"""Times that no order can beat, from the streams and the edges alone."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from autoreorder.model.compiled import compiled
from autoreorder.model.problem import DONE, START, Arrays, Flags, Integers, Problem, Ragged, identity, zeros

_SURVEY_WORK = 30_000_000  # nodes visited in all; it caps how far each node looks for the work that precedes it


def lower_bound(problem: Problem) -> int:
    """Jackson's preemptive bound on each stream, with heads and tails that count the work of all streams."""
    arrays = problem.arrays
    heads, tails = heads_and_tails(problem)
    return max(_jackson(heads[jobs], arrays.duration[jobs], tails[jobs]) for jobs in _machines(arrays))


def heads_and_tails(problem: Problem) -> tuple[Integers, Integers]:
    """For each node, the least time before it can begin and after it ends. For a start, these are its transfer's."""
    arrays, count = problem.arrays, len(problem)

    def survey(edges: Ragged, direction: int) -> Integers:
        lead, scratch = zeros(count), (zeros(count), zeros(count), zeros(count), zeros(2, arrays.stream_count + 1))
        _survey(arrays, edges, direction, max(64, _SURVEY_WORK // count), lead, *scratch)
        return lead

    with ThreadPoolExecutor(1) as pool:
        tails = pool.submit(survey, arrays.successors, -1)
        return survey(arrays.predecessors, 1), tails.result()


def on_main_stream(arrays: Arrays) -> Flags:
    """The nodes whose duration the main stream must sit through."""
    return np.asarray((arrays.role != START) | arrays.blocks)


def _machines(arrays: Arrays) -> Iterator[Integers]:
    nodes = identity(len(arrays.role))
    yield nodes[on_main_stream(arrays)]
    for stream in range(arrays.stream_count):
        yield nodes[arrays.stream == stream]


def _jackson(heads: Integers, lengths: Integers, tails: Integers) -> int:
    """Always runs the released job with the longest tail, which is optimal when jobs may be interrupted."""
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
    arrays: Arrays,
    edges: Ragged,
    direction: int,
    reach: int,
    lead: Integers,
    at_main: Integers,
    seen_by: Integers,
    inside_of: Integers,
    load: Integers,
) -> None:
    """Fills `lead` with heads, or with tails if `direction` is -1 and `edges` are the successors.

    `at_main` is the same for a node's instant on the main stream. Beyond the longest path, a node follows all the work
    among its ancestors: on each stream, any set of them takes its least lead plus its total length.
    """
    count, main = len(lead), arrays.stream_count
    for rank in range(count):
        node = rank if direction == 1 else count - 1 - rank
        best = 0
        for edge in range(edges.offsets[node], edges.offsets[node + 1]):
            other = edges.values[edge]
            is_waited_for = arrays.role[other] != START or arrays.blocks[other] or arrays.partner[other] == node
            is_waited_for |= direction == -1  # every later transfer ends within the step
            best = max(best, at_main[other], (lead[other] + arrays.duration[other]) * is_waited_for)
        mark = rank + 1
        seen_by[node] = mark
        for machine in range(main + 1):
            load[0, machine], load[1, machine] = 0, 1 << 62
        for distance in range(min(reach, rank + 1)):
            other = node - direction * distance
            if seen_by[other] != mark:
                continue
            for edge in range(edges.offsets[other], edges.offsets[other + 1]):
                seen_by[edges.values[edge]] = mark
            if arrays.role[other] == DONE:
                inside_of[arrays.partner[other]] = mark
            if distance == 0 or arrays.duration[other] == 0:
                continue
            for machine in (main, arrays.stream[other]):
                if machine == main:
                    counts = arrays.role[other] != START or arrays.blocks[other]
                else:
                    counts = machine >= 0 and (direction == -1 or arrays.blocks[other] or inside_of[other] == mark)
                if counts:
                    load[0, machine] += arrays.duration[other]
                    load[1, machine] = min(load[1, machine], lead[other])
                    best = max(best, load[0, machine] + load[1, machine])
        at_main[node] = lead[node] = best
        if direction == -1 and arrays.role[node] == START and not arrays.blocks[node]:
            lead[node] = at_main[arrays.partner[node]] if arrays.partner[node] >= 0 else 0
