"""Solves a whole step: shares memory, slack and effort among its problems, and bounds the result."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from autoreorder.model.overlap import is_contended
from autoreorder.model.problem import START, UNLIMITED, Order, Problem
from autoreorder.model.simulator import simulate
from autoreorder.model.step import Step, relaxed, simulate_step
from autoreorder.model.step_bounds import Bounds, peak_path, rooms
from autoreorder.options import Options
from autoreorder.solvers.contention import solve_contended
from autoreorder.solvers.effort import EFFORTS
from autoreorder.solvers.exact.search import WORK_PER_EFFORT
from autoreorder.solvers.problem_search import TINY, ProblemSearch
from autoreorder.solvers.request import Request, Solution
from autoreorder.solvers.task import Runner, Task
from autoreorder.solvers.tie_breaks import break_ties

# Shares of the budget, beside the 1.0 of the main goal. Together they add about a fifth to the time.
_TIE_SHARE, _ROBUSTNESS_SHARE, _CALLER_SHARE, _SLACK_SHARE = 0.1, 0.15, 0.1, 0.2


def solve(
    step: Step,
    request: Request,
    options: Options,
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
) -> Solution:
    def solve_free(free: Step, asked: Request) -> Solution:
        return _Solver(free, asked, options, progress or (lambda _: None), stop or threading.Event()).run()

    if is_contended(step):
        return solve_contended(step, request, options.minimize == "memory", solve_free)
    return solve_free(step, request)


class _Solver:
    def __init__(
        self,
        step: Step,
        request: Request,
        options: Options,
        progress: Callable[[float], None],
        stop: threading.Event,
    ) -> None:
        self.step, self.request, self.options, self.progress = step, request, options, progress
        self.runner = Runner(stop, options.time_limit, self.note_work)
        self.search = ProblemSearch(options, self.runner, request.instruction_count, request.share)
        self.best = simulate_step(step, request.start)
        if request.warm_start is not None:
            candidates = self.best, simulate_step(step, request.warm_start)
            self.best = min(candidates, key=lambda each: (max(each.peak, request.memory_limit), each.time))
        self.bounds = Bounds(step)
        self.proven = self.bounds if relaxed(step) == step else Bounds(relaxed(step))  # those that are reported
        self.stress_percent = request.stress_percent
        self.tolerance = EFFORTS[options.effort].tolerance * self.best.time
        self.overlapping = [
            index
            for index, problem in enumerate(step)
            if problem.runs and any(node.role == START and not node.blocks for node in problem.nodes)
        ]
        self.spent = 0
        self.stages: list[list[Order]] = []

    def note_work(self, work: int) -> None:
        self.spent += work
        self.progress(min(1.0, self.spent / (1.2 * self.search.work + self.search.exact_effort * WORK_PER_EFFORT)))

    def run(self) -> Solution:
        limit = self.request.memory_limit
        if not self.request.is_final:
            return self.between_rounds(limit)
        if self.best.peak > limit:
            self.lower_peak(limit, UNLIMITED, 1.0)
        if self.best.peak > limit:
            return Solution(self.best, 0, self.memory_floor())
        if self.options.minimize == "memory":
            self.speed_up(limit, _SLACK_SHARE)
            self.lower_peak(0, max(self.request.input_time, self.best.time), 1.0)
            self.speed_up(self.best.peak, _SLACK_SHARE / 2)
        else:
            self.speed_up(limit, 1.0)
            self.make_room_for_callees(limit)
            self.lower_peak(0, self.equally_fast(), _TIE_SHARE, is_cautious=True)
        self.finish()
        floor = self.memory_floor() if self.options.minimize == "memory" else None
        limit = limit if self.request.most_live_bytes is None else self.request.most_live_bytes
        bound = self.lower_bound(limit)
        is_raised = limit != UNLIMITED and bound > self.proven.step_time()  # only an exact solver sees the limit
        return Solution(self.best, bound, floor, self.lower_bound(UNLIMITED) if is_raised else bound, self.stages)

    def between_rounds(self, limit: int) -> Solution:
        if self.options.minimize == "memory":
            self.lower_peak(0, max(self.request.input_time, self.best.time), 1.0)
        else:
            self.speed_up(limit, 1.0)
        return Solution(self.best, 0, None)

    def equally_fast(self) -> int:
        """Times within half the search's tolerance are a tie, but the input's is never exceeded."""
        if all(len(problem) <= TINY for problem in self.step):
            return self.best.time
        return max(self.best.time, min(self.best.time + int(self.tolerance / 2), self.request.input_time))

    def task(self, index: int) -> Task:
        return Task(self.best.schedules[index].problem, stress_percent=self.stress_percent)

    def adopt(self, index: int, order: Order, time_limit: int, memory_limit: int) -> None:
        """A search sees one phase of one problem, so the whole step has the last word."""
        if (order != self.best.schedules[index].order).any():
            found = self.best.with_order(index, order)
            if found.time <= time_limit and found.peak <= max(memory_limit, self.best.peak):
                self.best = found
                self.stages.append(found.orders)

    def shortfall(self, index: int) -> int:
        """What a step could still gain in this problem alone."""
        schedule = self.best.schedules[index]
        return self.step[index].runs * (schedule.time - self.bounds.of(schedule.problem))

    def speed_up(self, limit: int, share: float) -> None:
        """Callees go first, as their time counts once for each trip. They may use all that their callers leave free."""
        shortfalls = {index: self.shortfall(index) for index in self.overlapping}
        total = sum(shortfalls.values())
        for index, shortfall in shortfalls.items():
            if shortfall and not self.runner.is_stopped:
                self.speed_up_problem(index, limit, share * max(shortfall / total, 0.5 / len(shortfalls)))

    def speed_up_problem(self, index: int, limit: int, share: float) -> None:
        schedule = self.best.schedules[index]
        problem = schedule.problem
        slack = 0 if len(problem) <= TINY else int(self.tolerance / self.step[index].runs / len(self.overlapping))
        room = rooms(self.best, limit)[index]
        task = replace(self.task(index), memory_limit=room, good_enough=self.bounds.of(problem) + slack)
        self.adopt(index, self.search.improve(task, schedule, share).order, self.best.time, limit)

    def make_room_for_callees(self, limit: int) -> None:
        """Where a callee is short of memory, its caller tries to hold less across the call."""
        for caller, problem in enumerate(self.step if limit != UNLIMITED else ()):
            for call in problem.calls:
                needy = [i for i in call.callees if i in self.overlapping and self.shortfall(i) > self.tolerance]
                if not needy or self.runner.is_stopped:
                    continue
                before, room = self.best, rooms(self.best, limit)
                schedule = before.schedules[caller]
                problem = schedule.problem
                most = room[caller] - self.bounds.held_across(caller, call)
                if most <= min(room[i] for i in needy) * 1.01:
                    continue
                # With the callee's buffer as large as can be, the caller's peak is wherever it holds too much.
                inflated = problem.with_sizes({call.buffer: most})
                deadline = schedule.time + sum(map(self.shortfall, needy)) // max(problem.runs, 1)
                task = Task(inflated, minimize_memory=True, deadline=deadline, good_enough=room[caller])
                order = self.search.improve(task, simulate(inflated, schedule.order), _CALLER_SHARE).order
                self.adopt(caller, order, UNLIMITED, limit)
                if self.best is not before:
                    for index in (*needy, caller) if caller in self.overlapping else needy:
                        self.speed_up_problem(index, limit, _CALLER_SHARE)
                    self.best = self.best if self.best.time < before.time else before

    def lower_peak(self, target: int, deadline: int, share: float, is_cautious: bool = False) -> None:
        """Lowers the peak towards `target`. Only the chain of calls that is running at the peak can do that."""
        rounds = 1 if len(self.step) == 1 else 3
        for _ in range(rounds):
            before = self.best.peak
            path = peak_path(self.best)
            for index in path:
                if self.best.peak > target and not self.runner.is_stopped:
                    part = share / len(path) / min(rounds, 2)
                    self.lower_peak_of(index, target, deadline, part, is_cautious, len(path) - path.index(index))
            if self.best.peak == before:
                break

    def lower_peak_of(
        self, index: int, target: int, deadline: int, share: float, is_cautious: bool, claims: int
    ) -> None:
        """`claims` is how many problems, this one included, still want some of the slack."""
        schedule = self.best.schedules[index]
        problem = schedule.problem
        slack = (deadline - self.best.time) // claims // max(self.step[index].runs, 1)
        task = replace(
            self.task(index),
            minimize_memory=True,
            deadline=UNLIMITED if deadline == UNLIMITED else schedule.time + slack,
            good_enough=max(rooms(self.best, target)[index], self.bounds.peak_floor(problem, schedule)),
        )
        if is_cautious and len(problem) > TINY:
            task = replace(task, stressed_deadline=self.stressed_deadline(index, task))
        self.adopt(index, self.search.improve(task, schedule, share).order, deadline, 0)

    def stressed_deadline(self, index: int, task: Task) -> int:
        """A smaller peak is worth some of the slack that the order has gained over the input's, but not all."""
        now = task.stressed_time(self.best.schedules[index].order)
        spare = max(task.stressed_time(self.request.start[index]) - now, 0)
        return now + (spare // 4 if self.request.is_measured else 0)

    def finish(self) -> None:
        """Uses what freedom is left, at the same time and peak."""
        for index in range(len(self.step)):
            schedule = self.best.schedules[index]
            problem = schedule.problem
            has_changed = bool((schedule.order != self.request.start[index]).any())
            if not has_changed and not any(n.leaning or (n.blocks and not n.was_sync) for n in problem.nodes):
                continue
            room = rooms(self.best, self.best.peak)[index]
            task = replace(self.task(index), memory_limit=room, deadline=schedule.time)
            if has_changed and index in self.overlapping and len(problem) > TINY:
                schedule = self.search.add_slack(task, schedule, _ROBUSTNESS_SHARE)
            self.adopt(index, break_ties(task, schedule).order, self.best.time, 0)

    def lower_bound(self, limit: int) -> int:
        def proven(index: int, problem: Problem, room: int, floor: int) -> int:
            start = simulate(problem, self.best.schedules[index].order)
            is_close = len(problem) > TINY and (start.time - floor) * self.step[index].runs <= self.tolerance
            if start.time <= floor or is_close or start.peak > room:
                return floor
            return max(floor, self.search.prove(Task(problem, memory_limit=room, good_enough=floor), start, 1.0)[1])

        return self.proven.step_time(self.best, limit, proven)

    def memory_floor(self) -> int:
        def proven(index: int, problem: Problem, floor: int) -> int:
            start = simulate(problem, self.best.schedules[index].order)
            return max(
                floor,
                self.search.prove(Task(problem, minimize_memory=True), start, 1.0)[1] if start.peak > floor else 0,
            )

        return self.proven.peak(self.best, proven)
