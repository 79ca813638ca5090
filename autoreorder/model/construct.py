"""Builds a legal order that stays as close as it can to a wished-for one. For problems without views."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autoreorder.model.legality import Fault, broken_edges, faults
from autoreorder.model.problem import EARLY, LATE, NONE, START, Order, Problem
from autoreorder.model.vectors import Integers, identity, integers, positions

_MOST_REPAIRS = 12  # two or three suffice unless the rules contradict each other, and then none do
_JUST_BEFORE, _JUST_AFTER = -0.5, 0.25  # places between two positions, which leave room for breaking ties

Priorities = Sequence[float] | Integers


def construct(problem: Problem, priority: Priorities | None = None) -> Order:
    """Nodes with a lower priority go first, as far as the rules allow; the default is the input order.

    The edges always hold. Where the other rules contradict each other some fault remains, so check the result.
    """
    wished: Priorities = priority if priority is not None else identity(len(problem))
    for _ in range(_MOST_REPAIRS):
        order = with_annotations(problem, wished)
        if not (faults(problem, order) & (Fault.SHARED_TIME | Fault.IN_FLIGHT | Fault.CLASH)).any():
            break
        wished = places = _settled_positions(problem, order).tolist()
        for node in reversed(order.tolist()):  # a done that moves up takes along what it has to follow
            for earlier in problem.predecessors[node]:
                places[earlier] = min(places[earlier], places[node])
    return order


def with_annotations(problem: Problem, priority: Priorities) -> Order:
    """Obeys the edges, the groups and the hints."""
    wished = integers(np.argsort(priority, kind="stable"))
    if not (problem.is_annotated or broken_edges(problem, wished)):
        return wished
    order = topological(problem, priority)
    if problem.is_annotated:
        order = _with_hint(problem, order, EARLY, problem.predecessors, problem.successors)
        order = _with_hint(problem, order[::-1], LATE, problem.successors, problem.predecessors)[::-1]
    return integers(order)


def settle(problem: Problem, order: Order) -> Order:
    """Moves dones earlier until no synchronous collective shares time with another, and no two lanes clash.

    On one first-in, first-out stream this costs neither time nor memory: whoever waits for a transfer has waited for
    all before it. It may break an edge into a done, or an annotation.
    """
    return integers(np.argsort(_settled_positions(problem, order), kind="stable"))


def _settled_positions(problem: Problem, order: Order) -> NDArray[np.float64]:
    arrays, position = problem.arrays, positions(order)
    place = position.astype(np.float64)
    starts = order[(arrays.role[order] == START) & arrays.communicates[order]]
    dones, start_at = arrays.partner[starts], position[starts]
    is_paired, blocks = dones != NONE, arrays.blocks[starts]
    due = np.where(blocks, start_at + _JUST_AFTER, np.where(is_paired, place[dones], len(order)))
    capped = np.flatnonzero(arrays.is_capped[starts])
    if len(capped) > arrays.max_in_flight:
        older, newer = capped[: -arrays.max_in_flight], capped[arrays.max_in_flight :]
        due[older] = np.minimum(due[older], start_at[newer] + _JUST_BEFORE)
    for lane in np.unique(arrays.lane[starts]).tolist() if problem.has_lanes else ():
        is_rival = arrays.clashes[starts] >> max(lane, 0) & (lane != NONE)
        next_rival = _least_from_here(np.where(is_rival, start_at + _JUST_BEFORE, len(order)))
        due[:-1] = np.where(arrays.lane[starts[:-1]] == lane, np.minimum(due[:-1], next_rival[1:]), due[:-1])
    for stream in np.unique(arrays.stream[starts]).tolist():
        is_on_it = arrays.stream[starts] == stream
        due[is_on_it] = _least_from_here(due[is_on_it])
    work_before = np.concatenate(([0], np.cumsum(arrays.is_work[order])))
    is_idle = work_before[np.ceil(due).astype(np.int64)] == work_before[start_at + 1]
    is_alone = arrays.runs_alone[starts] | (is_idle & arrays.runs_alone_if_idle[starts])
    due[is_alone] = start_at[is_alone] + _JUST_AFTER
    next_alone = _least_from_here(np.where(is_alone, start_at + _JUST_BEFORE, len(order)))
    due[:-1] = np.minimum(due[:-1], next_alone[1:])
    if arrays.group.max() != NONE:  # a done may not land inside a group that is not its own
        group_at = np.full(arrays.group.max() + 2, len(order))
        np.minimum.at(group_at, arrays.group, position)
        host = arrays.group[order[np.minimum(np.ceil(due).astype(np.int64), len(order) - 1)]]
        due = np.where((host != NONE) & (host != arrays.group[starts]), group_at[host] + _JUST_BEFORE, due)
    tie_break = np.linspace(0, _JUST_AFTER / 2, len(starts), endpoint=False)
    place[dones[is_paired]] = (due + tie_break)[is_paired]
    return place


def _least_from_here(places: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.minimum.accumulate(places[::-1])[::-1]


def topological(problem: Problem, priority: Priorities) -> list[int]:
    """A group is ready when all that it needs from outside is placed, and is then placed whole."""
    count, priority = len(problem), np.asarray(priority).tolist()
    unit = [i if group == NONE else count + group for i, group in enumerate(problem.table["group"].tolist())]
    members: dict[int, list[int]] = {}
    missing_outside: dict[int, int] = {}
    for i, earlier in enumerate(problem.predecessors):
        members.setdefault(unit[i], []).append(i)
        missing_outside[unit[i]] = missing_outside.get(unit[i], 0) + sum(unit[p] != unit[i] for p in earlier)
    rank = {key: min(priority[i] for i in inside) for key, inside in members.items()}
    missing = problem.nodes.predecessors.lengths.tolist()
    ready = sorted((rank[key], key) for key, waits in missing_outside.items() if waits == 0)
    order = []
    while ready:
        current = heapq.heappop(ready)[1]
        ready_inside = sorted((priority[i], i) for i in members[current] if missing[i] == 0)
        while ready_inside:
            order.append(placed := heapq.heappop(ready_inside)[1])
            for later in problem.successors[placed]:
                missing[later] -= 1
                if unit[later] != current:
                    missing_outside[unit[later]] -= 1
                    if missing_outside[unit[later]] == 0:
                        heapq.heappush(ready, (rank[unit[later]], unit[later]))
                elif missing[later] == 0:
                    heapq.heappush(ready_inside, (priority[later], later))
    assert len(order) == count, "groups with a gap or a cycle are refused when the problem is built"
    return order


def _with_hint(
    problem: Problem, order: list[int], hint: int, before: Sequence[Sequence[int]], after: Sequence[Sequence[int]]
) -> list[int]:
    """Places each node that has the hint as soon as all `before` it are placed. Late hints take the order backwards."""
    sign = 1 if hint == EARLY else -1
    is_hinted = (problem.table["hint"] == hint).tolist()
    missing = [len(earlier) for earlier in before]
    ready = sorted(sign * node for node in order if is_hinted[node] and missing[node] == 0)
    others = (node for node in order if not is_hinted[node])
    placed: list[int] = []
    while len(placed) < len(order):
        placed.append(sign * heapq.heappop(ready) if ready else next(others))
        for later in after[placed[-1]]:
            missing[later] -= 1
            if missing[later] == 0 and is_hinted[later]:
                heapq.heappush(ready, sign * later)
    return placed
