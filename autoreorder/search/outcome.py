"""What a search comes to, in numbers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from autoreorder.figures import Figures
from autoreorder.goal import Goal
from autoreorder.hlo.module import Module
from autoreorder.model.problem import UNLIMITED
from autoreorder.rewrites.candidates import Refusal
from autoreorder.search.baseline import Baseline
from autoreorder.search.budget import Budget
from autoreorder.search.candidate import Candidate, figures_of


class Proven(NamedTuple):
    """For the orders of the input; or, where the best candidate has rewrites, for all that those could make of it."""

    time: int = 0  # within the memory limit
    unlimited_time: int = 0
    memory: int | None = None  # in XLA's bytes; None unless memory was minimized or its limit missed


@dataclass(frozen=True, eq=False)
class Outcome:
    budget: Budget
    best: Candidate  # where the limits are missed: the smallest that is in time
    module: Module  # that of `best`, in its order. It has passed the verifier
    missed: Candidate | None = None  # the nearest to the memory limit if none is within it, or the fit that is too slow
    bounds: Proven = field(default_factory=Proven)
    refusals: tuple[Refusal, ...] = ()  # what was left alone, the largest first
    unproven: tuple[Refusal, ...] = ()  # those of them that were chosen, and then refused by the verifier
    interrupted: bool = False
    plan_source: str = ""  # of a replay

    @property
    def baseline(self) -> Baseline:
        return self.budget.baseline

    @property
    def goal(self) -> Goal:
        return self.budget.goal

    @property
    def figures(self) -> Figures:
        return figures_of(self.best.schedule, self.best.footprint)

    @property
    def limit_bytes(self) -> int | None:
        """The memory limit to report. That of the input includes the few tables that the result has added."""
        limit, is_relative = self.budget.stated_bytes, self.goal.memory_limit == "input" and not self.plan_source
        added = self.best.allocation.footprint.temporary_bytes - self.baseline.agreed.temporary_bytes
        return None if limit == UNLIMITED else limit + max(added, 0) * is_relative

    @property
    def is_better(self) -> bool:
        """Than the input, by the sizes that hosts agree on."""
        before, after = self.baseline.agreed, self.best.allocation.footprint
        is_faster = self.best.time < round(self.baseline.figures.step_us * 1000)
        stops_rematerialization = after.counted_bytes <= self.budget.limits.counted_bytes < before.counted_bytes
        return is_faster or after.temporary_bytes < before.temporary_bytes or stops_rematerialization
