"""What is left of a gain when the durations are wrong. Both orders are priced again under the same errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from autoreorder.model.problem import START, Floats, Problem, Slowdown
from autoreorder.model.simulator import times
from autoreorder.model.step import StepSchedule
from cost_models import Cluster

DURATION_ERROR = 0.15  # about the cost model's median error on one collective
# The ends of what has been measured; docs/machine.md has the sources.
MILD, HARSH = Slowdown(1.1, 1.1), Slowdown(2.0, 1.3)
REPORTED_SLOWDOWN = 1.6  # equal all-to-alls were measured at 2.2 ms alone and at 3.5 ms overlapped
_DRAWS, _SEED = 16, 0


@dataclass(frozen=True)
class Robustness:
    """A gain is the share of the input's step time that the new order saves. It is negative for a loss."""

    duration_error: float
    least_gain: float
    median_gain: float
    most_gain: float
    gain_with_mild_overlap: float
    gain_with_harsh_overlap: float
    overlap_slowdown: float  # one factor for both sides
    overlap_slowdown_is_assumed: bool  # the cluster sets none
    gain_with_overlap_slowdown: float


def assess(before: StepSchedule, after: StepSchedule, input_us: float, cluster: Cluster) -> Robustness:
    inlining = input_us * 1000 / before.time if before.time else 1.0  # `before` has had that gain already

    def gain(errors: Sequence[Floats] | None = None, slowdown: Slowdown | None = None) -> float:
        old = _step_time(before, errors, slowdown) * inlining
        return round(1 - _step_time(after, errors, slowdown) / old, 6) + 0.0 if old else 0.0  # the sum has no sign

    gains = [gain(errors) for errors in _errors(after)]
    is_assumed = cluster.overlap_slowdown <= 1
    both = REPORTED_SLOWDOWN if is_assumed else cluster.overlap_slowdown
    mild, harsh, even = (gain(slowdown=each) for each in (MILD, HARSH, Slowdown(both, both)))
    return Robustness(DURATION_ERROR, min(gains), median(gains), max(gains), mild, harsh, both, is_assumed, even)


def _errors(whole: StepSchedule) -> list[list[Floats]]:
    """Factors by problem and node. Random errors mostly cancel, so two cases set all transfers against all kernels."""
    random = np.random.default_rng(_SEED)
    signs = [np.where(schedule.problem.arrays.role == START, 1.0, -1.0) for schedule in whole.schedules]
    biased = [[1 + way * DURATION_ERROR * each for each in signs] for way in (1, -1)]
    drawn = [[1 + DURATION_ERROR * random.choice((-1.0, 1.0), len(each)) for each in signs] for _ in range(_DRAWS)]
    return biased + drawn


def _step_time(whole: StepSchedule, errors: Sequence[Floats] | None, slowdown: Slowdown | None) -> int:
    """As `simulate_step` finds it, but on arrays alone: building problems anew for each draw would take seconds."""
    run_times: dict[int, int] = {}
    for index, (problem, phases) in enumerate(zip(whole.step, whole.phases, strict=True)):
        slowdowns, by_phase = _slowdowns(problem, slowdown), []
        for schedule in phases:
            durations = np.rint(schedule.problem.durations * (errors[index] if errors else 1)).astype(np.int64)
            for call in (call for call in problem.calls if not call.is_measured):
                durations[call.node] = call.time(run_times)
            by_phase.append(int(times(schedule.problem, schedule.order, durations, slowdowns)[1].max()))
        run_times[index] = problem.mean(by_phase)
    return run_times[len(run_times) - 1]


def _slowdowns(problem: Problem, slowdown: Slowdown | None) -> Floats | None:
    if slowdown is None:
        return problem.slowdowns if problem.is_contended else None
    found = problem.slowdowns.copy()
    found[problem.collectives] = slowdown
    return found
