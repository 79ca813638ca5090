"""What `solve` is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autoreorder.model.problem import UNLIMITED, Order
from autoreorder.model.step import StepSchedule

# How much longer than stated a transfer may plausibly run, with a profile and with the cost model alone.
_MEASURED_STRESS_PERCENT, _ESTIMATED_STRESS_PERCENT = 25, 60


@dataclass(frozen=True)
class Request:
    start: Sequence[Order]  # legal, for each problem
    input_time: int = UNLIMITED  # `minimize="memory"` keeps within it
    warm_start: Sequence[Order] | None = None
    memory_limit: int = UNLIMITED
    instruction_count: int = 0
    is_measured: bool = True  # whether the durations come from a profile
    share: float = 1.0  # of the effort's budget
    is_final: bool = True  # False between two rounds of rewrites: only the goal counts, and nothing is proven
    proves: bool = True  # whether a final search also works out its bounds
    most_live_bytes: int | None = None  # the limit for which the bound must hold, if `memory_limit` is only a guide
    is_greedy: bool = False  # only packing, which moves no node without need, and no search
    least_scale: float = 1.0  # the most by which `overlap.scaled` has shortened a transfer

    @property
    def stress_percent(self) -> int:
        """Slack is judged against transfers that are longer than their true length, not only than the scaled one."""
        percent = _MEASURED_STRESS_PERCENT if self.is_measured else _ESTIMATED_STRESS_PERCENT
        return round((100 + percent) / self.least_scale) - 100


@dataclass(frozen=True)
class Solution:
    """If `best.peak` is above the limit, no order was found that fits; if `memory_floor` is too, none exists."""

    best: StepSchedule
    lower_bound: int
    memory_floor: int | None
    unlimited_bound: int = 0  # with no memory limit
    stages: Sequence[Sequence[Order]] = ()  # the orders that the search held on its way, the latest last
