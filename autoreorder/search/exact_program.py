"""The exact program of a search, for an outside solver."""

from __future__ import annotations

from pathlib import Path

from autoreorder.goal import Goal
from autoreorder.model.overlap import scaled
from autoreorder.model.step import StepSchedule, simulate_step
from autoreorder.solvers.exact.export import export_model


def exact_program(
    before: StepSchedule, after: StepSchedule, live_limit: int, goal: Goal, path: Path
) -> tuple[str, bytes]:
    """The name of the computation that had most to gain, and its program, in the format of the path."""
    given, found = (simulate_step(scaled(each.step), each.orders) for each in (before, after))
    return export_model(found, given, live_limit, goal.minimize == "memory", path)
