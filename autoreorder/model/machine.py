"""The machine: streams, and how fast each runs beside the others.

While a kernel and a collective run together, each is slowed by its own factor, and so are a copy to the host and
one from it. Where nothing is slowed this is the machine of `timing.py`, which the solvers search on; `overlap.py` leads
from one to the other.
"""

from __future__ import annotations

import numpy as np

from autoreorder.model.compiled import compiled, compiled_helper
from autoreorder.model.problem import DONE, KERNEL, NONE, START, Duplex, Order, Records
from autoreorder.model.vectors import Floats, Integers, zeros


def contended_times(
    nodes: Records, durations: Integers, slowdowns: Floats, duplex: Duplex, order: Order, stream_count: int
) -> tuple[Integers, Integers, Integers]:
    """By node: when it begins, when it ends, and how long the main stream stands idle there."""
    times = np.zeros((3, len(order)))
    heads, tails = np.full((2, stream_count), NONE, np.int64)
    _run(nodes, durations.astype(np.float64), slowdowns, duplex, order, heads, tails, zeros(len(order)), *times)
    begin, end, passed = np.rint(times).astype(np.int64)
    wait = zeros(len(order))
    wait[order] = np.diff(passed[order], prepend=0)
    return begin, end, np.where(nodes["role"] == KERNEL, 0, wait)


@compiled
def _run(
    nodes: Records,
    left: Floats,
    slowdowns: Floats,
    duplex: Duplex,
    order: Order,
    heads: Integers,
    tails: Integers,
    behind: Integers,
    begin: Floats,
    end: Floats,
    passed: Floats,
) -> None:
    """`left` is each node's work, and `passed` when the main stream is past it.

    A stream's queue runs from its head, through `behind`, to its tail.
    """
    clock = 0.0
    for i in order:
        node = nodes[i]
        begin[i] = clock
        if node.role == START:
            behind[i], end[i] = NONE, np.inf
            if heads[node.stream] == NONE:
                heads[node.stream] = i
            else:
                behind[tails[node.stream]] = i
            tails[node.stream] = i
        awaited = node.awaits if node.role == DONE else i if node.blocks else NONE
        kernel = NONE if node.role == START else i
        while (kernel != NONE and left[kernel] > 0) or (awaited != NONE and end[awaited] > clock):
            clock = _next_event(left, slowdowns, duplex, heads, behind, begin, end, clock, kernel)
        passed[i] = clock
        if kernel != NONE:
            end[i] = clock
    for stream in range(len(heads)):
        while heads[stream] != NONE:
            clock = _next_event(left, slowdowns, duplex, heads, behind, begin, end, clock, NONE)


@compiled_helper
def _next_event(
    left: Floats,
    slowdowns: Floats,
    duplex: Duplex,
    heads: Integers,
    behind: Integers,
    begin: Floats,
    end: Floats,
    clock: float,
    kernel: int,
) -> float:
    """Runs until the kernel or a transfer ends. A kernel beside several has the largest of their factors."""
    is_computing = kernel != NONE and left[kernel] > 0
    link_factor = duplex.factor if heads[duplex.to_host] != NONE and heads[duplex.from_host] != NONE else 1.0
    kernel_factor, span = 1.0, np.inf
    for stream, head in enumerate(heads):
        if head != NONE:
            kernel_factor = max(kernel_factor, slowdowns[head, 0])
            span = min(span, left[head] * _factor(slowdowns[head, 1], is_computing, duplex, stream, link_factor))
    if is_computing:
        span = min(span, left[kernel] * kernel_factor)
        left[kernel] = _remainder(left[kernel], kernel_factor, span)
    for stream, head in enumerate(heads):
        if head == NONE:
            continue
        left[head] = _remainder(
            left[head], _factor(slowdowns[head, 1], is_computing, duplex, stream, link_factor), span
        )
        if left[head] == 0:
            end[head], heads[stream] = clock + span, behind[head]
            if behind[head] != NONE:
                begin[behind[head]] = clock + span
    return clock + span


@compiled_helper
def _factor(beside_kernel: float, is_computing: bool, duplex: Duplex, stream: int, link_factor: float) -> float:
    is_link = (stream == duplex.to_host) | (stream == duplex.from_host)
    return (beside_kernel if is_computing else 1.0) * (link_factor if is_link else 1.0)


@compiled_helper
def _remainder(work: float, factor: float, span: float) -> float:
    """Exactly nothing for the work that set the span, whatever the rounding."""
    return 0.0 if work * factor <= span else max(work - span / factor, 0.0)
