"""All that the reports say about one order."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autoreorder.durations.profile import Profile
    from autoreorder.hlo.module import Module
    from autoreorder.lowering.lower import Lowered
    from autoreorder.model.problem import Order
    from autoreorder.model.step import StepSchedule
    from autoreorder.report.explain.compute import Compute
    from autoreorder.report.explain.peak import Peak
    from autoreorder.report.explain.terms import Facet, Labels
    from autoreorder.report.explain.waits import Wait
    from autoreorder.target import Target


@dataclass(frozen=True, eq=False)
class Explanation:
    """Most searches are never asked why, so the answers wait until one is."""

    label: str
    module: Module  # as it was lowered
    target: Target
    profile: Profile | None
    orders: list[Order]
    is_input: bool  # then its synchronous collectives stay so
    memory_limit: int  # in live bytes
    bound: int  # in nanoseconds, for orders within the limit
    unlimited_bound: int

    @classmethod
    def of(
        cls, label: str, lowered: Lowered, schedule: StepSchedule, *limits: int, is_input: bool = True
    ) -> Explanation:
        found = cls(label, lowered.module, lowered.target, lowered.profile, schedule.orders, is_input, *limits)
        vars(found).update(lowered=lowered, schedule=schedule)
        return found

    def __getstate__(self) -> dict[str, object]:
        """All else is worked out again when it is needed."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def lowered(self) -> Lowered:
        from autoreorder.lowering.lower import lower

        return lower(self.module, self.target, self.profile)

    @cached_property
    def schedule(self) -> StepSchedule:
        from autoreorder.model.step import simulate_step

        return simulate_step(self.lowered.as_written().step if self.is_input else self.lowered.step, self.orders)

    @cached_property
    def compute(self) -> Compute:
        from autoreorder.report.explain.compute import find_compute

        return find_compute(self.lowered, self.target.cluster)

    @cached_property
    def terms(self) -> Labels:
        from autoreorder.report.explain.terms import Labels

        return Labels(self.lowered)

    @cached_property
    def waits(self) -> list[Wait]:
        from autoreorder.report.explain.waits import rank_waits

        bounds = self.bound, self.unlimited_bound
        return rank_waits(self.lowered, self.schedule, self.terms, self.memory_limit, *bounds)

    @cached_property
    def peak(self) -> Peak:
        from autoreorder.report.explain.peak import find_peak

        return find_peak(self.lowered, self.schedule, self.terms)

    def exposed_us_by(self, term: Facet) -> dict[str, float]:
        from autoreorder.report.explain.waits import exposed_us_by

        return exposed_us_by(term, self.lowered, self.schedule, self.terms)
