"""The one way through: lower, solve or replay, apply, verify. The library, sweeps and the compiler pass all take it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from autoreorder import verify
from autoreorder.errors import NoLegalOrderError
from autoreorder.explain.explanation import Explanation
from autoreorder.findings import Figures
from autoreorder.hlo.loops import with_trip_counts
from autoreorder.hlo.module import Module
from autoreorder.hlo.writer import output_warnings
from autoreorder.lowering.annotations import annotation_faults
from autoreorder.lowering.apply import apply_orders
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.overlap import step_bound
from autoreorder.model.problem import UNLIMITED, Order
from autoreorder.model.step import StepSchedule, guarded, simulate_step
from autoreorder.options import Options
from autoreorder.results import Analysis, Result
from autoreorder.rewrites.barriers import lift_barriers
from autoreorder.rewrites.inlining import inline_calls
from autoreorder.rewrites.streams import wrap_stream_calls
from autoreorder.sizes import format_size

if TYPE_CHECKING:
    from autoreorder.plans.plan import Plan
    from autoreorder.solvers.request import Request

Progress = Callable[[float], None]  # gets the share of the search's budget that is spent
_WELL_MEASURED = 0.9  # of the time, covered by a profile
# A final dump has autotuned workspaces where the pass counts a fixed size, so a plan's peak differs a little there.
_PLAN_MEMORY_TOLERANCE = 1.02


@dataclass(frozen=True, eq=False)
class Baseline:
    """The input, lowered and simulated. It serves every search that differs only in its goal, limit or effort."""

    source: Module
    lowered: Lowered  # with its calls inlined and its streams wrapped
    schedule: StepSchedule
    figures: Figures  # of `source`, which inlining alone may improve on

    @property
    def warnings(self) -> tuple[str, ...]:
        found = [*self.source.warnings, *self.lowered.warnings, *self.lowered.durations.warnings]
        if not self.source.is_scheduled:
            found.append(
                f"{self.source.source}: the module has no schedule, so its text order stands for the input. Estimates "
                "before fusion are rough, and XLA's copy insertion has not run on it"
            )
        return tuple(found)

    def memory_limit(self, options: Options) -> int:
        """In bytes. A module with no schedule has no peak of its own."""
        if options.memory_limit == "input":
            return self.figures.temporary_bytes if self.source.is_scheduled else UNLIMITED
        return UNLIMITED if options.memory_limit is None else min(options.memory_limit, UNLIMITED)

    def deadline(self, options: Options) -> int:
        """In nanoseconds: the most time that a smaller peak may take."""
        slowdown = options.max_slowdown if options.minimize == "memory" else 0.0
        return (
            UNLIMITED if math.isinf(slowdown) else min(round(self.figures.step_us * 1000 * (1 + slowdown)), UNLIMITED)
        )


class Start(NamedTuple):
    """Where a search begins: the baseline's own module, or a rewritten one."""

    lowered: Lowered
    orders: Sequence[Order]
    share: float = 1.0  # of the effort's budget


def figures(schedule: StepSchedule) -> Figures:
    return Figures(schedule.time / 1000, schedule.exposed / 1000, schedule.peak)


def prepare(module: Module, options: Options, as_written: bool = False) -> Baseline:
    """The input is taken with its groups and hints applied, unless `as_written`."""
    counted = with_trip_counts(module, dict(options.trip_count), must_match=not options.in_compiler)
    opened = lift_barriers(counted) if options.lift_barriers else counted
    inlined = opened if options.in_compiler else inline_calls(wrap_stream_calls(opened))
    lowered = lower(inlined, options)
    schedule = stated = lowered.as_written() if as_written else lowered.as_annotated()
    if inlined is not opened and (as_written or _has_same_orders(schedule, lowered.as_written())):
        # A call holds its operands and results throughout, and waits for the network, so inlining alone can gain.
        stated = lower(wrap_stream_calls(opened), replace(options, ignore_groups=True)).as_written()
    return Baseline(module, lowered, schedule, figures(stated))


def _has_same_orders(a: StepSchedule, b: StepSchedule) -> bool:
    return all((first == second).all() for first, second in zip(a.orders, b.orders, strict=True))


