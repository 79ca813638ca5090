"""One round: the program chooses for the present order, and the module is rewritten and lowered again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from autoreorder.goal import Goal
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.problem import UNLIMITED, Order
from autoreorder.model.step import Step, StepSchedule, simulate_step
from autoreorder.rewrites.candidates import Candidate, Refusal
from autoreorder.rewrites.records import Rewrite, Round
from autoreorder.rewrites.stages import Stage
from autoreorder.search.rewriting.caution import LINK_MARGIN, cautious
from autoreorder.search.rewriting.listing import listed
from autoreorder.search.rewriting.question import StepSurvey, orders_by
from autoreorder.search.rewriting.switches import switch_of
from autoreorder.solvers.choice.choose import Backend, Choice, choose
from autoreorder.solvers.choice.menu import Breadth
from autoreorder.solvers.choice.timeline import Question

# By effort: how large the program may be, and the work for its solver, in about seconds.
_BUDGETS = {
    "low": (Breadth(checkpoints=60, gaps=400, clones=300), 0.5),
    "normal": (Breadth(checkpoints=150, gaps=600, clones=900), 2.0),
    "high": (Breadth(checkpoints=400, gaps=2000, clones=4000), 60.0),
}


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


class Terms(NamedTuple):
    """What a round may spend, or has to reach."""

    spare_time: int = UNLIMITED
    live_limit: int | None = None
    spare_host_bytes: int = UNLIMITED
    link_share: float = 1 / LINK_MARGIN  # of the host link's rate that it counts on


class Proposal:
    """The program's choice for a draft. Where it takes any of `candidates`, plain arrays wait for the next round."""

    def __init__(
        self, draft: Draft, goal: Goal, terms: Terms, candidates: list[Candidate], with_arrays: bool = True
    ) -> None:
        self.draft, self.goal, self.terms, self.candidates = draft, goal, terms, candidates
        self.survey = survey = StepSurvey(draft.lowered, draft.schedule, goal, with_arrays)
        timelines = survey.timelines(draft.cautious)
        to_host, from_host = (each._replace(bytes_per_ns=each.bytes_per_ns * terms.link_share) for each in survey.links)
        switches = tuple(switch_of(candidate, survey, candidates) for candidate in candidates)
        question = Question(
            timelines, (to_host, from_host), switches, terms.spare_time, terms.live_limit, terms.spare_host_bytes
        )
        self.choice: Choice = choose(question, _backend(goal), *_BUDGETS[goal.effort])

    @property
    def is_empty(self) -> bool:
        return not (self.choice.switches or self.choice.returns)

    @property
    def refusals(self) -> list[Refusal]:
        return [refusal for survey in self.survey.surveys for refusal in survey.refusals]

    def carried_out(self) -> Draft:
        draft, choice, survey = self.draft, self.choice, self.survey
        returns = [] if choice.switches else choice.returns
        stage = Stage(tuple(self.candidates[number] for number in choice.switches), survey.copies(returns))
        module, added = stage.applied_to(draft.lowered.module, draft.lowered.target.jax_version)
        lowered = (
            draft.lowered
            if module is draft.lowered.module
            else lower(module, draft.lowered.target, draft.lowered.profile)
        )
        orders = orders_by(survey.priorities(returns, added), lowered)
        if lowered is draft.lowered:  # instructions only moved
            return draft.in_orders(orders)
        return replace(
            Draft.of(lowered, orders),
            stages=(*draft.stages, stage),
            rewrites=(*draft.rewrites, *listed(stage, added, survey)),
            rounds=(*draft.rounds, self._round()),
        )

    def _round(self) -> Round:
        forecast, greedy, bound = self.choice.forecast, self.choice.greedy, self.choice.bound
        if self.terms.live_limit is None:
            gap = 1 - bound / max(forecast.peak, 1)
        else:
            gap = (forecast.added_time - bound) / max(self.draft.schedule.time, 1)
        return Round(forecast.peak, forecast.added_time / 1000, greedy.peak, greedy.added_time / 1000, gap)


def _backend(goal: Goal) -> Backend | None:
    if goal.solver == "local-search":
        return None
    if goal.solver == "milp":
        from autoreorder.solvers.choice import milp

        return milp
    from autoreorder.solvers.choice import cp_sat

    return cp_sat
