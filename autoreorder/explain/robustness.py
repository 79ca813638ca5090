"""What is left of a gain when the durations are wrong. Both orders are priced again under the same errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np
from numpy.typing import NDArray

from autoreorder.model.compiled import compiled
from autoreorder.model.problem import DONE, NETWORK, START, Flags, Integers, Order, Problem, zeros
from autoreorder.model.simulator import simulate
from autoreorder.model.step import StepSchedule
from cost_models import Cluster

DURATION_ERROR = 0.15
REPORTED_SLOWDOWN = 1.6  # equal all-to-alls were measured at 2.2 ms alone and at 3.5 ms overlapped
_DRAWS, _SEED = 16, 0

Floats = NDArray[np.float64]
Clock = Callable[[Problem, Order, Integers], int]  # the time of one run of a problem, given its durations


@dataclass(frozen=True)
class Robustness:
    """A gain is the share of the input's step time that the new order saves. It is negative for a loss."""

    duration_error: float
    least_gain: float
    median_gain: float
    most_gain: float
    overlap_slowdown: float
    overlap_slowdown_is_assumed: bool  # the cluster sets none
    gain_with_overlap_slowdown: float


def assess(before: StepSchedule, after: StepSchedule, input_us: float, cluster: Cluster) -> Robustness:
    inlining = input_us * 1000 / before.time if before.time else 1.0  # `before` has had that gain already

    def gain(clock: Clock, factors: Sequence[Floats] | None = None) -> float:
        old = step_time(before, clock, factors) * inlining
        return round(1 - step_time(after, clock, factors) / old, 6) + 0.0 if old else 0.0

    gains = [gain(plain_time, factors) for factors in _errors(after)]
    stated = cluster.overlap_slowdown
    slowdown = stated if stated > 1 else REPORTED_SLOWDOWN
    slowed = gain(partial(contended_time, slowdown=slowdown))
    return Robustness(DURATION_ERROR, min(gains), median(gains), max(gains), slowdown, stated <= 1, slowed)


def _errors(whole: StepSchedule) -> list[list[Floats]]:
    """Factors by problem and node. Random errors mostly cancel, so two cases set all transfers against all kernels."""
    random = np.random.default_rng(_SEED)
    signs = [np.where(schedule.problem.arrays.role == START, 1.0, -1.0) for schedule in whole.schedules]
    biased = [[1 + way * DURATION_ERROR * each for each in signs] for way in (1, -1)]
    drawn = [[1 + DURATION_ERROR * random.choice((-1.0, 1.0), len(each)) for each in signs] for _ in range(_DRAWS)]
    return biased + drawn


def step_time(whole: StepSchedule, clock: Clock, factors: Sequence[Floats] | None = None) -> int:
    times: dict[int, int] = {}
    for index, (problem, schedule) in enumerate(zip(whole.step, whole.schedules, strict=True)):
        durations = schedule.problem.arrays.duration.copy()
        for node in problem.phases[0].skipped:
            durations[node] = problem.nodes[node].duration
        if factors:
            durations = np.rint(durations * factors[index]).astype(np.int64)
        for call in problem.calls:
            durations[call.node] = durations[call.node] if call.is_measured else call.time(times)
        by_phase = []
        for phase in problem.phases:
            active = durations.copy()
            active[list(phase.skipped)] = 0
            by_phase.append(clock(schedule.problem, schedule.order, active))
        times[index] = problem.mean(by_phase)
    return times[len(times) - 1]


def plain_time(problem: Problem, order: Order, durations: Integers) -> int:
    return simulate(problem, order, durations).time


def contended_time(problem: Problem, order: Order, durations: Integers, slowdown: float) -> int:
    """While a kernel and a network transfer run together, both take `slowdown` times as long."""
    arrays = problem.arrays
    machine = arrays.role, arrays.stream, arrays.partner, arrays.blocks
    return int(_run(*machine, durations, order, slowdown - 1.0, zeros(arrays.stream_count), zeros(len(order))))


@compiled
def _run(
    role: Integers,
    stream: Integers,
    partner: Integers,
    blocks: Flags,
    durations: Integers,
    order: Order,
    excess: float,
    free: Integers,
    end: Integers,
) -> int:
    """The network's `free` and `end` count work, of which `served` is done. Those of other streams are moments."""
    clock = served = 0
    for node in order:
        if role[node] == START:
            now = served if stream[node] == NETWORK else clock
            end[node] = free[stream[node]] = max(now, free[stream[node]]) + durations[node]
        if role[node] == DONE or blocks[node]:
            start = partner[node] if role[node] == DONE else node
            spent = max(end[start] - (served if stream[start] == NETWORK else clock), 0)
            clock += spent
            served += min(spent, free[NETWORK] - served)
        elif role[node] != START:
            shared = min(durations[node], free[NETWORK] - served)
            clock += durations[node] + int(shared * excess + 0.5)
            served += shared
    clock += free[NETWORK] - served
    for side in range(NETWORK + 1, len(free)):
        clock = max(clock, free[side])
    return int(clock)
