"""The rules that an order must obey besides its edges: groups, hints, and which collectives may share time."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from autoreorder.model.compiled import compiled, compiled_helper
from autoreorder.model.problem import (
    DONE,
    EARLY,
    LATE,
    NONE,
    START,
    Arrays,
    Integers,
    Order,
    Problem,
    Ragged,
    identity,
    positions,
    zeros,
)


class Fault(IntEnum):
    """Bit flags."""

    GROUP = 1  # a stranger stands inside its scheduling group
    HINT = 2  # it is not where its hint puts it
    SHARED_TIME = 4  # it runs synchronously while another collective is in flight, or the reverse
    IN_FLIGHT = 8  # it starts while the most collectives allowed are in flight


_GROUP, _HINT, _SHARED_TIME, _IN_FLIGHT = map(int, Fault)


def faults(problem: Problem, order: Order) -> Integers:
    """For each node, the `Fault` flags that it shows. Groups and hints need a problem without views."""
    found = zeros(len(order))
    mark_faults(problem.arrays, order, 0, len(order), zeros(3), found)
    return found


def broken_edges(problem: Problem, order: Order) -> list[tuple[int, int]]:
    edges, position = problem.arrays.predecessors, positions(order)
    later = np.repeat(identity(len(order)), np.diff(edges.offsets))
    broken = position[edges.values] > position[later]
    return list(zip(edges.values[broken].tolist(), later[broken].tolist(), strict=True))


def is_legal(problem: Problem, order: Order) -> bool:
    return not broken_edges(problem, order) and not faults(problem, order).any()


@compiled
def mark_faults(arrays: Arrays, order: Order, low: int, high: int, in_flight: Integers, found: Integers) -> bool:
    """Checks positions `low` to `high`, given the counts of `note_in_flight` at `low`. True if any is at fault."""
    any_fault = False
    for at in range(low, high):
        node, fault = order[at], 0
        if arrays.group[node] != NONE and not _group_is_whole(arrays, order, at):
            fault |= _GROUP
        if arrays.hint[node] and not _hint_is_met(arrays, order, at):
            fault |= _HINT
        if arrays.role[node] == START and arrays.communicates[node]:
            if not arrays.exempt[node] and (in_flight[1] or (arrays.blocks[node] and in_flight[0])):
                fault |= _SHARED_TIME
            if not arrays.stays_async[node] and in_flight[2] >= arrays.max_in_flight:
                fault |= _IN_FLIGHT
            note_in_flight(arrays, node, 1, in_flight)
        elif arrays.role[node] == DONE and arrays.communicates[arrays.partner[node]]:
            note_in_flight(arrays, arrays.partner[node], -1, in_flight)
            if _is_idle_and_crowded(arrays, order, at, in_flight[0]):
                fault |= _SHARED_TIME
        found[node] = fault
        any_fault |= fault != 0
    return any_fault


@compiled_helper
def opens_window(arrays: Arrays, node: int) -> bool:
    """A start does, unless it is a synchronous one with no done. With no done, a send's stays open to the end."""
    return bool(arrays.role[node] == START and (arrays.partner[node] != NONE or not arrays.blocks[node]))


@compiled_helper
def note_in_flight(arrays: Arrays, start: int, change: int, in_flight: Integers) -> None:
    """Counts the open windows: all of them, the synchronous ones, and those of collectives proper."""
    if not opens_window(arrays, start):
        return
    in_flight[0] += change
    in_flight[1] += change * (arrays.blocks[start] and not arrays.exempt[start])
    in_flight[2] += change * (not arrays.stays_async[start])


@compiled_helper
def _is_idle_and_crowded(arrays: Arrays, order: Order, done_at: int, others_open: int) -> bool:
    """XLA runs a collective whose window holds no work on the main stream, where it may share time with no other."""
    start = arrays.partner[order[done_at]]
    if arrays.stays_async[start] or arrays.exempt[start] or arrays.blocks[start]:
        return False
    is_crowded = others_open > 0
    at = done_at - 1
    while order[at] != start:
        node = order[at]
        if arrays.is_work[node]:
            return False
        is_crowded |= arrays.role[node] == START or arrays.role[node] == DONE
        at -= 1
    return is_crowded


@compiled_helper
def _group_is_whole(arrays: Arrays, order: Order, at: int) -> bool:
    """Judged where a run of members begins or ends: the run must hold them all."""
    group = arrays.group[order[at]]
    for step in (1, -1):
        outside = at - step
        if outside < 0 or outside >= len(order) or arrays.group[order[outside]] != group:
            length, inside = 0, at
            while 0 <= inside < len(order) and arrays.group[order[inside]] == group:
                length += 1
                inside += step
            return bool(length == arrays.group_size[group])
    return True


@compiled_helper
def _hint_is_met(arrays: Arrays, order: Order, at: int) -> bool:
    """Only nodes with the same hint may stand between a node and its anchor, and they keep their input order."""
    node = order[at]
    hint = arrays.hint[node]
    anchors = arrays.predecessors if hint == EARLY else arrays.successors
    step = -1 if hint == EARLY else 1
    at += step
    while 0 <= at < len(order) and not _lists(anchors, node, order[at]):
        other = order[at]
        if arrays.hint[other] != hint or (other > node) != (hint == LATE):
            return False
        at += step
    return True


@compiled_helper
def _lists(rows: Ragged, row: int, value: int) -> bool:
    for at in range(rows.offsets[row], rows.offsets[row + 1]):  # noqa: SIM110 (numba compiles no generators)
        if rows.values[at] == value:
            return True
    return False
