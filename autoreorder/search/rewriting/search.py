"""The search that callers ask for: for the order alone or, if the goal allow it, for rewrites too."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from autoreorder import verify
from autoreorder.errors import NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.lowering.apply import apply_orders
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.overlap import step_bound
from autoreorder.model.problem import UNLIMITED, Order
from autoreorder.model.step import StepSchedule
from autoreorder.model.step_bounds import Bounds
from autoreorder.report.results import Result
from autoreorder.rewrites.barriers import without_barriers
from autoreorder.rewrites.candidates import WORDS
from autoreorder.search import pipeline
from autoreorder.search.memory import Memory
from autoreorder.sizes import format_size

if TYPE_CHECKING:
    from autoreorder.search.rewriting.loop import Aim, Judgement
    from autoreorder.search.rewriting.rounds import Draft
    from autoreorder.solvers.request import Solution

_LAST_SHARES = {"memory": 0.17, "time": 0.5}  # of the budget, for the order of the finished module
_USUAL_SHARES = 1.5  # all that one search with rewrites spends; only the progress bar needs it
_LEAST_GAIN = 0.002  # of the time or the memory: for less, a module that fits as it is stays as it is
_SMALL_STEP = 300  # nodes; a full search then takes a few seconds, and one array can be a tenth of the peak
_PACKING_SHARE = 0.1  # of XLA's allocation, by which orders with the same live bytes can differ
_SHORTEST_SEARCH_SECONDS = 1e-3

_Outcome = Result | NoLegalOrderError


def search(
    baseline: pipeline.Baseline,
    goal: Goal,
    progress: pipeline.Progress | None = None,
    stop: threading.Event | None = None,
    warm_start: Sequence[Order] | None = None,
) -> Result:
    """`warm_start` is for the module as it is, and so has no use with rewrites."""
    if not goal.rewrite:
        return pipeline.search(baseline, goal, progress, stop, warm_start=warm_start)
    return _Search(baseline, goal, progress or (lambda _: None), stop or threading.Event()).run()


def rewriting_hint(
    baseline: pipeline.Baseline, goal: Goal, lowest_bytes: int, stop: threading.Event | None = None
) -> str:
    """What `--rewrite all` would reach. Empty unless the order alone has missed a limit that the user set."""
    is_missed = goal.memory_limit != "input" and lowest_bytes > baseline.memory_limit(goal)
    if goal.rewrite or not is_missed or (stop and stop.is_set()):
        return ""
    asked = replace(goal, rewrite=WORDS[:3], minimize="time", effort="low", solver="auto")
    option = 'rewrite="all"' if baseline.lowered.target.passes_follow else "--rewrite all"
    try:
        result = search(baseline, asked, stop=stop)
    except NoLegalOrderError as error:
        return f"With {option}, a quick search reaches {format_size(error.lowest_bytes)}" if error.lowest_bytes else ""
    reached = result.output
    if reached.temporary_bytes > (result.memory_limit_bytes or UNLIMITED):
        return f"With {option}, a quick search reaches {format_size(reached.temporary_bytes)}"
    change = reached.step_us / result.input.step_us - 1 if result.input.step_us else 0.0
    return f"With {option} it fits: {format_size(reached.temporary_bytes)}, at {change:+.1%} of the input's step time"


def with_rewriting_hint(
    error: NoLegalOrderError, baseline: pipeline.Baseline, goal: Goal, stop: threading.Event | None = None
) -> NoLegalOrderError:
    hint = rewriting_hint(baseline, goal, error.lowest_bytes or baseline.figures.temporary_bytes, stop)
    return NoLegalOrderError(f"{error}. {hint}", error.lowest_bytes, error.lower_bound_bytes) if hint else error


def _with_order(solution: Solution, best: StepSchedule) -> Solution:
    """Its bounds on time may be for another machine."""
    bound = min(step_bound(best.step), best.time)
    return replace(solution, best=best, lower_bound=bound, unlimited_bound=bound)


class _Search:
    def __init__(
        self, baseline: pipeline.Baseline, goal: Goal, progress: pipeline.Progress, stop: threading.Event
    ) -> None:
        from autoreorder.search.rewriting.loop import Deadline, Rewriter
        from autoreorder.search.rewriting.rounds import Draft

        self.baseline, self.goal, self.progress, self.stop = baseline, goal, progress, stop
        self.began, self.spent = time.monotonic(), 0.0
        self.latest_memory = baseline.memory
        given = Draft.of(baseline.lowered, baseline.schedule.orders)
        self.rewriter = Rewriter(goal, Deadline.of(given, baseline.deadline(goal)), self)

    def run(self) -> Result:
        """For the least time, rewrites have to beat the order alone.

        For the least memory they begin with a short search for it. They have to beat a full one only in a small step,
        or if meeting the limit has made them late.
        """
        plain = self.ordered() if self.goal.minimize == "time" and self.may_fit() else None
        if isinstance(plain, Result) and (plain.interrupted or not (self.excess(plain) or self.may_beat(plain))):
            return plain
        draft = self.rewriter.run(self.first_draft())
        found = self.finished(draft) if draft.stages else None
        if plain is None and (not isinstance(found, Result) or self.needs_rival(found)):
            plain = self.ordered()
        best = self.better(plain, found)
        refusals = sorted(self.rewriter.refusals.values(), key=lambda each: -each.size_bytes)
        return replace(best, goal=self.goal, refusals=tuple(refusals), interrupted=self.stop.is_set())

    def needs_rival(self, found: Result) -> bool:
        is_small = sum(map(len, self.baseline.lowered.step)) <= _SMALL_STEP
        return self.goal.minimize == "memory" and (is_small or self.baseline.is_late(found.output, self.goal))

    def better(self, plain: _Outcome | None, rewritten: _Outcome | None) -> Result:
        if not isinstance(plain, Result):
            found = rewritten or plain
            assert found
            if isinstance(found, NoLegalOrderError):
                raise found
            return found
        if isinstance(rewritten, NoLegalOrderError):
            return replace(plain, warnings=(*plain.warnings, f"nothing was rewritten: {rewritten}"))
        if rewritten is None:
            return plain
        return rewritten if self.rank(rewritten) < self.rank(plain, 1 - _LEAST_GAIN) else plain

    def rank(self, result: Result, factor: float = 1.0) -> tuple[int, bool, float]:
        """Lower is better: the limit comes first, then the deadline, then the goal, which `factor` scales."""
        if self.goal.minimize == "time" or self.baseline.is_late(result.output, self.goal):
            return self.excess(result), True, result.output.step_us * factor
        after = result.explanations[-1]
        footprint = self.memory_of(after.lowered).allocator.footprint(after.schedule.orders)
        return self.excess(result), False, footprint.temporary_bytes * factor

    def excess(self, result: Result) -> int:
        """The pass hands on a result that misses its limit. This goes by sizes on which all hosts agree."""
        after = result.explanations[-1]
        return (
            max(self.judge(after.lowered, after.schedule).excess_bytes, 0) if after.lowered.target.passes_follow else 0
        )

    def ordered(self) -> _Outcome:
        try:
            return pipeline.search(self.baseline, self.in_time(), self.part(1.0), self.stop)
        except NoLegalOrderError as error:
            return error

    def may_fit(self) -> bool:
        """Whether the order alone has a chance: the search for a limit that it cannot meet is the longest of all."""
        baseline, limit = self.baseline, self.baseline.memory.limits(self.goal).temporary_bytes
        if (excess := baseline.memory.agreed_input.temporary_bytes - limit) <= 0:
            return True
        floor = Bounds(baseline.lowered.step).peak(baseline.schedule, lambda _index, _problem, floor: floor)
        return excess <= baseline.schedule.peak - floor + _PACKING_SHARE * limit

    def may_beat(self, plain: Result) -> bool:
        """Only more memory or a split can make a step faster."""
        if self.rewriter.found(self.first_draft(), is_for_time=True):
            return True
        is_near_bound = plain.output.step_us * (1 - _LEAST_GAIN) <= plain.unlimited_bound_us
        return plain.memory_limit_bytes is not None and not is_near_bound

    def first_draft(self) -> Draft:
        """`jax.checkpoint` passes what it saves through barriers, which would hide who reads it and when."""
        from autoreorder.search.rewriting.rounds import Draft

        lowered = self.baseline.lowered
        if (opened := without_barriers(lowered.module)) is not lowered.module:
            lowered = lower(opened, lowered.target, lowered.profile)
        return Draft.of(lowered, lowered.legal_orders())

    def finished(self, draft: Draft) -> _Outcome:
        memory = self.memory_of(draft.lowered)
        if self.goal.minimize == "memory":
            solution = self.smallest(draft, memory)
        else:
            solution = self.solved(draft.schedule, self.baseline.deadline(self.goal), memory, _LAST_SHARES["time"])
        try:
            found = pipeline.result_of(self.baseline, self.in_time(), memory, solution)
        except NoLegalOrderError as error:
            return error
        return pipeline.with_stages(replace(found, rewrites=draft.rewrites, rounds=draft.rounds), draft.stages)

    def smallest(self, draft: Draft, memory: Memory) -> Solution:
        """A search sees one machine. If each makes the step late on the other, the draft's order stays, if it fits."""
        solutions, share = {}, _LAST_SHARES["memory"]
        for start in self.rewriter.deadline.tightest_first(draft):
            solution = self.solved(start, min(start.time + self.rewriter.spare_time(draft), UNLIMITED), memory, share)
            found, share = draft.in_orders(solution.best.orders), share / 3
            solution = _with_order(solution, found.schedule) if start is draft.cautious else solution
            if not self.rewriter.lateness(found, draft):
                return solution
            solutions[start] = solution
        stated = solutions[draft.schedule]
        fits = self.judge(draft.lowered, draft.schedule).excess_bytes <= 0
        return _with_order(stated, draft.schedule) if fits else stated

    def solved(self, start: StepSchedule, deadline: int, memory: Memory, share: float) -> Solution:
        from autoreorder.search.fitting import solve_within

        goal = self.in_time()
        request = replace(pipeline.request_for(memory.lowered, start.orders), input_time=deadline, share=share)
        limits = memory.limits(goal)
        return solve_within(start.step, request, limits, memory.allocator, goal, self.part(share), self.stop)

    def reorder(self, lowered: Lowered, schedule: StepSchedule, aim: Aim) -> StepSchedule:
        from autoreorder.solvers.solve import solve

        request = replace(
            pipeline.request_for(lowered, schedule.orders),
            input_time=aim.deadline or 0,
            memory_limit=aim.live_limit,
            share=aim.share,
            is_final=False,
        )
        goal = replace(self.in_time(), minimize="time" if aim.deadline is None else "memory")
        return solve(schedule.step, request, goal, self.part(aim.share), self.stop).best

    def judge(self, lowered: Lowered, schedule: StepSchedule) -> Judgement:
        from autoreorder.search.rewriting.loop import Judgement

        memory = replace(self.memory_of(lowered), is_rewritten=True)  # the limits are those of what it will become
        allocation, limits = memory.allocator.allocation(schedule.orders), memory.limits(self.goal)
        footprint, most = allocation.footprint, self.goal.host_memory_limit
        spare_host_bytes = max(most - footprint.host_bytes, 0) if isinstance(most, int) else UNLIMITED
        if footprint.counted_bytes > limits.counted_bytes:  # XLA's rematerialization counts host memory too
            spare_host_bytes = 0
        return Judgement(limits.excess(allocation), spare_host_bytes)

    def memory_of(self, lowered: Lowered) -> Memory:
        if self.latest_memory.lowered is not lowered:
            self.latest_memory = self.baseline.memory.after(lowered)
        return self.latest_memory

    def fault(self, lowered: Lowered, schedule: StepSchedule) -> str:
        rules = verify.Rules.of(lowered.target, self.goal.rewrite)
        return next(iter(verify.find_faults(self.baseline.source, apply_orders(lowered, schedule.orders), rules)), "")

    def is_stopped(self) -> bool:
        return self.stop.is_set() or self.in_time().time_limit == _SHORTEST_SEARCH_SECONDS

    def in_time(self) -> Goal:
        """The goal, with what is left of a time limit."""
        if self.goal.time_limit is None:
            return self.goal
        left = self.goal.time_limit - (time.monotonic() - self.began)
        return replace(self.goal, time_limit=max(left, _SHORTEST_SEARCH_SECONDS))

    def part(self, share: float) -> pipeline.Progress:
        """The progress of a search that has this share of the budget."""
        before, self.spent = self.spent, self.spent + share
        return lambda done: self.progress(min((before + done * share) / _USUAL_SHARES, 1.0))
