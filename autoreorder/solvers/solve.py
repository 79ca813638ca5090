"""Solves a whole step: shares memory, slack and effort among its problems, and bounds the result."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from autoreorder.goal import Goal
from autoreorder.model.calls import Call
from autoreorder.model.lending import framed, unframed, with_lending
from autoreorder.model.memory_bound import bound_within
from autoreorder.model.overlap import is_contended
from autoreorder.model.problem import START, UNLIMITED, Order, Problem
from autoreorder.model.relaxation import relaxed
from autoreorder.model.simulator import simulate
from autoreorder.model.step import Step, by_height, simulate_step
from autoreorder.model.step_bounds import Bounds, peak_path, rooms
from autoreorder.solvers.contention import solve_contended
from autoreorder.solvers.effort import EFFORTS
from autoreorder.solvers.exact.search import WORK_PER_EFFORT
from autoreorder.solvers.greedy import just_in_time
from autoreorder.solvers.problem_search import ProblemSearch
from autoreorder.solvers.request import Request, Solution
from autoreorder.solvers.task import LaneRunner, Task
from autoreorder.solvers.tie_breaks import break_ties

# Shares of the budget, beside the 1.0 of the main goal. Together they add about a fifth to the time.
_TIE_SHARE, _ROBUSTNESS_SHARE, _CALLER_SHARE, _SLACK_SHARE = 0.1, 0.08, 0.1, 0.2
_MOST_CALLS = 8  # for which a caller makes room; each takes a search of the whole caller
_NOTABLY_MORE = 1.01  # room; less would not hold one more buffer that matters
_PEAK_ROUNDS = 3  # as the peak moves from one chain of calls to another


def solve(
    step: Step,
    request: Request,
    goal: Goal,
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
) -> Solution:
    def solve_free(free: Step, asked: Request) -> Solution:
        return _Solver(free, asked, goal, progress or (lambda _: None), stop or threading.Event()).run()

    lending, warm_start = with_lending(step), request.warm_start and framed(step, request.warm_start)
    request = replace(request, start=framed(step, request.start), warm_start=warm_start)
    if is_contended(step):
        found = solve_contended(lending, request, goal.minimize == "memory", solve_free)
    else:
        found = solve_free(lending, request)
    if lending is step:
        return found
    stages = [unframed(step, each) for each in found.stages]
    return replace(found, best=simulate_step(step, unframed(step, found.best.orders)), stages=stages)


class _Solver:
    def __init__(
        self,
        step: Step,
        request: Request,
        goal: Goal,
        progress: Callable[[float], None],
        stop: threading.Event,
    ) -> None:
        self.step, self.request, self.goal, self.progress = step, request, goal, progress
        self.runner = LaneRunner(stop, goal.time_limit, self.note_work)
        self.search = ProblemSearch(goal, self.runner, request, sum(map(len, step)))
        self.best = simulate_step(step, request.start)
        if request.warm_start is not None:
            candidates = self.best, simulate_step(step, request.warm_start)
            self.best = min(candidates, key=lambda each: (max(each.peak, request.memory_limit), each.time))
        self.bounds = Bounds(step)
        self.proven = self.bounds if relaxed(step) == step else Bounds(relaxed(step))  # those that are reported
        self.stress_percent = request.stress_percent
        self.tolerance = EFFORTS[goal.effort].tolerance * self.best.time
        self.overlapping = {
            index
            for index, problem in enumerate(step)
            if problem.runs and ((problem.table["role"] == START) & ~problem.table["blocks"]).any()
        }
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
        if self.goal.minimize == "memory":
            self.speed_up(limit, _SLACK_SHARE)
            self.lower_peak(0, max(self.request.input_time, self.best.time), 1.0)
            self.speed_up(self.best.peak, _SLACK_SHARE / 2)
        else:
            self.speed_up(limit, 1.0)
            self.make_room_for_callees(limit)
            self.lower_peak(0, self.equally_fast(), _TIE_SHARE, is_cautious=True)
        self.finish()
        if not self.request.proves:
            return Solution(self.best, 0, None, 0, self.stages)
        floor = self.memory_floor() if self.goal.minimize == "memory" else None
        limit = limit if self.request.most_live_bytes is None else self.request.most_live_bytes
        bound = self.lower_bound(limit)
        is_raised = limit != UNLIMITED and bound > self.proven.step_time()  # only an exact solver sees the limit
        return Solution(self.best, bound, floor, self.lower_bound(UNLIMITED) if is_raised else bound, self.stages)

    def between_rounds(self, limit: int) -> Solution:
        if self.goal.minimize == "memory":
            self.lower_peak(limit if limit != UNLIMITED else 0, max(self.request.input_time, self.best.time), 1.0)
        else:
            self.speed_up(limit, 1.0)
        return Solution(self.best, 0, None)

    def equally_fast(self) -> int:
        """Times within half the search's tolerance are a tie, but the input's is never exceeded."""
        if all(map(self.search.is_tiny, self.step)):
            return self.best.time
        return max(self.best.time, min(self.best.time + int(self.tolerance / 2), self.request.input_time))

    def task(self, index: int) -> Task:
        return Task(self.best.schedules[index].problem, stress_percent=self.stress_percent)

    def adopt(self, orders: dict[int, Order], time_limit: int, memory_limit: int) -> None:
        """A search sees one phase of one problem, so the whole step has the last word. It may refuse some of them."""
        changed = [(i, order) for i, order in orders.items() if (order != self.best.schedules[i].order).any()]
        found = self.best.with_orders(dict(changed))
        if changed and found.time <= time_limit and found.peak <= max(memory_limit, self.best.peak):
            self.best = found
            self.stages.append(found.orders)
        elif len(changed) > 1:
            self.adopt(dict(changed[::2]), time_limit, memory_limit)
            self.adopt(dict(changed[1::2]), time_limit, memory_limit)

    def shortfall(self, index: int) -> int:
        """What a step could still gain in this problem alone."""
        schedule = self.best.schedules[index]
        return self.step[index].runs * (schedule.time - self.bounds.of(schedule.problem))

    def speed_up(self, limit: int, share: float) -> None:
        """Callees go first, as their time counts once for each trip. They may use all that their callers leave free."""
        shortfalls = {index: self.shortfall(index) for index in sorted(self.overlapping)}
        total, least = sum(shortfalls.values()), 0.5 / max(len(shortfalls), 1)
        self.speed_up_each({i: share * max(gain / total, least) for i, gain in shortfalls.items() if gain}, limit)

    def speed_up_each(self, shares: dict[int, float], limit: int) -> None:
        for batch in by_height(self.step, shares):
            room = rooms(self.best, limit)
            self.adopt({i: self.faster(i, room[i], shares[i]) for i in batch}, self.best.time, limit)

    def faster(self, index: int, room: int, share: float) -> Order:
        schedule = self.best.schedules[index]
        tolerance = 0 if self.search.is_tiny(schedule.problem) else self.tolerance / len(self.overlapping)
        good_enough = self.bounds.of(schedule.problem) + int(tolerance / self.step[index].runs)
        task = replace(self.task(index), memory_limit=room, good_enough=good_enough)
        return self.search.improve(task, schedule, share).order

    def make_room_for_callees(self, limit: int) -> None:
        """Where a callee is short of memory, its caller tries to hold less across the call."""
        calls = [(caller, call) for caller, problem in enumerate(self.step) for call in problem.calls]
        short = {i: gain for i in self.overlapping if (gain := self.shortfall(i)) > self.tolerance}
        calls.sort(key=lambda each: -sum(short.get(i, 0) for i in each[1].callees))
        for caller, call in calls[:_MOST_CALLS] if limit != UNLIMITED else ():
            if needy := [i for i in call.callees if i in short and self.shortfall(i) > self.tolerance]:
                self.make_room(caller, call, needy, limit)

    def make_room(self, caller: int, call: Call, needy: list[int], limit: int) -> None:
        before, room = self.best, rooms(self.best, limit)
        schedule = before.schedules[caller]
        most = room[caller] - self.bounds.held_across(caller, call)
        if most + call.lent <= min(room[i] for i in needy) * _NOTABLY_MORE:
            return
        # With the callee's buffer as large as can be, the caller's peak is wherever it holds too much.
        inflated = schedule.problem.with_sizes({call.buffer: most})
        deadline = schedule.time + sum(map(self.shortfall, needy)) // max(inflated.runs, 1)
        task = Task(inflated, minimize_memory=True, deadline=deadline, good_enough=room[caller])
        order = self.search.improve(task, simulate(inflated, schedule.order), _CALLER_SHARE).order
        self.adopt({caller: order}, UNLIMITED, limit)
        if self.best is not before:
            self.speed_up_each({i: _CALLER_SHARE for i in (*needy, caller) if i in self.overlapping}, limit)
            self.best = self.best if self.best.time < before.time else before

    def lower_peak(self, target: int, deadline: int, share: float, is_cautious: bool = False) -> None:
        """Lowers the peak towards `target`. Only the chain of calls that is running at the peak can do that."""
        rounds, settled = 1 if len(self.step) == 1 else _PEAK_ROUNDS, set[int]()
        for _ in range(rounds):
            before, path = self.best.peak, peak_path(self.best)
            part, waiting = share / len(path) / min(rounds, 2), len(path)  # the last round is seldom needed
            for batch in by_height(self.step, set(path) - settled):
                if self.best.peak <= target:
                    return
                room = rooms(self.best, target)
                slack = UNLIMITED if deadline == UNLIMITED else (deadline - self.best.time) // waiting
                self.adopt({i: self.smaller(i, room[i], slack, part, is_cautious) for i in batch}, deadline, 0)
                waiting -= len(batch)
                settled.update(batch if is_cautious else ())  # a tie is broken once
            if self.best.peak == before:
                break

    def smaller(self, index: int, target: int, slack: int, share: float, is_cautious: bool) -> Order:
        """It may add `slack` to the time of the step."""
        schedule = self.best.schedules[index]
        task = replace(
            self.task(index),
            minimize_memory=True,
            deadline=UNLIMITED if slack == UNLIMITED else schedule.time + slack // max(self.step[index].runs, 1),
            good_enough=target,
        )
        if is_cautious and not self.search.is_tiny(schedule.problem):  # its few passes cost less than a floor would
            task = replace(task, stressed_deadline=self.stressed_deadline(index, task))
            if schedule.peak > simulate(schedule.problem, start := self.request.start[index]).peak * _NOTABLY_MORE:
                schedule = just_in_time(task, schedule, start)
        else:
            task = replace(task, good_enough=max(target, self.bounds.peak_floor(schedule.problem, schedule)))
        return self.search.improve(task, schedule, share).order

    def stressed_deadline(self, index: int, task: Task) -> int:
        """A smaller peak is worth some of the slack that the order has gained over the input's, but not all."""
        now = task.stressed_time(self.best.schedules[index].order)
        spare = max(task.stressed_time(self.request.start[index]) - now, 0)
        return now + (spare // 4 if self.request.is_measured else 0)

    def finish(self) -> None:
        """Uses what freedom is left, at the same time and peak."""
        for batch in by_height(self.step, range(len(self.step))):
            room = rooms(self.best, self.best.peak)
            self.adopt({i: self.finished(i, room[i]) for i in batch}, self.best.time, 0)

    def finished(self, index: int, room: int) -> Order:
        schedule = self.best.schedules[index]
        problem, has_changed = schedule.problem, bool((schedule.order != self.request.start[index]).any())
        table = problem.table
        if not (has_changed or table["leaning"].any() or (table["blocks"] & ~table["was_sync"]).any()):
            return schedule.order
        task = replace(self.task(index), memory_limit=room, deadline=schedule.time)
        if has_changed and index in self.overlapping and not self.search.is_tiny(problem):
            schedule = self.search.add_slack(task, schedule, _ROBUSTNESS_SHARE)
        return break_ties(task, schedule).order

    def lower_bound(self, limit: int) -> int:
        def proven(index: int, problem: Problem, room: int, floor: int) -> int:
            start = simulate(problem, self.best.schedules[index].order)
            tolerance = 0 if self.search.is_tiny(problem) else self.tolerance
            if start.time <= floor or (start.time - floor) * self.step[index].runs < tolerance or start.peak > room:
                return floor
            floor = max(floor, bound_within(start, room))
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
