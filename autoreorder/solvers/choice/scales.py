"""The units in which the program counts, and what it holds memory, time and host memory to be worth."""

from __future__ import annotations

import math

import numpy as np

from autoreorder.goal import HOST_WORTH
from autoreorder.model.vectors import Integers
from autoreorder.solvers.choice.checkpoints import Checkpoints
from autoreorder.solvers.choice.timeline import TO_HOST, Link, Question

_MEMORY_UNITS, _TIME_UNITS = 100_000, 10_000_000  # in the peak and in the step
# For the least memory: 1% of the step is not spent for under 0.2% of the peak, nor is an array offloaded to free under
# 0.5% of its size. The figures are the worth of the peak, of the step, and of offloading as much as the peak.
_FOR_MEMORY = (1.0, 0.2, 0.005)
# For the least time: the limit comes first.
_FOR_TIME = (1000.0, 1.0, HOST_WORTH)
_NEGLIGIBLE = (0.005, 0.0005)  # of the peak and of the step: so near its bound, a choice is not improved on
_LEAST_WEIGHT = 2  # of a unit, so that whole weights keep the proportions


class Scales:
    def __init__(self, question: Question, peak: int) -> None:
        self.peak, step_time = max(peak, 1), max(int(question.timelines[-1].clock[-1]), 1)
        self.unit, self.time_unit = -(-self.peak // _MEMORY_UNITS), -(-step_time // _TIME_UNITS)
        self.tick = self.unit / min(link.bytes_per_ns for link in question.links)  # ns
        self.level = min(question.memory_limit or 0, 100 * self.peak) // self.unit  # a lower peak earns nothing
        of_peak, of_time, of_host = _FOR_MEMORY if question.memory_limit is None else _FOR_TIME
        per_unit, per_time_unit = self.unit / self.peak, self.time_unit / step_time
        scale = _LEAST_WEIGHT / min(of_time * per_time_unit, of_peak * per_unit)
        self.peak_weight, self.time_weight = round(of_peak * per_unit * scale), round(of_time * per_time_unit * scale)
        self.negligible_cost = _NEGLIGIBLE[question.memory_limit is not None] * scale
        self._host_weight = of_host / self.peak * scale

    def size(self, size: int) -> int:
        return round(size / self.unit)

    def time(self, duration: float) -> int:
        return math.ceil(duration / self.time_unit)

    def host_cost(self, size: int) -> int:
        return math.ceil(size * self._host_weight)

    def cost(self, peak: int, added_time: int, host_size: int) -> float:
        """The program's objective."""
        memory = max(peak / self.unit, self.level) * self.peak_weight
        return memory + added_time / self.time_unit * self.time_weight + self.host_cost(host_size)


def capacities(checkpoints: Checkpoints, link: Link, direction: int) -> tuple[Integers, Integers]:
    """By checkpoint, the bytes that the link can move: to the host, since the checkpoint before began; from the host,
    until the next one ends. The second leaves that other checkpoint out, for transfers that belong to the stage itself.
    """
    idle, at = checkpoints.timeline.idle[direction], checkpoints.positions
    between = idle[at[1:]] - idle[at[:-1] + 1]
    if direction == TO_HOST:
        times = np.diff(idle[at], prepend=0), np.concatenate((idle[at[:1]], between))
    else:
        times = np.append(np.diff(idle[at + 1]), 0), np.append(between, 0)
    whole, inner = ((each * link.bytes_per_ns).astype(np.int64) for each in times)
    return whole, inner
