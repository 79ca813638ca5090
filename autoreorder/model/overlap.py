"""Overlap that costs time, as a problem in which it is free.

With factors k for a kernel and c for a collective, a unit of kernel work hides k / c of the transfer. So with each
transfer scaled by c / k, the free machine overlaps the same work as the real one. Each unit of kernel work that
overlaps then saves 1 + k / c - k of real time, against running everything in series.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from autoreorder.model import relaxation
from autoreorder.model.bounds import lower_bound
from autoreorder.model.calls import Call, Phase
from autoreorder.model.problem import FREE, NETWORK, NO_DUPLEX, UNLIMITED, Problem, Slowdown
from autoreorder.model.simulator import Schedule
from autoreorder.model.step import Step, StepSchedule
from autoreorder.model.step_bounds import Bounds
from autoreorder.model.vectors import Floats


def is_contended(step: Step) -> bool:
    return any(problem.is_contended for problem in step)


def with_slowdown(step: Step, slowdown: Slowdown) -> Step:
    """With one pair of factors for every collective."""
    return tuple(problem.with_fields(problem.collectives, slowdown=slowdown) for problem in step)


def scaled(step: Step, known: StepSchedule | None = None) -> Step:
    """What the solvers search. With one pair of factors and one side stream, it ranks orders exactly as `step` does.

    Copies that the other direction slows take as long as they do in the `known` orders, or else as they would alone.
    """
    return tuple(_scaled(problem, known.schedules[index] if known else None) for index, problem in enumerate(step))


def _scaled(problem: Problem, known: Schedule | None) -> Problem:
    if problem.duplex.factor != 1:
        copies = np.isin(problem.table["stream"], problem.duplex[:2])
        taken = np.maximum(problem.durations, known.end - known.begin if known else 0)
        problem = replace(problem.with_fields(copies, duration=taken[copies]), duplex=NO_DUPLEX)
    at, (kernel, collective) = problem.collectives, problem.slowdowns[problem.collectives].T
    return problem.with_fields(at, duration=np.rint(problem.durations[at] * (collective / kernel)), slowdown=FREE)


def step_bound(step: Step, scaled_bound: int = 0, free_time: int = UNLIMITED) -> int:
    """A time that no orders beat. `scaled_bound` is one for `scaled(step)`, if a solver has proven one.

    `free_time` is that of any orders with free overlap. No bound that ignores the slowdown can be above it.
    """
    step = relaxation.relaxed(step)
    if not is_contended(step):
        return Bounds(step).step_time()
    is_duplex = any(
        problem.duplex.factor != 1 for problem in step
    )  # then the solver's copies were too slow for a bound
    bound = _series_less_savings(step, 0 if is_duplex else scaled_bound)
    return bound if len(step) == 1 and bound >= free_time else max(_by_problem(step), bound)


def _by_problem(step: Step) -> int:
    """One loop may wait for its copies, and another lose time to overlap. Each takes the bound that suits it."""
    has_copies = len(step) > 1 and any(problem.arrays.stream_count > NETWORK + 1 for problem in step)

    def bound(problem: Problem) -> int:
        free = max(lower_bound(problem), _link_time(problem))  # a slowdown never makes anything faster
        if not (has_copies and problem.is_contended):
            return free
        return max(free, _series_less_savings((replace(problem, calls=(), phases=(Phase(),)),)))

    times: dict[int, int] = {}
    for index, problem in enumerate(step):
        times[index] = problem.mean([bound(each) for each in problem.resolved(times, defaultdict(int))])
    return times[len(step) - 1]


def _link_time(problem: Problem) -> int:
    """Of all copies. Work that runs in both directions at once takes `factor` times as long, and never over twice."""
    less, more = sorted(int(problem.durations[problem.table["stream"] == each].sum()) for each in problem.duplex[:2])
    return more + math.floor(less * min(problem.duplex.factor - 1, 1)) if problem.duplex.factor != 1 else 0


def _series_less_savings(step: Step, scaled_bound: int = 0) -> int:
    """The time in series, less what the most overlap that the scaled step allows could save."""
    relaxed = _relaxed(step)
    unpaying = [[i for i, slowdown in _slowdowns(each) if not slowdown.pays] for each in relaxed]
    paying = scaled(tuple(each.with_fields(at, duration=0) for each, at in zip(relaxed, unpaying, strict=True)))
    if not scaled_bound or relaxed != step or any(unpaying):
        scaled_bound = Bounds(paying).step_time()
    counts = _counts(relaxed)
    overlap_left = _work(paying, counts) - scaled_bound
    bound = _work(relaxed, counts) + max(-overlap_left, 0)
    hideable = [
        (slowdown, int(problem.durations[i]), float(count[i]))
        for problem, count in zip(relaxed[::-1], counts[::-1], strict=True)
        for i, slowdown in _slowdowns(problem)
        if count[i] and problem.durations[i] and slowdown.pays and not problem.table["blocks"][i]
    ]
    for slowdown, duration, count in sorted(hideable, key=lambda each: -each[0].saving):
        hidden = max(min(overlap_left, count * duration * slowdown.scale), 0)
        overlap_left -= hidden
        bound -= hidden * slowdown.saving + count  # each run's scaled duration is rounded to a nanosecond
    return math.floor(bound)


def _slowdowns(problem: Problem) -> list[tuple[int, Slowdown]]:
    return list(
        zip(problem.collectives, map(Slowdown._make, problem.slowdowns[problem.collectives].tolist()), strict=True)
    )


def _relaxed(step: Step) -> Step:
    """A step that is no slower under any orders, and whose collectives all share one stream.

    A conditional always takes one branch. Copies and kernels on side streams are not slowed, so they shrink by the most
    that the rest could be.
    """
    slowdowns = {FREE, *(slowdown for problem in step for _, slowdown in _slowdowns(problem))}
    shrinks_to = 1 / max(each.kernel for each in slowdowns) if all(each.pays for each in slowdowns) else 0.0
    relaxed: list[Problem] = []
    in_series: dict[int, int] = {}
    for index, problem in enumerate(step):
        others = np.flatnonzero(problem.table["stream"] > NETWORK)
        shrunk = np.where(problem.table["communicates"][others], 0, problem.durations[others] * shrinks_to)
        aside = dict(zip(others.tolist(), map(int, shrunk), strict=True))
        calls: list[Call] = []
        for call in problem.calls:
            if problem.nodes[call.node].runs_on_main_stream and call.node not in aside and not call.is_measured:
                calls.append(call.of_branch(max(call.callees, key=in_series.__getitem__)) if call.is_choice else call)
            else:
                aside[call.node] = 0
        changed = problem.with_durations(aside)
        relaxed.append(changed if tuple(calls) == problem.calls else replace(changed, calls=tuple(calls)))
        in_series[index] = int(changed.durations.sum()) + sum(call.time(in_series) for call in calls)
    return tuple(relaxed)


def _counts(step: Step) -> list[Floats]:
    """By problem and node: how often a kernel, a call or a collective of the first stream runs in a step."""
    found, runs = [], [0] * (len(step) - 1) + [1]
    for index, problem in reversed(list(enumerate(step))):
        shares = np.where(problem.table["stream"] > NETWORK, 0.0, 1.0)
        for phase in problem.phases:
            shares[list(phase.skipped)] -= phase.runs / sum(each.runs for each in problem.phases)
        for call in problem.calls:
            for callee, count in zip(call.callees, call.runs, strict=True):
                runs[callee] += runs[index] * count
        found.append(np.maximum(shares, 0) * float(runs[index]))
    return found[::-1]


def _work(step: Step, counts: list[Floats]) -> float:
    """Of all kernels and collectives in series. A call's own work is its overhead."""
    own = (problem.with_durations({call.node: call.overhead for call in problem.calls}) for problem in step)
    return sum(float((problem.durations * count).sum()) for problem, count in zip(own, counts, strict=True))
