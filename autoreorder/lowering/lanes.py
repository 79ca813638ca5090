"""Tells each collective which others it may not be in flight with, because they could deadlock on two streams."""

from __future__ import annotations

from autoreorder.hlo.module import Instruction
from autoreorder.hlo.streams import Lane, Streams, may_overlap
from autoreorder.model.problem import MAX_LANES, NETWORK, NONE, START, Node, Problem


def with_lanes(nodes: dict[int, Node], instructions: list[Instruction], streams: Streams) -> dict[int, Node]:
    """Lanes past the model's limit share its last one, which then clashes with all that any of them does."""
    starts = {i: node for i, node in nodes.items() if node.role == START and node.communicates and not node.blocks}
    if not streams.multi_streaming and all(node.stream == NETWORK and not node.is_work for node in starts.values()):
        return nodes  # one stream runs them in turn
    lanes = {i: streams.lane(instructions[i]) for i in starts}
    distinct = list(dict.fromkeys(lanes.values()))
    numbers: dict[Lane, int] = {lane: min(number, MAX_LANES - 1) for number, lane in enumerate(distinct)}
    clashes = [0] * MAX_LANES
    for first in distinct:
        for second in distinct:
            if not may_overlap(first, second) and (first != second or len(lanes) > len(distinct)):
                clashes[numbers[first]] |= 1 << numbers[second]
    found = nodes.copy()
    for i, lane in lanes.items():
        if lane.stream is None and not nodes[i].is_work:
            found[i] = found[i]._replace(is_dealt=True)
        if clashes[numbers[lane]]:
            found[i] = found[i]._replace(lane=numbers[lane], clashes=clashes[numbers[lane]])
    return found


def pinned_as_written(problem: Problem, start: int) -> Problem:
    """For a collective that cannot help clashing. Edges keep it apart from those that it does not meet in the input."""
    pinned, changed = problem.nodes[start], {}
    before = set(pinned.predecessors)
    for i, other in enumerate(problem.nodes):
        if pinned.clashes_with(other):
            if NONE < other.partner < start:
                before.add(other.partner)
            elif NONE < pinned.partner < i and pinned.partner not in other.predecessors:
                changed[i] = other.after([pinned.partner])
            elif i < start and other.partner == NONE:  # it stays in flight, so its start will do
                before.add(i)
    changed[start] = pinned.after(before)._replace(lane=NONE, clashes=0)
    return problem.with_nodes(changed)
