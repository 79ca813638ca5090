"""Small moves that cost nothing: hints that only break ties, and overlap that does not pay."""

from __future__ import annotations

import numpy as np

from autoreorder.model.legality import is_legal
from autoreorder.model.problem import EARLY, NONE, Order
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.vectors import positions
from autoreorder.solvers.task import Task

_MOST_WORK = 20_000_000  # nodes simulated in all: about a second


def break_ties(task: Task, best: Schedule) -> Schedule:
    """The time and the peak do not rise."""
    mover, table = _Mover(task, best), task.problem.table
    for start in np.flatnonzero((table["was_sync"] | table["blocks"]) & (table["partner"] != NONE)).tolist():
        mover.close_window(start, int(table["partner"][start]))
    # A node that moves goes past those that moved before it, so the one that should end up outermost moves last.
    for i in sorted(np.flatnonzero(table["leaning"]).tolist(), key=lambda i: -i if table["leaning"][i] == EARLY else i):
        mover.lean(i)
    return mover.best


class _Mover:
    def __init__(self, task: Task, best: Schedule) -> None:
        self.task, self.problem, self.best = task, task.problem, best
        self.tries = _MOST_WORK // len(best.order)

    def close_window(self, start: int, done: int) -> None:
        """A collective that was synchronous stays so unless overlap gains time, or would if transfers ran long."""
        start_at, done_at = positions(self.best.order)[[start, done]].tolist()
        if done_at > start_at + 1 and self.tries > 0:
            stressed = self.task.stressed_time(self.best.order)
            for order in (self.moved(start_at, done_at - 1), self.moved(done_at, start_at + 1)):
                if (found := self.if_free(order)) and self.task.stressed_time(order) <= stressed:
                    self.best = found
                    return

    def lean(self, node: int) -> None:
        """Tries the furthest place first, then bisects."""
        position, is_early = positions(self.best.order), self.problem.table["leaning"][node] == EARLY
        if is_early:
            furthest = max((position[p] + 1 for p in self.problem.predecessors[node]), default=0)
        else:
            furthest = min((position[s] - 1 for s in self.problem.successors[node]), default=len(position) - 1)
        reached, target = int(position[node]), int(furthest)
        while target != reached and self.tries > 0:
            if found := self.if_free(self.moved(reached, target)):
                self.best, reached = found, target
            else:
                furthest = target + (1 if is_early else -1)
            target = int(reached + furthest + (0 if is_early else 1)) // 2  # rounded away from `reached`

    def moved(self, source: int, target: int) -> Order:
        return np.insert(np.delete(self.best.order, source), target, self.best.order[source])

    def if_free(self, order: Order) -> Schedule | None:
        self.tries -= 1
        if not is_legal(self.problem, order):
            return None
        found = simulate(self.problem, order)
        return found if found.time <= self.best.time and found.peak <= self.best.peak else None
