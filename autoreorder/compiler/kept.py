"""Small values that a job keeps across restarts, such as the rate of its host link."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autoreorder.job.dispatch import Fields

if TYPE_CHECKING:
    from autoreorder.compiler.solver import Solver


def serve(solver: Solver, fields: Fields, _data: bytes | None) -> tuple[Fields, None]:
    """With a `value`, it is kept."""
    if "value" in fields:
        solver.keep(fields["key"], fields["value"])
        return {}, None
    return {"value": solver.recall(fields["key"])}, None
