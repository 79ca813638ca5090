"""The one way through: lower, search or replay, apply, verify."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autoreorder.errors import NoLegalOrderError

if TYPE_CHECKING:
    from autoreorder.durations.profile import Profile
    from autoreorder.goal import Goal
    from autoreorder.hlo.module import Module
    from autoreorder.model.problem import Order
    from autoreorder.report.results import Result
    from autoreorder.search.pipeline import Baseline
    from autoreorder.target import Target


@dataclass(frozen=True, eq=False)
class Outcome:
    baseline: Baseline
    goal: Goal
    found: Result | NoLegalOrderError

    def result(self) -> Result:
        if isinstance(self.found, NoLegalOrderError):
            raise self.found
        return self.found


def run(
    module: Module,
    goal: Goal,
    target: Target,
    durations: Profile | None = None,
    *,
    warm_start: Sequence[Order] | None = None,
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
) -> Outcome:
    """What `durations` has not measured comes from the cost model."""
    from autoreorder.search import pipeline
    from autoreorder.search.rewriting.search import search

    baseline = pipeline.prepare(module, target, durations)
    goal = baseline.memory.settled(goal)
    try:
        return Outcome(baseline, goal, search(baseline, goal, progress, stop, warm_start))
    except NoLegalOrderError as error:
        return Outcome(baseline, goal, error)
