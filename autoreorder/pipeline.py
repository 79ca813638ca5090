"""The one way through: prepare, lower, solve, check. The public API, the sweep and the compiler pass all take it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING

from autoreorder.durations.pricer import Pricer
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.hlo.module import Module
from autoreorder.lowering.apply import apply_orders
from autoreorder.lowering.checker import find_faults_of_lowered
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.lowering.rules import Rules
from autoreorder.model.problem import UNLIMITED, Order
from autoreorder.model.step import Evaluation, evaluate, guarded
from autoreorder.model.step_bounds import Bounds
from autoreorder.results import Analysis, Figures, Result
from autoreorder.rewrites.inlining import inline_calls
from autoreorder.rewrites.streams import wrap_stream_calls
from autoreorder.sizes import format_size, parse_size

if TYPE_CHECKING:
    from autoreorder.durations.profile import Profile
    from autoreorder.solvers.options import SearchOptions
    from cost_models import Cluster

Progress = Callable[[float], None]  # gets the share of the search's budget that is spent
_WELL_MEASURED = 0.9  # of the time, covered by a profile


@dataclass(frozen=True)
class Pricing:
    """Where durations come from. The last two are `Pricer`'s, for sweeps."""

    cluster: Cluster
    profile: Profile | None = None
    reprice_collectives: bool = False
    profile_cluster: Cluster | None = None

    def pricer(self, module: Module) -> Pricer:
        return Pricer(
            module,
            self.cluster,
            self.profile,
            reprice_collectives=self.reprice_collectives,
            profile_cluster=self.profile_cluster,
        )


@dataclass(frozen=True, eq=False)
class Study:
    """A module made ready for the search, and what reports need to explain a result.

    `before` and `after` are evaluations of `lowered`, whose module has its calls inlined and its streams wrapped.
    """

    source: Module
    pricing: Pricing
    pricer: Pricer
    lowered: Lowered
    before: Evaluation
    input: Figures
    after: Evaluation | None = None
    memory_limit: int = UNLIMITED
    unlimited_bound_us: float = 0.0  # no order is faster, whatever its memory

    @property
    def warnings(self) -> tuple[str, ...]:
        found = [*self.source.warnings, *self.lowered.warnings, *self.pricer.warnings]
        if not self.source.is_scheduled:
            found.append(
                f"{self.source.source}: the module has no schedule, so its text order stands for the input. Estimates "
                "before fusion are rough, and XLA's copy insertion has not run on it"
            )
        return tuple(found)


def figures(evaluation: Evaluation) -> Figures:
    return Figures(evaluation.time / 1000, evaluation.exposed / 1000, evaluation.peak)


def prepare(module: Module, pricing: Pricing, rules: Rules, as_written: bool = False) -> Study:
    """The input is taken with its groups and hints applied, unless `as_written`."""
    prepared = module if rules.schedule_only else inline_calls(wrap_stream_calls(module))
    pricer = pricing.pricer(prepared)
    lowered = lower(prepared, pricer, rules)
    before = stated = lowered.as_written() if as_written else lowered.baseline()
    if prepared is not module and (as_written or _has_same_orders(before, lowered.as_written())):
        # A call holds its operands and results throughout, and waits for the network, so inlining alone can gain.
        uninlined = wrap_stream_calls(module)
        stated = lower(uninlined, pricing.pricer(uninlined), replace(rules, ignore_groups=True)).as_written()
    return Study(module, pricing, pricer, lowered, before, figures(stated))


def _has_same_orders(a: Evaluation, b: Evaluation) -> bool:
    return all((first == second).all() for first, second in zip(a.orders, b.orders, strict=True))


def analyze_module(module: Module, pricing: Pricing, rules: Rules) -> Analysis:
    study = prepare(module, pricing, rules, as_written=True)
    bound_us = min(Bounds(study.lowered.program).step_time() / 1000, study.input.step_us)
    study = replace(study, memory_limit=resolve_memory_limit("input", study))
    step_us, exposed_us, temporary_bytes = astuple(study.input)
    return Analysis(step_us, exposed_us, temporary_bytes, bound_us, study.warnings, study)


