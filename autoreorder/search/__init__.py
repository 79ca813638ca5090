"""The one way through: lower, search or replay, apply, verify. It gives numbers, and `report` makes the sentences."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import threading
    from collections.abc import Callable, Sequence

    from autoreorder.durations.profile import Profile
    from autoreorder.goal import Goal
    from autoreorder.hlo.module import Module
    from autoreorder.model.problem import Order
    from autoreorder.search.outcome import Outcome
    from autoreorder.search.plans.plan import Plan
    from autoreorder.target import Target


def run(
    module: Module,
    goal: Goal,
    target: Target,
    durations: Profile | None = None,
    *,
    plan: Plan | None = None,
    warm_start: Sequence[Order] | None = None,
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
) -> Outcome:
    """What `durations` has not measured comes from the cost model. With a `plan`, nothing is searched for.

    `warm_start` holds the orders of an earlier outcome with no rewrites, for the same module and rules. `progress` gets
    the share of the effort that is spent. Limits that are missed are no error: the outcome says so.
    """
    from autoreorder.search.baseline import prepare
    from autoreorder.search.loop import replay, search

    if plan:
        return replay(prepare(module, target, durations), goal, plan)
    from autoreorder.solvers.anneal.precompile import annealer_compiled_meanwhile

    with annealer_compiled_meanwhile():
        return search(prepare(module, target, durations), goal, warm_start, progress, stop)
