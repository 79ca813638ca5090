"""Turns the numbers of a search into a result for people."""

from __future__ import annotations

import threading
from typing import Any

from autoreorder.figures import Figures
from autoreorder.goal import Goal
from autoreorder.model.overlap import step_bound
from autoreorder.model.problem import UNLIMITED
from autoreorder.report import warnings
from autoreorder.report.explain.explanation import Explanation
from autoreorder.report.limits import may_be_used, miss_error
from autoreorder.report.results import Analysis, Result
from autoreorder.search.baseline import Baseline
from autoreorder.search.budget import Budget
from autoreorder.search.outcome import Outcome


def describe(
    outcome: Outcome, *, uses_nearest: bool = False, hints: bool = False, stop: threading.Event | None = None
) -> Result:
    """Raises `NoLegalOrderError` if it misses its limits. With `uses_nearest`, that is a warning where it can be.

    With `hints`, a second search finds out whether rewrites would meet a limit that the order alone has missed.
    """
    baseline, best, bounds, output = outcome.baseline, outcome.best, outcome.bounds, outcome.figures
    found = [*warnings.of_input(baseline, outcome.goal, output.temporary_bytes), *warnings.of_search(outcome, output)]
    if outcome.missed:
        error = miss_error(outcome, hints, stop)
        if not (uses_nearest and may_be_used(outcome)):
            raise error
        found.append(f"{error}. The smallest order that is no slower is used, with {output.temporary_bytes:,} bytes")
    limit = UNLIMITED if outcome.limit_bytes is None else outcome.limit_bytes
    found += warnings.of_workspaces(outcome, limit, output.temporary_bytes)
    times = bounds.time, bounds.unlimited_time
    before = Explanation.of("Before", baseline.lowered, baseline.schedule, _live(limit, baseline.figures), *times)
    # Where memory is the aim, a wait that more of it would hide is not a fault of the order.
    live_limit = output.live_bytes if outcome.goal.minimize == "memory" else _live(limit, output)
    after = Explanation.of("After", best.rewritten.lowered, best.schedule, live_limit, *times, is_input=False)
    return Result(
        **_shared(baseline, outcome.goal),
        module=outcome.module,
        input=baseline.figures,
        output=output,
        lower_bound_us=bounds.time / 1000,
        unlimited_bound_us=bounds.unlimited_time / 1000,
        lower_bound_bytes=bounds.memory,
        memory_limit_bytes=outcome.limit_bytes,
        interrupted=outcome.interrupted,
        warnings=tuple(found),
        explanations=(before, after),
        rewrites=best.rewritten.rewrites,
        refusals=outcome.refusals,
        rounds=best.rewritten.rounds,
        stages=best.rewritten.stages,
    )


def describe_input(baseline: Baseline, goal: Goal) -> Analysis:
    figures, budget = baseline.figures, Budget.of(baseline, goal)
    bound = min(step_bound(baseline.lowered.step), round(figures.step_us * 1000))
    limit = _live(budget.stated_bytes, figures)
    return Analysis(
        **vars(figures),
        **_shared(baseline, budget.goal),
        lower_bound_us=bound / 1000,
        warnings=tuple(warnings.of_input(baseline, goal, figures.temporary_bytes)),
        explanations=(Explanation.of("Input", baseline.lowered, baseline.schedule, limit, bound, bound),),
    )


def _shared(baseline: Baseline, goal: Goal) -> dict[str, Any]:
    durations = baseline.lowered.durations
    return {
        "source": baseline.source,
        "device": baseline.device,
        "devices": durations.device_count,
        "coverage": durations.coverage,
        "goal": goal,
        "target": baseline.target,
    }


def _live(limit: int, figures: Figures) -> int:
    """The limit in live bytes, in which explanations count: as far above this order's as it is above its allocation."""
    return limit if limit == UNLIMITED else max(limit + figures.live_bytes - figures.temporary_bytes, 0)