def analyze(module: Module, options: Options) -> Analysis:
    baseline = prepare(module, options, as_written=True)
    bound = min(step_bound(baseline.lowered.step), round(baseline.figures.step_us * 1000))
    explanation = Explanation(
        "Input", baseline.lowered, baseline.schedule, baseline.memory_limit(options), bound, bound
    )
    return Analysis(
        **vars(baseline.figures),
        source=module,
        lower_bound_us=bound / 1000,
        warnings=baseline.warnings,
        options=options,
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
    options: Options,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    warm_start: Sequence[Order] | None = None,
    start: Start | None = None,
) -> Result:
    """For the order alone; `rewriting.search` is what callers want.

    `warm_start` holds the orders of an earlier result for the same module and rules. It is used if it is better.
    """
    from autoreorder.solvers.solve import solve

    lowered, orders, share = start or Start(baseline.lowered, baseline.lowered.legal_orders())
    limit, deadline = baseline.memory_limit(options), baseline.deadline(options)
    request = replace(
        request_for(lowered, orders), warm_start=warm_start, input_time=deadline, memory_limit=limit, share=share
    )
    is_guarded = limit == baseline.figures.temporary_bytes and start is None
    step = guarded(lowered.step, baseline.schedule) if is_guarded else lowered.step
    solution = solve(step, request, options, progress, stop)
    best = solution.best if step == lowered.step else simulate_step(lowered.step, solution.best.orders)
    if best.peak > limit:
        raise _does_not_fit(baseline.source, limit, best.peak, solution.memory_floor or 0)
    result = _result(baseline, options, lowered, best, limit, solution.lower_bound, solution.unlimited_bound)
    return replace(result, lower_bound_bytes=solution.memory_floor, interrupted=stop is not None and stop.is_set())


def replay(baseline: Baseline, options: Options, plan: Plan) -> Result:
    """The legal order that is closest to the plan's. It imports no solver, and proves no bound.

    With the input as its memory limit, it may take as much more as the plan was allowed.
    """
    from autoreorder.plans.matching import planned_orders

    schedule = simulate_step(baseline.lowered.step, planned_orders(plan, baseline.lowered))
    limit = baseline.memory_limit(options)
    if options.memory_limit == "input":
        limit = int(limit * max(plan.memory_ratio, 1) * _PLAN_MEMORY_TOLERANCE)
    if schedule.peak > limit:
        raise NoLegalOrderError(
            f"{plan.source}: the plan's order needs {schedule.peak:,} temporary bytes here; the limit is {limit:,}",
            lowest_bytes=schedule.peak,
        )
    try:
        return _result(baseline, options, baseline.lowered, schedule, limit, 0, 0)
    except NoLegalOrderError as error:
        raise NoLegalOrderError(f"{plan.source}: the plan's order is not legal here: {error}") from None


def verified_module(
    lowered: Lowered, orders: Sequence[Order], options: Options, source: Module | None = None
) -> Module:
    """Given the `source` that came in, inlining and every rewrite are judged along with the order."""
    module = apply_orders(lowered, orders)
    found = verify.find_faults(source or lowered.module, module, verify.Rules.of(options))
    if found := found or annotation_faults(lowered.module, module, options):
        raise NoLegalOrderError(f"{module.source}: the order fails the legality check: {found[0]}")
    return module


def _result(
    baseline: Baseline,
    options: Options,
    lowered: Lowered,
    schedule: StepSchedule,
    limit: int,
    bound: int,
    unlimited_bound: int,
) -> Result:
    output, orders = figures(schedule), {"Before": (baseline.lowered, baseline.schedule), "After": (lowered, schedule)}
    return Result(
        module=verified_module(lowered, schedule.orders, options, baseline.source),
        source=baseline.source,
        input=baseline.figures,
        output=output,
        lower_bound_us=bound / 1000,
        unlimited_bound_us=unlimited_bound / 1000,
        lower_bound_bytes=None,
        memory_limit_bytes=None if limit == UNLIMITED else limit,
        interrupted=False,
        warnings=(*baseline.warnings, *_result_warnings(baseline, options, output)),
        options=options,
        explanations=tuple(Explanation(label, *each, limit, bound, unlimited_bound) for label, each in orders.items()),
    )


def _does_not_fit(module: Module, limit: int, reached: int, floor: int) -> NoLegalOrderError:
    def size(count: int) -> str:
        return f"{format_size(count)} ({count:,} bytes)" if count >= 1000 else format_size(count)

    verdict = (
        f"The limit is provably impossible: every order needs at least {size(floor)}"
        if floor > limit
        else f"The limit is not proven impossible: only less than {size(floor)} is. A higher effort may reach it"
    )
    return NoLegalOrderError(
        f"{module.source}: no order was found within the memory limit of {size(limit)} of temporaries; the lowest "
        f"found needs {size(reached)}. {verdict}",
        lowest_bytes=reached,
        lower_bound_bytes=floor,
    )


def _result_warnings(baseline: Baseline, options: Options, output: Figures) -> list[str]:
    source = baseline.source
    found = output_warnings(source)
    if options.time_limit is not None:
        found.append("a time limit gives up determinism: another run, or another host, may reach another order")
    if round(output.step_us * 1000) > baseline.deadline(options):
        found.append(
            f"{source.source}: the input breaks the limits that were set, so the result is slower than the input"
        )
    arrays = (leaf for each in source.entry.parameters for _, leaf in each.shape.leaves())
    arguments, capacity = sum(a.size_bytes for a in arrays if not a.on_host), options.cluster.device_memory_bytes
    if baseline.memory_limit(options) == UNLIMITED and arguments + output.temporary_bytes > capacity:
        found.append(
            f"{source.source}: {format_size(output.temporary_bytes)} of temporaries and {format_size(arguments)} of "
            f"arguments are more than the device's memory of {format_size(capacity)}; set a memory limit"
        )
    return found
