"""Memory as the search counts it: a loop's body may use the room of a carried array while that stands empty.

Live bytes count such an array for the whole loop. XLA lends its room from the last read of the old value to the
making of the new one, which is a fifth of the memory where weights are gathered a trip ahead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autoreorder.model.calls import Phase
from autoreorder.model.lists import Lists
from autoreorder.model.problem import NONE, Buffer, Buffers, Node, Nodes, Order, Problem, table_of
from autoreorder.model.step import Step
from autoreorder.model.vectors import identity, integers


def with_lending(step: Step) -> Step:
    """A body with carries gains a first and a last node, and buffers for their old and new values."""
    if not any(problem.carries for problem in step):
        return step
    lent = [sum(carry.size for carry in problem.carries) for problem in step]
    found = []
    for problem in step:
        calls = tuple(replace(call, lent=lent[call.callees[-1]]) for call in problem.calls)
        found.append(_framed(replace(problem, calls=calls)) if problem.carries else replace(problem, calls=calls))
    return tuple(found)


def framed(step: Step, orders: Sequence[Order]) -> list[Order]:
    """Orders of the step, as orders of `with_lending(step)`."""
    return [
        np.concatenate(([0], order + 1, [len(order) + 1])) if problem.carries else order
        for problem, order in zip(step, orders, strict=True)
    ]


def unframed(step: Step, orders: Sequence[Order]) -> list[Order]:
    return [order[1:-1] - 1 if problem.carries else order for problem, order in zip(step, orders, strict=True)]


def _framed(body: Problem) -> Problem:
    last, edges, end = len(body) + 1, body.nodes.predecessors, table_of([Node(is_work=False)])
    table = np.concatenate((end, body.table, end))
    table["partner"] += table["partner"] != NONE
    sources, sinks = (np.flatnonzero(each.lengths == 0) + 1 for each in (edges, edges.transposed))
    later = np.concatenate((edges.owners + 1, sources, np.full_like(sinks, last)))
    earlier = np.concatenate((edges.values + 1, np.zeros_like(sources), sinks))
    optional = {node + 1: tuple(each + 1 for each in before) for node, before in body.nodes.optional.items()}
    old = [Buffer(size, 0, tuple(each + 1 for each in readers) or (0,)) for size, readers, _ in body.carries]
    new = [Buffer(size, maker + 1, (last,)) for size, _, maker in body.carries]
    return replace(
        body,
        nodes=Nodes(table, Lists.of_pairs(later, earlier, last + 1), optional),
        buffers=Buffers.of([*body.buffers.renumbered(identity(len(body)) + 1), *old, *new]),
        calls=tuple(replace(call, node=call.node + 1) for call in body.calls),
        phases=tuple(Phase(runs, tuple((integers(skipped) + 1).tolist())) for runs, skipped in body.phases),
        carries=(),
    )
