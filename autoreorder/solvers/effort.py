"""How hard the search tries."""

from __future__ import annotations

from typing import NamedTuple


class Effort(NamedTuple):
    work: int  # nodes that the local search visits, for a module of up to `EFFORT_SIZE` instructions
    exact: float  # for CP-SAT or HiGHS beside the local search, in about seconds
    exact_alone: float  # for either on its own
    tolerance: float  # the search ends this close to the bound, as a share of the step


SMALL_NODES = 200  # a step or a problem of this size is searched in no time, so it is worth every further try
EFFORT_SIZE = 4000
EFFORTS = {
    "low": Effort(30_000_000, 0.0, 2.0, 1e-3),
    "normal": Effort(120_000_000, 0.6, 10.0, 1e-4),
    "high": Effort(3_000_000_000, 20.0, 200.0, 0.0),
}
