"""Our side of `job/page.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autoreorder import api, files

if TYPE_CHECKING:
    from autoreorder.compiler.solver import Solver
    from autoreorder.job.dispatch import Fields
    from autoreorder.report.results import Analysis
    from autoreorder.target import Target

_OF_THE_TARGET = ("cluster", "overlap", "trip_count", "collective_call", "pure_call", "multi_streaming", "jax_version")


def final_analysis(final_module: bytes, target: Target) -> Analysis:
    """Of the module in an executable. A profile does not name what XLA's last passes made, so none is used."""
    return api.analyze(api.load(final_module), **{name: getattr(target, name) for name in _OF_THE_TARGET})


def serve(solver: Solver, fields: Fields, data: bytes | None) -> tuple[Fields, None]:
    from autoreorder.report.page import job_page

    analysis = final_analysis(data or b"", solver.options_for(fields["facts"]).target)
    files.write_bytes(fields["path"], job_page(analysis, fields["record"]).encode())
    return {}, None
