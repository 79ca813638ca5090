"""Greedy orders, made by packing: a start for an exact solver on its own, and a way to lower a peak at no cost."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from autoreorder.model.bounds import heads_and_tails
from autoreorder.model.construct import construct
from autoreorder.model.problem import START, UNLIMITED, Order, Problem
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.vectors import Integers, integers, positions, zeros
from autoreorder.solvers.anneal.justification import justified
from autoreorder.solvers.task import LaneRunner, Rank, Task, Window

_PACKINGS = ((1,), (1, -1), (-1, 1))
_NARROWEST, _MOST_SPANS = 12, 64  # nodes in a span, and spans of one width
_MOST_PASSES = 8


def packed(task: Task, best: Schedule, runner: LaneRunner) -> Schedule:
    """Packs the whole order, and then ever narrower spans of it: memory often forbids that only around the peak.

    A span is tried in the order of each guide. This moves work from layer to layer, for which windows are too narrow.
    """
    guides = _guides(task.problem)

    def rank(schedule: Schedule) -> tuple[int, ...]:
        return *task.rank(schedule), int((schedule.memory >> 10).sum())  # what is freed may serve another span

    for _ in range(_MOST_PASSES):
        before = best
        for (low, high), guide, steps in product(_spans(len(best.order)), guides, _PACKINGS):
            if task.is_done(best) or runner.is_stopped:
                return best
            span = best.order[low:high]
            order = justified(best, steps, low, span[np.argsort(guide[span], kind="stable")])
            best = _better(task, best, order, rank)
        if best.time == before.time:
            break
    return best


def just_in_time(task: Task, best: Schedule, start: Order) -> Schedule:
    """Packs `start`, an order that needs less memory, so that transfers or kernels wait as little as they may.

    A search that was free to use memory leaves transfers in any order, which no small move undoes at equal speed.
    """
    for durations, steps in product((task.stressed_durations, None), ((1,), (-1,), (1, -1))):
        best = _better(task, best, justified(simulate(task.problem, start, durations), steps, 0, start), task.rank)
    return best


def _better(task: Task, best: Schedule, order: Order, rank: Rank) -> Schedule:
    if rank(simulate(task.problem, order)) >= rank(best):
        return best
    order = construct(task.problem, positions(order).tolist()) if task.problem.is_restricted else order
    return min(best, task.legalized(order) or best, key=rank)


def _spans(count: int) -> Iterator[Window]:
    """Each overlaps half of the one before it."""
    parts = 1
    while parts == 1 or (count // parts >= _NARROWEST and parts <= _MOST_SPANS):
        yield from (Window(count * i // (2 * parts), count * (i + 2) // (2 * parts)) for i in range(2 * parts - 1))
        parts *= 2


def _guides(problem: Problem) -> list[Integers]:
    """Keys by node: the order as it stands; what leads to the earliest transfers first; the longest path first.

    No node's key is below a predecessor's, so a stable sort by one keeps the edges.
    """
    heads, tails = heads_and_tails(problem)
    keys = np.where(problem.arrays.role == START, heads, UNLIMITED).tolist(), (-tails - problem.durations).tolist()
    for node, key in product(reversed(range(len(problem))), keys):
        for earlier in problem.predecessors[node]:
            key[earlier] = min(key[earlier], key[node])
    return [zeros(len(problem)), *map(integers, keys)]
