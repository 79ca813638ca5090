"""Prices a change to one span of an order without simulating the rest. It agrees exactly with the simulator."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autoreorder.model.compiled import compiled_helper
from autoreorder.model.memory import count_alive
from autoreorder.model.problem import DONE, Arrays, Order, Records, pairs
from autoreorder.model.simulator import Schedule
from autoreorder.model.timing import MAIN, copy_side_streams, fill_tails, forwards
from autoreorder.model.vectors import Integers, integers, zeros


class Orders(NamedTuple):
    """A boundary p lies just before position p."""

    current: Order
    trial: Order  # the changed span, at its own positions
    position: Integers  # by node; the spare last entry, which NONE indexes, lies beyond the end
    open_count: Integers  # by boundary: the transfers that are started and not done


class Times(NamedTuple):
    """Of the current order, under one set of durations."""

    durations: Integers
    heads: Integers  # [boundary, stream]: when it is free
    tails: Integers  # [boundary, stream]: the longest path from then to the end
    ends: Integers  # [CURRENT or TRIAL, node]
    total: Integers  # [CURRENT or TRIAL]
    valid: Integers  # `heads` holds up to the first boundary, and `tails` down to the second


class Memory(NamedTuple):
    current: Integers  # by position
    trial: Integers
    last_use: Integers  # by buffer: a position
    seen: Integers


CURRENT, TRIAL = _HEADS, _TAILS = range(2)


def new_orders(schedule: Schedule) -> Orders:
    order, arrays = schedule.order, schedule.problem.arrays
    opened = np.where(arrays.opens_window, 1, np.where(arrays.role == DONE, -1, 0))
    open_count = np.append(0, np.cumsum(opened[order]))
    return Orders(order.copy(), order.copy(), np.append(schedule.position, len(order)), open_count)


def new_times(schedule: Schedule) -> Times:
    count, total = len(schedule.order), integers([schedule.time, schedule.time])
    heads, tails = zeros(2, count + 2, schedule.problem.arrays.stream_count + 1)  # the last row of `heads` is scratch
    return Times(schedule.durations, heads, tails, zeros(2, count + 1), total, integers([0, count]))


def new_memory(schedule: Schedule) -> Memory:
    arrays = schedule.problem.arrays
    (users, buffers), last_use = pairs(arrays.shared_uses), zeros(len(arrays.buffer_size))
    np.maximum.at(last_use, buffers, schedule.position[users])
    return Memory(schedule.memory.copy(), zeros(len(schedule.order)), last_use, zeros(len(last_use) + 1))


@compiled_helper
def commit(arrays: Arrays, orders: Orders, memory: Memory, low: int, high: int) -> None:
    """Makes the trial the order."""
    nodes, uses, open_count = arrays.nodes, arrays.shared_uses, orders.open_count[low]
    for at in range(low, high):
        node = orders.current[at] = orders.trial[at]
        orders.position[node] = at
        open_count += (1 if nodes[node].opens_window else 0) - (1 if nodes[node].role == DONE else 0)
        orders.open_count[at + 1] = open_count
        memory.current[at] = memory.trial[at]
        for use in range(uses[node], uses[node + 1]):
            if memory.last_use[uses[use]] < high:
                memory.last_use[uses[use]] = at


@compiled_helper
def commit_times(times: Times, low: int, high: int) -> None:
    times.total[CURRENT] = times.total[TRIAL]
    times.valid[_HEADS] = min(times.valid[_HEADS], low)
    times.valid[_TAILS] = max(times.valid[_TAILS], high)


@compiled_helper
def count_trial_memory(arrays: Arrays, orders: Orders, memory: Memory, low: int, high: int) -> None:
    alive = memory.current[high] - arrays.nodes[orders.current[high]].allocated if high < len(memory.current) else 0
    count_alive(arrays, orders.trial, low, high, alive, memory.last_use, memory.seen, memory.trial)


@compiled_helper
def time_trial(nodes: Records, orders: Orders, times: Times, low: int, high: int) -> None:
    """Sets its total. The longest path crosses boundary `high` on a stream, or from an open transfer to its done."""
    position, heads, tails, ends = orders.position, times.heads, times.tails, times.ends
    reach(nodes, orders, times, low, high)
    copy_side_streams(heads, low, -1)
    heads[-1, MAIN] = 0
    clock, longest, passing = heads[low, MAIN], 0, orders.open_count[low]
    for at in range(low, high):
        i = orders.trial[at]
        node = nodes[i]
        is_older = position[node.awaits] < low
        awaited = ends[CURRENT if is_older else TRIAL, node.awaits]
        clock, end = forwards(node, times.durations[i], clock, heads[-1, node.stream], awaited)
        ends[TRIAL, i] = heads[-1, node.stream] = end
        passing -= 1 if is_older else 0
        done_at = position[node.awaited_by]
        longest = max(longest, end + tails[done_at, MAIN] if done_at >= high else 0)
    heads[-1, MAIN] = clock
    for stream in range(heads.shape[1]):
        longest = max(longest, heads[-1, stream] + tails[high, stream])
    # A transfer that passes the whole span is unchanged, so it matters only if the rest has become shorter.
    at = low
    while passing and longest < times.total[CURRENT]:
        at -= 1
        i = orders.current[at]
        if nodes[i].opens_window and position[nodes[i].awaited_by] >= high:
            passing -= 1
            longest = max(longest, ends[CURRENT, i] + tails[position[nodes[i].awaited_by], MAIN])
    times.total[TRIAL] = longest


@compiled_helper
def reach(nodes: Records, orders: Orders, times: Times, low: int, high: int) -> None:
    """Brings the heads up to date as far as `low`, and the tails back to `high`."""
    order, heads, ends, first = orders.current, times.heads, times.ends, times.valid[_HEADS]
    clock = heads[first, MAIN]
    for at in range(first, low):
        i = order[at]
        node = nodes[i]
        copy_side_streams(heads, at, at + 1)
        clock, end = forwards(node, times.durations[i], clock, heads[at, node.stream], ends[CURRENT, node.awaits])
        ends[CURRENT, i] = heads[at + 1, node.stream] = end
        heads[at + 1, MAIN] = clock
    times.valid[_HEADS] = max(first, low)
    fill_tails(nodes, times.durations, order, orders.position, high, times.valid[_TAILS], times.tails)
    times.valid[_TAILS] = min(times.valid[_TAILS], high)
