"""All that the reports say about one order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from autoreorder.lowering.lower import Lowered
from autoreorder.model.step import StepSchedule

if TYPE_CHECKING:
    from autoreorder.report.explain.peak import Peak
    from autoreorder.report.explain.terms import Term, Terms
    from autoreorder.report.explain.waits import Wait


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
    def terms(self) -> Terms:
        from autoreorder.report.explain.terms import Terms

        return Terms(self.lowered)

    @cached_property
    def waits(self) -> list[Wait]:
        from autoreorder.report.explain.waits import rank_waits

        bounds = self.bound, self.unlimited_bound
        return rank_waits(self.lowered, self.schedule, self.terms, self.memory_limit, *bounds)

    @cached_property
    def peak(self) -> Peak:
        from autoreorder.report.explain.peak import find_peak

        return find_peak(self.lowered, self.schedule, self.terms)

    def exposed_us_by(self, term: Term) -> dict[str, float]:
        from autoreorder.report.explain.waits import exposed_us_by

        return exposed_us_by(term, self.lowered, self.schedule, self.terms)
