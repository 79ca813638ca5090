"""Overlap that costs time, as a problem in which it is free.

With factors k for a kernel and c for a collective, a unit of kernel work hides k / c of the transfer. So with each
transfer scaled by c / k, the free machine overlaps the same work as the real one. Each unit of kernel work that
overlaps then saves 1 + k / c - k of real time, against running everything in series.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from autoreorder.model import relaxation
from autoreorder.model.bounds import lower_bound
from autoreorder.model.problem import FREE, NETWORK, NONE, Call, Node, Phase, Problem, Slowdown
from autoreorder.model.step import Step
from autoreorder.model.step_bounds import Bounds


def is_contended(step: Step) -> bool:
    return any(problem.is_contended for problem in step)


def with_slowdown(step: Step, slowdown: Slowdown) -> Step:
    """With one pair of factors for every collective."""
    return tuple(
        problem.with_nodes({i: problem.nodes[i]._replace(slowdown=slowdown) for i in problem.collectives})
        for problem in step
    )


def scaled(step: Step) -> Step:
    """What the solvers search. With one pair of factors and one side stream, it ranks orders exactly as `step` does."""
    return tuple(problem.with_nodes({i: _scaled(problem.nodes[i]) for i in problem.collectives}) for problem in step)


def _scaled(node: Node) -> Node:
    return node._replace(duration=round(node.duration * node.slowdown.scale), slowdown=FREE)


def step_bound(step: Step, scaled_bound: int = 0) -> int:
    """A time that no orders beat. `scaled_bound` is one for `scaled(step)`, if a solver has proven one."""
    step = relaxation.relaxed(step)
    if not is_contended(step):
        return Bounds(step).step_time()
    return max(_by_problem(step), _series_less_savings(step, scaled_bound))


def _by_problem(step: Step) -> int:
    """One loop may wait for its copies, and another lose time to overlap. Each takes the bound that suits it."""
    has_copies = len(step) > 1 and any(problem.arrays.stream_count > NETWORK + 1 for problem in step)

    def bound(problem: Problem) -> int:
        free = lower_bound(problem)  # it sees only durations, and a slowdown never makes anything faster
        if not (has_copies and problem.is_contended):
            return free
        return max(free, _series_less_savings((replace(problem, calls=(), phases=(Phase(),)),)))

    times: dict[int, int] = {}
    for index, problem in enumerate(step):
        times[index] = problem.mean([bound(each) for each in problem.resolved(times, defaultdict(int))])
    return times[len(step) - 1]


def _series_less_savings(step: Step, scaled_bound: int = 0) -> int:
    """The time in series, less what the most overlap that the scaled step allows could save."""
    relaxed = _relaxed(step)
    unpaying = [{i: 0 for i in each.collectives if not each.nodes[i].slowdown.pays} for each in relaxed]
    paying = scaled(tuple(map(Problem.with_durations, relaxed, unpaying)))
    if not scaled_bound or relaxed != step or any(unpaying):
        scaled_bound = Bounds(paying).step_time()
    work = _work(relaxed)
    overlap_left = sum(count * node.duration for node, count in _work(paying)) - scaled_bound
    bound = sum(count * node.duration for node, count in work) + max(-overlap_left, 0)
    hideable = [(node, count) for node, count in work if node.communicates and not node.blocks and node.slowdown.pays]
    for node, count in sorted(hideable, key=lambda each: -each[0].slowdown.saving):
        hidden = max(min(overlap_left, count * node.duration * node.slowdown.scale), 0)
        overlap_left -= hidden
        bound -= hidden * node.slowdown.saving + count  # each run's scaled duration is rounded to a nanosecond
    return math.floor(bound)


def _relaxed(step: Step) -> Step:
    """A step that is no slower under any orders, and whose collectives all share one stream.

    A conditional always takes one branch. Copies and kernels on side streams are not slowed, so they shrink by the most
    that the rest could be.
    """
    slowdowns = {problem.nodes[i].slowdown for problem in step for i in problem.collectives}
    shrinks_to = 1 / max(each.kernel for each in slowdowns) if all(each.pays for each in slowdowns) else 0.0
    relaxed: list[Problem] = []
    in_series: dict[int, int] = {}
    for index, problem in enumerate(step):
        aside = {
            i: 0 if node.communicates else int(node.duration * shrinks_to)
            for i, node in enumerate(problem.nodes)
            if node.stream not in (NONE, NETWORK)
        }
        calls: list[Call] = []
        for call in problem.calls:
            if problem.nodes[call.node].runs_on_main_stream and call.node not in aside and not call.is_measured:
                calls.append(call.of_branch(max(call.callees, key=in_series.__getitem__)) if call.is_choice else call)
            else:
                aside[call.node] = 0
        changed = problem.with_durations(aside)
        relaxed.append(changed if tuple(calls) == problem.calls else replace(changed, calls=tuple(calls)))
        in_series[index] = sum(node.duration for node in changed.nodes) + sum(call.time(in_series) for call in calls)
    return tuple(relaxed)


def _work(step: Step) -> list[tuple[Node, float]]:
    """Each kernel and collective, with how often it does its work in a step. A call's own work is its overhead."""
    found: list[tuple[Node, float]] = []
    counts = [0] * (len(step) - 1) + [1]
    for index in reversed(range(len(step))):
        problem, count = step[index], counts[index]
        shares = dict.fromkeys(range(len(problem)), 1.0)
        for phase in problem.phases:
            for node in phase.skipped:
                shares[node] -= phase.runs / sum(each.runs for each in problem.phases)
        for call in problem.calls:
            del shares[call.node]
            found.append((Node(duration=call.overhead), count))
            for callee, runs in zip(call.callees, call.runs, strict=True):
                counts[callee] += count * runs
        counted = (i for i in shares if problem.nodes[i].duration and problem.nodes[i].stream in (NONE, NETWORK))
        found += [(problem.nodes[i], count * shares[i]) for i in counted]
    return found
