"""The rules that an order must obey besides its edges: groups, hints, and which collectives may share time."""

from __future__ import annotations

from enum import IntEnum

from autoreorder.model.compiled import compiled, compiled_helper
from autoreorder.model.problem import (
    DONE,
    EARLY,
    LATE,
    MAX_LANES,
    NONE,
    START,
    Arrays,
    Order,
    PackedLists,
    Problem,
    Records,
)
from autoreorder.model.vectors import Integers, positions, zeros


class Fault(IntEnum):
    """Bit flags."""

    GROUP = 1  # a stranger stands inside its scheduling group
    HINT = 2  # it is not where its hint puts it
    SHARED_TIME = 4  # it runs synchronously while another collective is in flight, or the reverse
    IN_FLIGHT = 8  # it starts while the most collectives allowed are in flight
    CLASH = 16  # it starts while a collective is in flight with which it could deadlock


_GROUP, _HINT, _SHARED_TIME, _IN_FLIGHT, _CLASH = map(int, Fault)

# What is counted of the collectives whose windows are open: all, those that run alone, those that are capped, and
# those of each lane.
_ALL, _ALONE, _CAPPED, _FIRST_LANE = range(4)
IN_FLIGHT_COUNTS = _FIRST_LANE + MAX_LANES


def faults(problem: Problem, order: Order) -> Integers:
    """For each node, the `Fault` flags that it shows. Groups and hints need a problem without views."""
    found = zeros(len(order))
    _mark_faults(problem.arrays, order, 0, len(order), zeros(IN_FLIGHT_COUNTS), found)
    return found


def broken_edges(problem: Problem, order: Order) -> list[tuple[int, int]]:
    later, earlier, position = problem.nodes.predecessors.owners, problem.nodes.predecessors.values, positions(order)
    broken = position[earlier] > position[later]
    return list(zip(earlier[broken].tolist(), later[broken].tolist(), strict=True))


def is_legal(problem: Problem, order: Order) -> bool:
    return not broken_edges(problem, order) and not faults(problem, order).any()


@compiled_helper
def mark_faults(arrays: Arrays, order: Order, low: int, high: int, in_flight: Integers, found: Integers) -> bool:
    """Checks positions `low` to `high`, given the counts of `note_in_flight` at `low`. True if any is at fault."""
    nodes, any_fault = arrays.nodes, False
    for at in range(low, high):
        node, fault = nodes[order[at]], 0
        if node.group != NONE and not _group_is_whole(nodes, order, at):
            fault |= _GROUP
        if node.hint and not _hint_is_met(
            nodes, arrays.predecessors if node.hint == EARLY else arrays.successors, order, at
        ):
            fault |= _HINT
        if node.role == START and node.communicates:
            if (in_flight[_ALONE] and not node.exempt) or (node.runs_alone and in_flight[_ALL]):
                fault |= _SHARED_TIME
            if node.is_capped and in_flight[_CAPPED] >= arrays.max_in_flight:
                fault |= _IN_FLIGHT
            for lane in range(MAX_LANES if node.clashes else 0):
                if node.clashes >> lane & 1 and in_flight[_FIRST_LANE + lane]:
                    fault |= _CLASH
            note_in_flight(nodes, order[at], 1, in_flight)
        elif node.role == DONE:
            note_in_flight(nodes, node.partner, -1, in_flight)
            if nodes[node.partner].runs_alone_if_idle and _is_idle_and_shared(nodes, order, at, in_flight[_ALL]):
                fault |= _SHARED_TIME
        found[order[at]] = fault
        any_fault |= fault != 0
    return any_fault


_mark_faults = compiled(mark_faults)


@compiled_helper
def note_in_flight(nodes: Records, start: int, change: int, in_flight: Integers) -> None:
    node = nodes[start]
    if node.opens_window and node.communicates:
        in_flight[_ALL] += change
        in_flight[_ALONE] += change if node.runs_alone else 0
        in_flight[_CAPPED] += change if node.is_capped else 0
        if node.lane != NONE:
            in_flight[_FIRST_LANE + node.lane] += change


@compiled_helper
def _is_idle_and_shared(nodes: Records, order: Order, done_at: int, others_open: int) -> bool:
    is_shared, at = others_open > 0, done_at - 1
    while order[at] != nodes[order[done_at]].partner:
        node = nodes[order[at]]
        if node.is_work:
            return False
        is_shared |= node.role == START or node.role == DONE
        at -= 1
    return is_shared


@compiled_helper
def _group_is_whole(nodes: Records, order: Order, at: int) -> bool:
    """Judged where a run of members begins or ends: the run must hold them all."""
    member = nodes[order[at]]
    for step in (1, -1):
        outside = at - step
        if outside < 0 or outside >= len(order) or nodes[order[outside]].group != member.group:
            inside = at
            while 0 <= inside < len(order) and nodes[order[inside]].group == member.group:
                inside += step
            return bool(abs(inside - at) == member.group_size)
    return True


@compiled_helper
def _hint_is_met(nodes: Records, anchors: PackedLists, order: Order, at: int) -> bool:
    """Only nodes with the same hint may stand between a node and its anchor, and they keep their input order."""
    node = order[at]
    hint = nodes[node].hint
    step = -1 if hint == EARLY else 1
    at += step
    while 0 <= at < len(order):
        other = order[at]
        if lists(anchors, node, other):
            return True
        if nodes[other].hint != hint or (other > node) != (hint == LATE):
            return False
        at += step
    return True


@compiled_helper
def lists(rows: PackedLists, row: int, value: int) -> bool:
    for at in range(rows[row], rows[row + 1]):  # noqa: SIM110 (numba compiles no generators)
        if rows[at] == value:
            return True
    return False


@compiled_helper
def is_glued(nodes: Records, order: Order, at: int) -> bool:
    """Whether a group or a hint ties the node at `at` to the one before it."""
    before, node = nodes[order[at - 1]], nodes[order[at]]
    return bool((node.group != NONE and node.group == before.group) or node.hint == EARLY or before.hint == LATE)
