"""What is left of a gain when the durations are wrong. Both orders are priced again under the same errors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from autoreorder.model.problem import START, Problem, Slowdown
from autoreorder.model.simulator import times
from autoreorder.model.step import StepSchedule
from autoreorder.model.vectors import Floats, Integers, integers
from autoreorder.report.explain.explanation import Explanation
from cost_models import Cluster
from cost_models.overlap import NETWORK, NVLINK, link_overlap

DURATION_ERROR = 0.15  # about the cost model's median error on one collective
# The ends of what has been measured; docs/cost-models.md has the sources.
MILD, HARSH = Slowdown(1.1, 1.1), Slowdown(2.0, 1.3)
REPORTED_SLOWDOWN = 1.6  # equal all-to-alls were measured at 2.2 ms alone and at 3.5 ms overlapped
_DRAWS, _SEED = 16, 0

_Errors = Sequence[Floats] | None  # factors by problem and node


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


def assess(before: Explanation, after: Explanation, input_us: float, cluster: Cluster) -> Robustness:
    old_step, new_step = before.schedule, after.schedule
    inlining = input_us * 1000 / old_step.time if old_step.time else 1.0  # `before` has had that gain already

    def gain(old_errors: _Errors = None, new_errors: _Errors = None, slowdown: Slowdown | None = None) -> float:
        old, new = _step_time(old_step, old_errors, slowdown) * inlining, _step_time(new_step, new_errors, slowdown)
        return round(1 - new / old, 6) + 0.0 if old else 0.0  # the sum has no sign

    gains = [gain(old, new) for old, new in _errors(before, after)]
    stated, *others = {*link_overlap(cluster, NVLINK), *link_overlap(cluster, NETWORK)}
    is_assumed = bool(others) or stated == 1
    both = REPORTED_SLOWDOWN if is_assumed else stated
    mild, harsh, even = (gain(slowdown=each) for each in (MILD, HARSH, Slowdown(both, both)))
    return Robustness(DURATION_ERROR, min(gains), median(gains), max(gains), mild, harsh, both, is_assumed, even)


def _errors(before: Explanation, after: Explanation) -> Iterator[list[_Errors]]:
    """For both orders. Random errors mostly cancel, so two cases set all transfers against all kernels."""
    for way in (DURATION_ERROR, -DURATION_ERROR):
        yield [[1 + np.where(p.arrays.role == START, way, -way) for p in e.schedule.step] for e in (before, after)]
    numbers: dict[str, int] = {}
    old = _numbered(before, numbers)
    new = old if after.lowered is before.lowered else _numbered(after, numbers)
    random = np.random.default_rng(_SEED)
    for _ in range(_DRAWS):
        factors = 1 + DURATION_ERROR * random.choice((-1.0, 1.0), len(numbers))
        yield [[factors[each] for each in side] for side in (old, new)]


def _numbered(explanation: Explanation, numbers: dict[str, int]) -> list[Integers]:
    """By name, since rewrites change the nodes, and an instruction must have the same error in both modules."""
    return [
        integers([numbers.setdefault(source.instructions[node].name, len(numbers)) for node in source.kept.tolist()])
        for source in explanation.lowered.sources
    ]


def _step_time(step: StepSchedule, errors: _Errors, slowdown: Slowdown | None) -> int:
    """As `simulate_step` finds it, but on arrays alone: building problems anew for each draw would take seconds."""
    run_times: dict[int, int] = {}
    for index, (problem, phases) in enumerate(zip(step.step, step.phases, strict=True)):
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
