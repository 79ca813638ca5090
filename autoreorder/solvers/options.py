"""What the search is to achieve, and how hard it tries. Importing this loads no solver."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from autoreorder.errors import InputError

SOLVERS = ("auto", "local-search", "cp-sat", "milp")
GOALS = ("time", "memory")


class Effort(NamedTuple):
    work: int  # nodes that each lane of the local search visits, for a module of up to `EFFORT_SIZE` instructions
    exact: float  # for CP-SAT or HiGHS beside the local search, in about seconds
    exact_alone: float  # for either on its own
    tolerance: float  # the search ends this close to the bound, as a share of the step


EFFORT_SIZE = 4000
EFFORTS = {
    "low": Effort(40_000_000, 0.0, 5.0, 1e-3),
    "normal": Effort(160_000_000, 0.6, 25.0, 1e-4),
    "high": Effort(2_500_000_000, 20.0, 200.0, 0.0),
}


@dataclass(frozen=True)
class SearchOptions:
    minimize: str = "time"
    effort: str = "normal"
    solver: str = "auto"
    time_limit: float | None = None  # seconds; it gives up reproducibility

    def __post_init__(self) -> None:
        for name, allowed in (("minimize", GOALS), ("effort", tuple(EFFORTS)), ("solver", SOLVERS)):
            if getattr(self, name) not in allowed:
                raise InputError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise InputError(f"time-limit must be a positive number of seconds, not {self.time_limit!r}")
