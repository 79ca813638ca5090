"""What a search is asked to do with one problem, and what all searches share."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from autoreorder.model.construct import settle
from autoreorder.model.legality import faults, is_legal
from autoreorder.model.problem import NONE, START, UNLIMITED, Order, Problem
from autoreorder.model.simulator import Schedule, simulate
from autoreorder.model.vectors import Integers

# Searches that run side by side. How many depends on the problem alone, so the result does not depend on the cores.
LEAST_LANES, MOST_LANES = 2, 8
SPECK = 20  # a kernel that is this many times shorter and smaller than is typical seldom matters
_POLL_SECONDS = 0.05  # how soon Ctrl-C is noticed
_Result = TypeVar("_Result")

Rank = Callable[[Schedule], tuple[int, ...]]  # lower is better


@dataclass(frozen=True, eq=False)
class Task:
    """Lower the time within `memory_limit`, or the peak within `deadline`, and stop at `good_enough`.

    Estimates are never exact, so searches also watch the time with every transfer `stress_percent` longer.
    """

    problem: Problem
    minimize_memory: bool = False
    memory_limit: int = UNLIMITED
    deadline: int = UNLIMITED
    good_enough: int = 0
    stress_percent: int = 25
    stressed_deadline: int = UNLIMITED

    @cached_property
    def stressed_durations(self) -> Integers:
        arrays = self.problem.arrays
        overlaps = (arrays.role == START) & ~arrays.blocks
        return np.where(overlaps, arrays.duration + arrays.duration * self.stress_percent // 100, arrays.duration)

    @cached_property
    def time_unit(self) -> float:
        """A typical transfer."""
        arrays = self.problem.arrays
        transfers = arrays.duration[(arrays.role == START) & ~arrays.blocks]
        return typical(transfers if transfers.any() else arrays.duration)

    def stressed_time(self, order: Order) -> int:
        return simulate(self.problem, order, self.stressed_durations).time

    def own_time(self, schedule: Schedule) -> int:
        """Less what holds the network and the main stream at once, as a loop does. Gaps are judged against it."""
        arrays = self.problem.arrays
        return max(1, schedule.time - int(arrays.duration[arrays.blocks & (arrays.partner == NONE)].sum()))

    def rank(self, schedule: Schedule) -> tuple[int, ...]:
        """Lower is better: first by how far it misses what is required, then by the goal."""
        late = max(schedule.time - self.deadline, 0)
        if self.stressed_deadline != UNLIMITED:
            late += max(self.stressed_time(schedule.order) - self.stressed_deadline, 0)
        if self.minimize_memory:
            return late, max(schedule.peak, self.good_enough), schedule.time
        return max(schedule.peak - self.memory_limit, 0), late, schedule.time

    def is_done(self, schedule: Schedule) -> bool:
        if self.minimize_memory:
            return schedule.peak <= self.good_enough
        return schedule.time <= self.good_enough and schedule.peak <= self.memory_limit

    def legalized(self, order: Order) -> Schedule | None:
        """Simulated, once synchronous collectives have been made to run alone. None if it breaks a rule even then."""
        if faults(self.problem, order).any():
            order = settle(self.problem, order)
        return simulate(self.problem, order) if is_legal(self.problem, order) else None


def typical(values: Integers) -> float:
    """The size that a quarter of the total lies below, so that neither specks nor giants set the scale."""
    ranked = np.sort(values[values > 0])
    if not len(ranked):
        return 1.0
    total = np.cumsum(ranked)
    return float(ranked[np.searchsorted(total, total[-1] // 4)])


class Window(NamedTuple):
    low: int
    high: int


def merged(task: Task, start: Schedule, changes: Sequence[tuple[Window, Order]], rank: Rank) -> tuple[Schedule, bool]:
    """Takes over each change to a window of `start` that ranks no worse. Also says if one alone broke a rule.

    Windows are disjoint or the same.
    """
    best, order, has_failed = start, start.order, False
    for (low, high), changed in changes:
        if np.array_equal(changed[low:high], order[low:high]):
            continue
        trial = np.concatenate((order[:low], changed[low:high], order[high:]))
        found = task.legalized(trial)
        has_failed |= found is None and best is start
        if found and rank(found) <= rank(best):
            best, order = found, trial  # not as legalized, which may have moved a done out of its window
    return best, has_failed


@dataclass(eq=False)
class LaneRunner:
    """Runs the lanes, and knows when to give up early. Nothing but `stop` and `seconds` depends on the clock."""

    stop: threading.Event = field(default_factory=threading.Event)
    seconds: float | None = None
    on_work: Callable[[int], None] = lambda _: None
    _began: float = field(default_factory=time.monotonic)

    @property
    def is_stopped(self) -> bool:
        return self.stop.is_set() or (self.seconds is not None and time.monotonic() - self._began > self.seconds)

    @property
    def seconds_left(self) -> float:
        return math.inf if self.seconds is None else self.seconds - (time.monotonic() - self._began)

    def run(self, jobs: Sequence[Callable[[], _Result]], interrupt: Callable[[], None]) -> list[_Result]:
        """`interrupt` must make the jobs return soon. Waiting in short steps lets signal handlers run."""
        with ThreadPoolExecutor(min(len(jobs), os.cpu_count() or 1)) as pool:
            futures = [pool.submit(job) for job in jobs]
            try:
                while wait(futures, _POLL_SECONDS).not_done:
                    if self.is_stopped:
                        interrupt()
            except BaseException:
                while wait(futures, _POLL_SECONDS).not_done:
                    interrupt()
                raise
            return [future.result() for future in futures]
