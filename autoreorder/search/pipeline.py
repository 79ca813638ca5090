"""The one way through: lower, solve or replay, apply, verify. The library, sweeps and the compiler pass all take it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from autoreorder import verify
from autoreorder.allocation.allocator import with_rules_of
from autoreorder.allocation.assignment import Footprint
from autoreorder.durations.profile import Profile
from autoreorder.errors import NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.hlo.loops import with_trip_counts
from autoreorder.hlo.module import Module, collector_paused
from autoreorder.hlo.writer import output_warnings
from autoreorder.lowering.apply import apply_orders
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.overlap import step_bound
from autoreorder.model.problem import UNLIMITED, Order
from autoreorder.model.step import StepSchedule, simulate_step
from autoreorder.report.explain.explanation import Explanation
from autoreorder.report.findings import Figures
from autoreorder.report.results import Analysis, Result
from autoreorder.report.rewritten import rewrite_warnings
from autoreorder.rewrites.async_pairs import wrap_stream_calls
from autoreorder.rewrites.barriers import lift_barriers
from autoreorder.rewrites.inlining import inline_calls
from autoreorder.rewrites.stages import Stage
from autoreorder.search.memory import Memory, live_limit
from autoreorder.target import Target

if TYPE_CHECKING:
    from autoreorder.search.plans.plan import Plan
    from autoreorder.solvers.request import Request, Solution

Progress = Callable[[float], None]  # gets the share of the search's budget that is spent
_WELL_MEASURED = 0.9  # of the time, covered by a profile


@dataclass(frozen=True, eq=False)
class Baseline:
    """The input, lowered and simulated. It serves every search that differs only in its goal, limit or effort."""

    source: Module
    lowered: Lowered  # with its calls inlined and its streams wrapped
    schedule: StepSchedule
    figures: Figures  # of `source`, which inlining alone may improve on
    memory: Memory

    @property
    def warnings(self) -> tuple[str, ...]:
        found = [*self.source.warnings, *self.lowered.warnings, *self.lowered.durations.warnings]
        if not self.source.is_scheduled:
            found.append(
                f"{self.source.source}: the module has no schedule, so its text order stands for the input. Estimates "
                "before fusion are rough, and XLA's copy insertion has not run on it"
            )
        return tuple(found)

    def memory_limit(self, goal: Goal) -> int:
        return self.memory.stated_limit(goal)

    def deadline(self, goal: Goal) -> int:
        """In nanoseconds: the most time that a smaller peak may take."""
        slowdown = goal.max_slowdown or 0.0 if goal.minimize == "memory" else 0.0
        return round(min(UNLIMITED, self.figures.step_us * 1000 * (1 + slowdown)))

    def is_late(self, output: Figures, goal: Goal) -> bool:
        return round(output.step_us * 1000) > self.deadline(goal)


def figures(schedule: StepSchedule, footprint: Footprint) -> Figures:
    times = schedule.time / 1000, schedule.exposed / 1000
    sizes = {"live_bytes": schedule.peak, "host_bytes": footprint.host_bytes}
    return Figures(*times, footprint.temporary_bytes, **sizes, overlap_us=schedule.slowed / 1000)


@collector_paused()
def prepare(module: Module, target: Target, profile: Profile | None = None, as_written: bool = False) -> Baseline:
    """The input is taken with its groups and hints applied, unless `as_written`."""
    target = with_rules_of(module, target)
    counted = with_trip_counts(module, dict(target.trip_count), must_match=not target.passes_follow)
    opened = lift_barriers(counted) if target.lift_barriers else counted
    inlined = opened if target.keeps_forms else inline_calls(wrap_stream_calls(opened))
    lowered = lower(inlined, target, profile)
    schedule = stated = lowered.as_written() if as_written else lowered.as_annotated()
    given = counted if target.keeps_forms else wrap_stream_calls(counted)
    is_written = inlined is not counted and (as_written or _has_same_orders(schedule, lowered.as_written()))
    if is_written and inlined is not opened:
        # A call holds its operands and results throughout, and waits for the network, so inlining alone can gain.
        stated = lower(wrap_stream_calls(opened), replace(target, ignore_groups=True), profile).as_written()
    memory = Memory.of(lowered, given if is_written else schedule.orders)
    if target.phases_groups and memory.is_raised_by_groups():
        return prepare(module, replace(target, phases_groups=False), profile, as_written)
    return Baseline(module, lowered, schedule, figures(stated, memory.input), memory)


def _has_same_orders(a: StepSchedule, b: StepSchedule) -> bool:
    return all((first == second).all() for first, second in zip(a.orders, b.orders, strict=True))


def analyze(module: Module, goal: Goal, target: Target, profile: Profile | None = None) -> Analysis:
    baseline = prepare(module, target, profile, as_written=True)
    bound = min(step_bound(baseline.lowered.step), round(baseline.figures.step_us * 1000))
    explanation = Explanation(
        "Input",
        baseline.lowered,
        baseline.schedule,
        live_limit(baseline.memory_limit(goal), baseline.figures),
        bound,
        bound,
    )
    return Analysis(
        **vars(baseline.figures),
        source=module,
        lower_bound_us=bound / 1000,
        device=baseline.memory.device(),
        warnings=(*baseline.warnings, *baseline.memory.warnings(goal, module, baseline.figures.temporary_bytes)),
        goal=goal,
        target=baseline.lowered.target,
        explanations=(explanation,),
    )


def request_for(lowered: Lowered, start: Sequence[Order]) -> Request:
    from autoreorder.solvers.request import Request

    coverage = lowered.durations.coverage
    return Request(
        start,
        instruction_count=sum(len(source.computation.instructions) for source in lowered.sources),
        is_measured=coverage is not None and coverage.profiled_time_share >= _WELL_MEASURED,
    )


def search(
    baseline: Baseline,
    goal: Goal,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    warm_start: Sequence[Order] | None = None,
) -> Result:
    """For the order alone; `rewriting.search` is what callers want.

    `warm_start` holds the orders of an earlier result for the same module and rules. It is used if it is better.
    """
    from autoreorder.search.fitting import solve_within

    lowered, memory = baseline.lowered, baseline.memory
    request = request_for(lowered, lowered.legal_orders())
    request = replace(request, warm_start=warm_start, input_time=baseline.deadline(goal))
    solution = solve_within(lowered.step, request, memory.limits(goal), memory.allocator, goal, progress, stop)
    return replace(result_of(baseline, goal, memory, solution), interrupted=stop is not None and stop.is_set())


def result_of(baseline: Baseline, goal: Goal, memory: Memory, solution: Solution) -> Result:
    """`memory` is that of the module that was solved. Raises unless the solution keeps the limits and is verified."""
    floor = 0 if memory.is_rewritten else solution.memory_floor or 0  # other rewrites have other floors
    memory.check(goal, solution.best, floor)
    limit = memory.limit_kept(goal, solution.best.orders)
    result = _result(baseline, goal, memory, solution.best, limit, solution.lower_bound, solution.unlimited_bound)
    return replace(result, lower_bound_bytes=solution.memory_floor)


def replay(baseline: Baseline, goal: Goal, plan: Plan) -> Result:
    """The legal order that is closest to the plan's. It searches for nothing, and proves no bound.

    With the input as its memory limit, it may take as much more as the plan was allowed.
    """
    from autoreorder.search.plans.matching import planned_orders, planned_rewrites

    lowered, stages = baseline.lowered, tuple[Stage, ...]()
    if plan.stages:
        module, stages = planned_rewrites(plan, lowered.module, lowered.target)
        lowered = lower(module, lowered.target, lowered.profile)
    memory, schedule = (
        baseline.memory.after(lowered),
        simulate_step(lowered.step, planned_orders(plan, lowered)),
    )
    schedule, limit = memory.fit_plan(goal, schedule, int(baseline.schedule.time * max(plan.time_ratio, 1)), plan)
    try:
        return with_stages(_result(baseline, goal, memory, schedule, limit, 0, 0), stages)
    except NoLegalOrderError as error:
        raise NoLegalOrderError(f"{plan.source}: the plan's order is not legal here: {error}") from None


def with_stages(result: Result, stages: tuple[Stage, ...]) -> Result:
    """With the rewrites that led to it, and what a user must know of them."""
    result = replace(result, stages=stages)
    return replace(result, warnings=(*result.warnings, *rewrite_warnings(result))) if stages else result


def verified_module(
    lowered: Lowered, orders: Sequence[Order], rewrite: Collection[str] = (), source: Module | None = None
) -> Module:
    """Given the `source` that came in, inlining and every rewrite are judged along with the order."""
    module = apply_orders(lowered, orders)
    if found := verify.find_faults(source or lowered.module, module, verify.Rules.of(lowered.target, rewrite)):
        raise NoLegalOrderError(f"{module.source}: the order fails the legality check: {found[0]}")
    return module


def _result(
    baseline: Baseline,
    goal: Goal,
    memory: Memory,
    schedule: StepSchedule,
    limit: int,
    bound: int,
    unlimited_bound: int,
) -> Result:
    footprint = memory.allocator.real.footprint(schedule.orders)
    lowered, output = memory.lowered, figures(schedule, footprint)
    orders = {
        "Before": (baseline.lowered, baseline.schedule, live_limit(limit, baseline.figures)),
        # Where memory is the aim, a wait that more of it would hide is not a fault of the order.
        "After": (lowered, schedule, output.live_bytes if goal.minimize == "memory" else live_limit(limit, output)),
    }
    memory_warnings = (
        *memory.warnings(goal, baseline.source, output.temporary_bytes, limit),
        *memory.rematerialization_warnings(baseline.source, footprint),
    )
    return Result(
        module=verified_module(lowered, schedule.orders, goal.rewrite, baseline.source),
        source=baseline.source,
        input=baseline.figures,
        output=output,
        lower_bound_us=bound / 1000,
        unlimited_bound_us=unlimited_bound / 1000,
        lower_bound_bytes=None,
        memory_limit_bytes=None if limit == UNLIMITED else limit,
        interrupted=False,
        warnings=(*baseline.warnings, *_result_warnings(baseline, goal, output), *memory_warnings),
        device=memory.device(),
        goal=goal,
        target=baseline.lowered.target,
        explanations=tuple(Explanation(label, *each, bound, unlimited_bound) for label, each in orders.items()),
    )


def _result_warnings(baseline: Baseline, goal: Goal, output: Figures) -> list[str]:
    source = baseline.source
    found = output_warnings(source)
    if goal.time_limit is not None:
        found.append("a time limit gives up determinism: another run, or another host, may reach another order")
    if goal.max_slowdown and goal.minimize != "memory":
        found.append("max-slowdown has no effect unless memory is what is minimized")
    if baseline.is_late(output, goal):
        found.append(
            f"{source.source}: the input breaks the limits that were set, so the result is slower than the input"
        )
    return found
