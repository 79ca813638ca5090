"""Turns an order into times and memory. Every reported figure comes from here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from autoreorder.model.compiled import compiled
from autoreorder.model.machine import contended_times
from autoreorder.model.memory import count_alive
from autoreorder.model.problem import DONE, KERNEL, Arrays, Order, Problem, Records
from autoreorder.model.timing import forwards
from autoreorder.model.vectors import Floats, Integers, positions, zeros


@dataclass(frozen=True, eq=False)
class Schedule:
    """An order with its price. For a start, `begin` and `end` are its transfer's; for a done, its wait's."""

    problem: Problem
    order: Order
    durations: Integers
    time: int
    peak: int
    begin: Integers  # by node
    end: Integers  # by node
    wait: Integers  # by node: how long the main stream stands idle there
    memory: Integers  # by position: the bytes alive while that node runs

    @cached_property
    def position(self) -> Integers:
        return positions(self.order)


def simulate(problem: Problem, order: Order, durations: Integers | None = None) -> Schedule:
    arrays = problem.arrays
    durations = problem.durations if durations is None else durations
    begin, end, wait = times(problem, order, durations, problem.slowdowns if problem.is_contended else None)
    memory = _memory(arrays, order)
    return Schedule(problem, order, durations, int(end.max()), int(memory.max()), begin, end, wait, memory)


def times(
    problem: Problem, order: Order, durations: Integers | None, slowdowns: Floats | None
) -> tuple[Integers, Integers, Integers]:
    """A schedule's `begin`, `end` and `wait`. With no `slowdowns`, nothing is slowed."""
    arrays, count = problem.arrays, len(order)
    durations = problem.durations if durations is None else durations
    if slowdowns is not None:
        return contended_times(arrays.nodes, durations, slowdowns, problem.duplex, order, arrays.stream_count)
    begin, end, wait = zeros(count), zeros(count + 1), zeros(count)
    _run(arrays.nodes, durations, order, zeros(arrays.stream_count + 1), begin, end, wait)
    return begin, end[:-1], wait


def _memory(arrays: Arrays, order: Order) -> Integers:
    memory, buffers = zeros(len(order)), len(arrays.buffer_size)
    _count_alive(arrays, order, 0, len(order), 0, zeros(buffers), zeros(buffers + 1), memory)
    return memory


_count_alive = compiled(count_alive)


@compiled
def _run(
    nodes: Records, durations: Integers, order: Order, free: Integers, begin: Integers, end: Integers, wait: Integers
) -> None:
    clock = 0
    for i in order:
        node, reached = nodes[i], clock
        clock, end[i] = forwards(node, durations[i], clock, free[node.stream], end[node.awaits])
        free[node.stream] = end[i]
        begin[i] = reached if node.role == DONE else end[i] - durations[i]
        wait[i] = 0 if node.role == KERNEL else clock - reached
