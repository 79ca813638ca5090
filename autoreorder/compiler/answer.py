"""A job's request for the answer to a scheduled module."""

from __future__ import annotations

from autoreorder.compiler.solver import Solver
from autoreorder.job.compile_facts import Facts
from autoreorder.job.dispatch import Fields


def serve(solver: Solver, fields: Fields, data: bytes | None) -> tuple[Fields, bytes | None]:
    facts = Facts.from_json(fields["facts"])
    if changes := fields.get("changes"):
        from autoreorder.compiler.trial import with_measurements

        solver, facts = with_measurements(solver, facts, changes)
    answer = solver.answer(data or b"", fields["name"], facts, fields.get("agreed"), fields.get("is_shared", False))
    return answer.to_json(), answer.module
