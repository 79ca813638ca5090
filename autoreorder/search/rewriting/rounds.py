"""One round: the program chooses for the present order, and the module is rewritten and lowered again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.problem import Order
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.rewrites.records import Rewrite, Round
from autoreorder.rewrites.stages import Stage
from autoreorder.search.proposal import Proposal, orders_by
from autoreorder.search.rewriting.caution import cautious


@dataclass(frozen=True, eq=False)
class Draft:
    """A module after some rounds, in its best order so far."""

    lowered: Lowered
    schedule: StepSchedule
    cautious_step: Step
    stages: tuple[Stage, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    rounds: tuple[Round, ...] = ()

    @classmethod
    def of(cls, lowered: Lowered, orders: Sequence[Order]) -> Draft:
        return cls(lowered, simulate_step(lowered.step, orders), cautious(lowered.step))

    @cached_property
    def cautious(self) -> StepSchedule:
        return simulate_step(self.cautious_step, self.schedule.orders)

    def in_orders(self, orders: Sequence[Order]) -> Draft:
        return replace(self, schedule=simulate_step(self.lowered.step, orders))


def carried_out(proposal: Proposal, draft: Draft) -> Draft:
    module, added = proposal.stage.applied_to(draft.lowered.module, draft.lowered.target)
    lowered = draft.lowered
    if module is not lowered.module:
        lowered = lower(module, lowered.target, lowered.profile)
    orders = orders_by(proposal.priorities(added), lowered)
    if lowered is draft.lowered:  # instructions only moved
        return draft.in_orders(orders)
    return replace(
        Draft.of(lowered, orders),
        stages=(*draft.stages, proposal.stage),
        rewrites=(*draft.rewrites, *proposal.rewrites(added)),
        rounds=(*draft.rounds, proposal.round),
    )