def parse_memory_limit(limit: str | float | None) -> int | None:
    """Bytes, UNLIMITED, or None for the input's own peak."""
    word = "none" if limit is None else str(limit).strip().lower()
    if word in ("input", "none"):
        return None if word == "input" else UNLIMITED
    try:
        return min(parse_size(str(limit)), UNLIMITED)
    except InputError as error:
        raise InputError(f"memory-limit must be input, none or a size: {error}") from None


def resolve_memory_limit(limit: str | float | None, study: Study) -> int:
    """A module with no schedule has no peak of its own."""
    parsed = parse_memory_limit(limit)
    if parsed is not None:
        return parsed
    return study.input.temporary_bytes if study.source.is_scheduled else UNLIMITED


def optimize_study(
    study: Study,
    memory_limit: str | float | None,
    options: SearchOptions,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    warm_start: Sequence[Order] | None = None,
) -> Result:
    """`warm_start` holds the orders of an earlier result for the same module and rules. It is used if it is better."""
    from autoreorder.solvers.solve import Request, solve

    lowered, limit = study.lowered, resolve_memory_limit(memory_limit, study)
    coverage = study.pricer.coverage
    request = Request(
        start=[sequence.legal_order() for sequence in lowered.sequences],
        warm_start=warm_start,
        input_time=round(study.input.step_us * 1000),
        memory_limit=limit,
        instruction_count=sum(len(sequence.graph.computation.instructions) for sequence in lowered.sequences),
        is_measured=coverage is not None and coverage.profiled_time_share >= _WELL_MEASURED,
    )
    program = guarded(lowered.program, study.before) if limit == study.input.temporary_bytes else lowered.program
    solution = solve(program, request, options, progress, stop)
    best = solution.best if program == lowered.program else evaluate(lowered.program, solution.best.orders)
    if best.peak > limit:
        raise _does_not_fit(study.source, limit, best.peak, solution.memory_floor or 0)
    output, module = figures(best), checked_module(lowered, best.orders)
    study = replace(study, after=best, memory_limit=limit, unlimited_bound_us=solution.unlimited_bound / 1000)
    warnings = (*study.warnings, *_result_warnings(study, output, options))
    return Result(
        module=module,
        source=study.source,
        input=study.input,
        output=output,
        lower_bound_us=solution.lower_bound / 1000,
        lower_bound_bytes=solution.memory_floor,
        memory_limit_bytes=None if limit == UNLIMITED else limit,
        interrupted=stop is not None and stop.is_set(),
        warnings=warnings,
        _study=study,
    )


def checked_module(lowered: Lowered, orders: Sequence[Order]) -> Module:
    module = apply_orders(lowered, orders)
    if found := find_faults_of_lowered(lowered, module):
        raise NoLegalOrderError(f"{module.source}: the order that was found fails the legality check: {found[0]}")
    return module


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
        f"found needs {size(reached)}. {verdict}"
    )


def _result_warnings(study: Study, output: Figures, options: SearchOptions) -> list[str]:
    found, source = [], study.source
    if options.time_limit is not None:
        found.append("a time limit gives up determinism: another run, or another host, may reach another order")
    if output.step_us > study.input.step_us:
        found.append(
            f"{source.source}: the input breaks the limits that were set, so the result is slower than the input"
        )
    arguments = sum(s.size for s in study.lowered.sequences[-1].graph.dependencies.storages.arguments.values())
    capacity = study.pricing.cluster.device_memory_bytes
    if study.memory_limit == UNLIMITED and arguments + output.temporary_bytes > capacity:
        found.append(
            f"{source.source}: {format_size(output.temporary_bytes)} of temporaries and {format_size(arguments)} of "
            f"arguments are more than the device's memory of {format_size(capacity)}; set a memory limit"
        )
    return found
