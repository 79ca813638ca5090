"""All that the reports say about one order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from autoreorder.lowering.lower import Lowered
from autoreorder.model.step import StepSchedule

if TYPE_CHECKING:
    from autoreorder.explain.peak import Peak
    from autoreorder.explain.waits import Wait


@dataclass(frozen=True, eq=False)
class Explanation:
    """Most searches are never asked why, so the answers wait until one is."""

    label: str
    lowered: Lowered
    schedule: StepSchedule
    memory_limit: int  # in live bytes
    bound: int  # in nanoseconds, for orders within the limit
    unlimited_bound: int

    @cached_property
    def waits(self) -> list[Wait]:
        from autoreorder.explain.waits import rank_waits

        return rank_waits(self.lowered, self.schedule, self.memory_limit, self.bound, self.unlimited_bound)

    @cached_property
    def peak(self) -> Peak:
        from autoreorder.explain.peak import find_peak

        return find_peak(self.lowered, self.schedule)
