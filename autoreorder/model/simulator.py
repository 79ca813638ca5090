"""Turns an order into times and memory. Every reported figure comes from here.

The machine has one main stream and first-in, first-out side streams. A transfer begins when its start is reached and
its stream is free; its done makes the main stream wait for its end. A sequence ends when all streams are idle.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autoreorder.model.compiled import compiled
from autoreorder.model.problem import DONE, START, Arrays, Flags, Integers, Order, Problem, positions, zeros


@dataclass(frozen=True, eq=False)
class Schedule:
    """An order with its price. For a start, `begin` and `end` are its transfer's; for a done, its wait's."""

    problem: Problem
    order: Order
    time: int
    peak: int
    begin: Integers  # by node
    end: Integers  # by node
    wait: Integers  # by node: how long the main stream stands idle there
    memory: Integers  # by position: the bytes alive while that node runs


def simulate(problem: Problem, order: Order, durations: Integers | None = None) -> Schedule:
    arrays, count = problem.arrays, len(order)
    begin, end, wait, memory = zeros(count), zeros(count), zeros(count), zeros(count)
    durations = arrays.duration if durations is None else durations
    time = _run(arrays, durations, order, zeros(arrays.stream_count), begin, end, wait)
    _count_memory(arrays, order, np.zeros(len(arrays.buffer_size), np.bool_), memory)
    if arrays.carried_size.size:
        memory += np.maximum(carried_in_use(problem, order) - problem.carried_allowance, 0)
    return Schedule(problem, order, int(time), int(memory.max()), begin, end, wait, memory)


def carried_in_use(problem: Problem, order: Order) -> Integers:
    """By position, the bytes of carried arrays that hold a value."""
    position, change = positions(order).tolist(), zeros(len(order) + 1)
    for size, writer, readers in problem.carried:
        change[0] += size
        change[max((position[reader] + 1 for reader in readers), default=0)] -= size
        change[position[writer]] += size
    return np.cumsum(change[:-1])


@compiled
def _run(
    arrays: Arrays, durations: Integers, order: Order, free: Integers, begin: Integers, end: Integers, wait: Integers
) -> int:
    clock = 0
    for node in order:
        if arrays.role[node] == START:
            stream = arrays.stream[node]
            begin[node] = max(clock, free[stream])
            end[node] = free[stream] = begin[node] + durations[node]
            if arrays.blocks[node]:
                wait[node] = end[node] - clock
                clock = end[node]
        elif arrays.role[node] == DONE:
            begin[node] = clock
            end[node] = clock = max(clock, end[arrays.partner[node]])
            wait[node] = clock - begin[node]
        else:
            begin[node] = clock
            end[node] = clock = clock + durations[node]
    for until in free:
        clock = max(clock, until)
    return clock


@compiled
def _count_memory(arrays: Arrays, order: Order, is_alive: Flags, memory: Integers) -> None:
    alive = 0
    for at in range(len(order) - 1, -1, -1):  # backwards, a buffer appears at its last user
        node = order[at]
        alive += arrays.released[node]
        for use in range(arrays.shared_uses.offsets[node], arrays.shared_uses.offsets[node + 1]):
            buffer = arrays.shared_uses.values[use]
            if not is_alive[buffer]:
                is_alive[buffer] = True
                alive += arrays.buffer_size[buffer]
        memory[at] = alive
        alive -= arrays.allocated[node]
