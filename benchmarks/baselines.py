"""Simpler ways to order a module. None has a memory limit.

python -m benchmarks.baselines post-order MODULE --profile PROFILE -o OUT
"""

from __future__ import annotations

import argparse
import json
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import asdict

import autoreorder
from autoreorder.model.bounds import heads_and_tails, on_main_stream
from autoreorder.model.construct import construct
from autoreorder.model.overlap import scaled
from autoreorder.model.problem import DONE, NONE, START, Problem
from autoreorder.model.simulator import Schedule
from autoreorder.model.step import simulate_step
from autoreorder.model.vectors import positions
from autoreorder.options import Options
from autoreorder.search.baseline import prepare
from autoreorder.search.candidate import figures_of
from autoreorder.search.verification import verified
from benchmarks.list_scheduling import list_schedule

Priorities = list[int]  # by node, lowest first


def post_order(problem: Problem, _input: Schedule, _seconds: float) -> Priorities:
    """Depth first from the results: everything runs just before its first user."""
    rank: dict[int, int] = {}
    stack = [node for node in reversed(range(len(problem))) if not problem.successors[node]]
    while stack:
        waiting = [earlier for earlier in problem.nodes[stack[-1]].predecessors if earlier not in rank]
        stack += reversed(waiting)
        if not waiting:
            rank.setdefault(stack.pop(), len(rank))
    return [rank[node] for node in range(len(problem))]


def longest_path_first(problem: Problem, _input: Schedule, _seconds: float) -> Priorities:
    urgency = heads_and_tails(problem)[1] + problem.arrays.duration
    return list(positions(list_schedule(problem, (-urgency).tolist())).tolist())


def whole_graph(problem: Problem, given: Schedule, seconds: float) -> Priorities:
    """The formulation of the original auto-reorder pass: start times, edges, and no overlap on each stream.

    It gets the input order as a hint, and keeps that order if it finds none in time.
    """
    from ortools.sat.python import cp_model

    model, nodes, holds_main = cp_model.CpModel(), problem.nodes, on_main_stream(problem.arrays)
    begin = [model.new_int_var(0, given.time, "") for _ in nodes]
    makespan = model.new_int_var(0, given.time, "")
    lanes: dict[int, list[cp_model.IntervalVar]] = {}
    for i, node in enumerate(nodes):
        for earlier in node.predecessors:
            model.add(begin[i] >= begin[earlier] + nodes[earlier].duration * (holds_main[earlier] or node.role == DONE))
        model.add(makespan >= begin[i] + node.duration)
        model.add_hint(begin[i], int((given.end if node.role == DONE else given.begin)[i]))
        for lane in {node.stream, NONE if holds_main[i] else node.stream} if node.duration else ():
            lanes.setdefault(lane, []).append(model.new_fixed_size_interval_var(begin[i], node.duration, ""))
    for intervals in lanes.values():
        model.add_no_overlap(intervals)
    model.add_hint(makespan, given.time)
    model.minimize(makespan)
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 2
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE) or solver.value(makespan) == given.time:
        return list(positions(given.order).tolist())
    # A transfer that begins during a kernel must be queued before that kernel.
    kernel_starts = sorted(solver.value(begin[i]) for i, node in enumerate(nodes) if holds_main[i] and node.duration)
    return [
        _queueing_time(solver.value(at), node.role == START, kernel_starts)
        for at, node in zip(begin, nodes, strict=True)
    ]


def _queueing_time(begin: int, is_start: bool, kernel_starts: list[int]) -> int:
    running = bisect_right(kernel_starts, begin) - 1
    return 2 * kernel_starts[running] - 1 if is_start and running >= 0 else 2 * begin


BASELINES: dict[str, Callable[[Problem, Schedule, float], Priorities]] = {
    "post-order": post_order,
    "list": longest_path_first,
    "whole-graph": whole_graph,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", choices=BASELINES)
    parser.add_argument("module")
    parser.add_argument("--profile")
    parser.add_argument("--overlap")
    parser.add_argument("--jax-version")
    parser.add_argument("--seconds", type=float, default=10.0, help="for the solver, shared by the computations")
    parser.add_argument("-o", "--output", required=True)
    arguments = parser.parse_args()
    options = Options(profile=arguments.profile, overlap=arguments.overlap, jax_version=arguments.jax_version)
    baseline = prepare(autoreorder.load(arguments.module), options.target, options.profile)
    lowered = baseline.lowered
    best = simulate_step(scaled(lowered.step), lowered.legal_orders())
    overlapping = [i for i, problem in enumerate(lowered.step) if (problem.arrays.role == DONE).any()]
    deadline = time.monotonic() + arguments.seconds
    for done, index in enumerate(overlapping):
        schedule = best.schedules[index]
        problem = schedule.problem
        seconds = max(deadline - time.monotonic(), 0.1) / (len(overlapping) - done)
        best = best.with_orders({index: construct(problem, BASELINES[arguments.baseline](problem, schedule, seconds))})
    candidate = baseline.plain.in_orders(best.orders)
    module, fault = verified(candidate, baseline.source)
    if fault:
        raise SystemExit(fault)
    autoreorder.save(module, arguments.output)
    found = figures_of(candidate.schedule, candidate.footprint)
    print(json.dumps({"output": asdict(found)}))


if __name__ == "__main__":
    main()
