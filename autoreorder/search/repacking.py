"""Repairs an order that XLA packs badly, by moves that XLA's own allocation judges.

Orders with the same time and the same live bytes differ by up to a tenth in what XLA allocates, for reasons that no
cheaper count sees: a temporary may lie in a result that is not yet written, or in a carried array while that is empty.
So moves are aimed at what really fills the heap, sifted by their time, and only then judged.
"""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import NamedTuple

import numpy as np

from autoreorder.allocation.allocator import Allocator
from autoreorder.allocation.assignment import Allocation, Limits
from autoreorder.model.construct import settle
from autoreorder.model.legality import faults, is_legal
from autoreorder.model.problem import NONE, UNLIMITED, Order, Problem
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.model.vectors import integers, positions
from autoreorder.search.candidate import Candidate

# A judgement costs as much as a hundred simulations, so each gets several moves. Measured on the benchmark's modules.
_MOST_MOVES, _DRAWS_FOR_A_MOVE = 12, 4
_AIMED_SHARE = 0.9  # of the moves; the rest can find a result that should be written later
_LENGTHENING_SHARE = 0.25  # a longer life moves an array forward in the order in which XLA packs
_RISING_SHARE = 0.25  # of the judgements; in the others no move may raise the live bytes, which seldom packs better
_OVERHANG_PARTS = 100  # so that it only breaks ties: repeated layers must all be mended before the heap gets lower
_LEAST_GAIN_PARTS = 5000  # of the allocation: a smaller gain is not worth the time that its moves have cost
_FURTHEST_MOVE = 512  # nodes
_MOST_TRIES, _TRIES_FOR_A_NODE = 400, 4
_WORK, _PAIRS_IN_A_UNIT = 500_000, 2000  # about two seconds; a judgement takes a unit a node, and one for so many pairs
GAIN_PARTS = 10  # a repair may give up one part in so many of the time that an order has gained


class _Handle(NamedTuple):
    size: int
    problem: int
    node: int
    direction: int


def usual_tries(step: Step) -> int:
    """The judgements of one repacking, at normal effort."""
    nodes = sum(map(len, step))
    return max(min(_WORK // (nodes + nodes**2 // _PAIRS_IN_A_UNIT), _MOST_TRIES, _TRIES_FOR_A_NODE * nodes), 4)


def repack(
    start: Candidate,
    on: StepSchedule,
    limits: Limits,
    deadline: int,
    tries: int,
    stops_at_fit: bool = True,
    is_stopped: Callable[[], bool] = lambda: False,
) -> Candidate:
    """`on` is `start` on the machine that `deadline` is for.

    The moves that it tries do not depend on the limit, so a looser one only ends the same walk sooner.
    """
    if stops_at_fit and limits.excess(start.allocation) <= 0:
        return start
    walk = _Walk(start.rewritten.allocator, limits, Random(on.time + deadline))
    schedules, current, orders, best = on.schedules, start.allocation, on.orders, start.allocation
    spent, handles = 0, walk.handles(current)
    for turn in range(1, tries + 1):
        if not handles or is_stopped() or (stops_at_fit and limits.excess(best) <= 0):
            break
        # Time is handed out slowly, or the first moves would waste it.
        spare = max(min(deadline, 2 * on.time) - on.time, 0) * turn**2 // tries**2 - spent
        index = walk.draw(handles).problem
        runs, before = max(on.step[index].runs, 1), schedules[index]
        moved = walk.shaken(
            before, before.time + spare // runs, [handle for handle in handles if handle.problem == index]
        )
        if moved is before:
            continue
        trial = [*schedules[:index], moved, *schedules[index + 1 :]]
        found = walk.allocator.allocation([schedule.order for schedule in trial])
        lowered = limits.excess(best) - limits.excess(found)
        if lowered > best.most_bytes // _LEAST_GAIN_PARTS or limits.excess(found) <= 0 < limits.excess(best):
            orders, best = [schedule.order for schedule in trial], found
        if walk.cost(found) <= walk.cost(current):
            schedules, current, handles = trial, found, walk.handles(found)
            spent += (moved.time - before.time) * runs
    # The moves saw one phase of one problem each.
    is_better = best is not start.allocation and simulate_step(on.step, orders).time <= max(deadline, on.time)
    return start.in_orders(orders) if is_better else start


class _Walk(NamedTuple):
    allocator: Allocator
    limits: Limits
    random: Random

    def cost(self, allocation: Allocation) -> int:
        """The packing jumps about, so the bytes that a perfect one would need count too: they show progress."""
        overhang = int(allocation.overhang.sum()) // _OVERHANG_PARTS
        return self.limits.excess(allocation) + allocation.fullest_bytes + overhang

    def handles(self, allocation: Allocation) -> list[_Handle]:
        found = (
            _Handle(size, *self.allocator.node_at(point), direction) for size, point, direction in allocation.handles()
        )
        return [handle for handle in found if handle.node != NONE]

    def draw(self, handles: list[_Handle]) -> _Handle:
        return self.random.choices(handles, [handle.size for handle in handles])[0]

    def shaken(self, schedule: Schedule, deadline: int, handles: list[_Handle]) -> Schedule:
        problem, wanted = schedule.problem, self.random.randint(1, _MOST_MOVES)
        most_live = UNLIMITED if self.random.random() < _RISING_SHARE else schedule.peak
        for _ in range(wanted * _DRAWS_FOR_A_MOVE):
            if self.random.random() < _AIMED_SHARE:
                _, _, node, direction = self.draw(handles)
            else:
                node, direction = self.random.randrange(len(problem)), self.random.choice((-1, 1))
            direction *= -1 if self.random.random() < _LENGTHENING_SHARE else 1
            reach = 1 << self.random.randint(0, min(_FURTHEST_MOVE, len(problem)).bit_length())
            distance = direction * self.random.randint(1, reach)
            order = _dragged(problem, schedule.order, int(positions(schedule.order)[node]), distance)
            if order is not None and faults(problem, order).any():
                order = settle(problem, order)
                order = order if is_legal(problem, order) else None
            if order is not None and (moved := simulate(problem, order)).time <= deadline and moved.peak <= most_live:
                schedule, wanted = moved, wanted - 1
            if not wanted:
                break
        return schedule


def _dragged(problem: Problem, order: Order, at: int, distance: int) -> Order | None:
    """Moves a node later or earlier, with all on its way that must stay on that side of it."""
    low, high = sorted((at, min(max(at + distance, 0), len(order) - 1)))
    window = order[low : high + 1].tolist()[:: 1 if distance > 0 else -1]
    held, passed, dragged = {window[0]}, [], []
    for node in window:
        if node in held:
            dragged.append(node)
            held.update(problem.successors[node] if distance > 0 else problem.nodes[node].predecessors)
        else:
            passed.append(node)
    if not passed:
        return None
    return np.concatenate((order[:low], integers((passed + dragged)[:: 1 if distance > 0 else -1]), order[high + 1 :]))
