"""`--remat auto` in our process: prices a program's regions, proposes choices, and judges the modules that they give.

The job does the compiles, so it asks several times, and hands the `State` back each time. See `job/remat/driver.py`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoreorder.compiler.solver import Solver


def serve(solver: Solver, fields: dict[str, Any], data: bytes | None) -> tuple[dict[str, Any], None]:
    from autoreorder.compiler.remat.probes import Probes

    return dict(Probes(fields["state"], solver.options_for(fields["situation"])).advance(data)), None
