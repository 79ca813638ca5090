"""Alternates the program that chooses rewrites for an order with the search for the order of the rewritten module."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from autoreorder.goal import Goal
from autoreorder.lowering.lower import Lowered
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.step import StepSchedule
from autoreorder.rewrites.candidates import Candidate, Offer, Refusal
from autoreorder.rewrites.kinds import KINDS
from autoreorder.search.ordered import StepOrder
from autoreorder.search.proposal import Allowance, Proposal
from autoreorder.search.rewriting.caution import LINK_MARGIN
from autoreorder.search.rewriting.rounds import Draft, carried_out

# Shares of one search's budget. With the last search, they come to about one more.
_OPENING_SHARE, _ROUND_SHARE, _SQUEEZE_SHARE = 0.15, 0.1, 0.05
_MOST_ROUNDS = {"low": 2, "normal": 2, "high": 8}  # for the least memory, beside that for stacks
_LARGE_STEP = 5000  # nodes; it gets half the rounds, since each takes as long as a search for the order alone
_MOST_RETRIES, _MOST_STACK_TRIES = 2, 4  # after rounds that were late
_MOST_ROUNDS_TO_FIT = 8
_LEAST_GAIN, _LEAST_FURTHER_GAIN = 0.002, 0.015  # of the peak, for a first round and for each one after it
_LEAST_ORDER_GAIN = 0.15  # of the peak; rewrites nearly always gain more with the same time
_LEAST_SPLIT_GAIN = 0.0005  # of the step time; two searches of one module differ by as much
_FIRST_MARGIN = 0.002  # under the limit, for what XLA's packing may add; it doubles with each miss
_CAUTION = 0.85  # of the link's rate, after a round whose transfers did not hide


class Judgement(NamedTuple):
    """By what XLA will allocate."""

    excess_bytes: int  # over the memory limit; at most 0 if it fits
    spare_host_bytes: int


class Aim(NamedTuple):
    """Of one search for the order: the least time within `live_limit`, or the least memory within `deadline`."""

    share: float
    live_limit: int = UNLIMITED
    deadline: int | None = None


class Deadline(NamedTuple):
    """A step must be in time on the stated machine and on the cautious one, each against the input's time there."""

    stated: int
    cautious: int

    @classmethod
    def of(cls, given: Draft, stated: int) -> Deadline:
        if stated == UNLIMITED:
            return cls(stated, stated)
        return cls(stated, given.cautious.time * stated // max(given.schedule.time, 1))

    def spare(self, draft: Draft) -> int:
        """Negative if it is late."""
        if self.stated == UNLIMITED:
            return UNLIMITED
        return min(self.stated - draft.schedule.time, self.cautious - draft.cautious.time)

    def tightest_first(self, draft: Draft) -> list[StepSchedule]:
        """The draft on each machine."""
        is_stated = self.stated - draft.schedule.time <= self.cautious - draft.cautious.time
        return [draft.schedule, draft.cautious][:: 1 if is_stated else -1]


class Orders(Protocol):
    """What the loop needs of the pipeline."""

    def reorder(self, lowered: Lowered, schedule: StepSchedule, aim: Aim) -> StepSchedule: ...

    def judge(self, lowered: Lowered, schedule: StepSchedule) -> Judgement: ...

    def fault(self, lowered: Lowered, schedule: StepSchedule) -> str:
        """The first reason why the verifier cannot prove the module equal to the input; empty if it can."""

    def is_stopped(self) -> bool: ...


@dataclass(eq=False)
class Rewriter:
    goal: Goal
    deadline: Deadline  # with the least memory as the goal
    orders: Orders
    drafts: dict[Proposal, tuple[Draft, Allowance]] = field(default_factory=dict)
    refusals: dict[tuple[str, str, str], Refusal] = field(default_factory=dict)

    @property
    def is_for_memory(self) -> bool:
        return self.goal.minimize == "memory"

    def run(self, draft: Draft) -> Draft:
        """A limit comes before the deadline, as it does without rewrites."""
        if not self.is_for_memory:
            return self.fitted(self.leaner(self.split(self.faster(draft, UNLIMITED, _OPENING_SHARE), UNLIMITED)))
        draft = self.faster(draft, draft.schedule.peak, _OPENING_SHARE)
        draft = self.split(draft, draft.schedule.peak)
        # Most of the spare time is left to the program, which can weigh one use of it against another.
        return self.fitted(self.smallest(self.leaner(draft, self.spare_time(draft) // 10)))

    def faster(self, draft: Draft, live_limit: int, share: float = _ROUND_SHARE) -> Draft:
        """For the least memory, its use is to gain spare time. What one machine gains, the other may lose."""
        aim = Aim(share, max(live_limit, draft.schedule.peak))
        for start in self.deadline.tightest_first(draft) if self.is_for_memory else [draft.schedule]:
            found = draft.in_orders(self.orders.reorder(draft.lowered, start, aim).orders)
            has_lost = self.deadline.spare(found) < self.deadline.spare(draft) or self.lateness(found, draft)
            if not (self.is_for_memory and has_lost):
                return found
        return draft

    def leaner(self, draft: Draft, spare_time: int = 0) -> Draft:
        """The stated machine would let it give up slack that only the overlap factors provide."""
        start = draft.cautious if self.is_for_memory else draft.schedule
        aim = Aim(_SQUEEZE_SHARE, deadline=min(start.time + spare_time, UNLIMITED))
        found = draft.in_orders(self.orders.reorder(draft.lowered, start, aim).orders)
        if not self.is_for_memory:
            return found
        spent = self.deadline.spare(draft) - self.deadline.spare(found)
        is_worthwhile = spent <= spare_time or found.schedule.peak < draft.schedule.peak * (1 - _LEAST_FURTHER_GAIN)
        return found if is_worthwhile and not self.lateness(found, draft) else draft

    def spare_time(self, draft: Draft) -> int:
        return max(self.deadline.spare(draft), 0)

    def lateness(self, found: Draft, before: Draft) -> int:
        """A draft that was late already may stay as late, on the same machine."""
        stated = found.schedule.time - max(self.deadline.stated, before.schedule.time)
        return max(stated, found.cautious.time - max(self.deadline.cautious, before.cautious.time), 0)

    def spendable_time(self, draft: Draft) -> int:
        """A round that overspends is lost, whereas what it leaves over goes to the next."""
        spare = self.spare_time(draft)
        return spare if spare == UNLIMITED else spare - spare // 12

    def split(self, draft: Draft, live_limit: int) -> Draft:
        """The program can only guess what splits gain, so they stay only if the search bears it out."""
        candidates = self.found(draft, True)
        if not candidates or self.orders.is_stopped():
            return draft
        terms = Allowance(self.spare_time(draft)) if self.is_for_memory else Allowance(live_limit=draft.schedule.peak)
        proposal = self.propose(draft, terms, candidates)
        peak, added_time = proposal.choice.forecast
        is_faster = -added_time > _LEAST_SPLIT_GAIN * draft.schedule.time
        is_smaller = peak < draft.schedule.peak * (1 - _LEAST_FURTHER_GAIN)
        if proposal.is_empty or not (is_faster or is_smaller) or not (found := self.carried_out(proposal)):
            return draft
        found = self.faster(found, live_limit, 2 * _OPENING_SHARE)
        if found.schedule.time < draft.schedule.time * (1 - _LEAST_SPLIT_GAIN):
            return found
        if not self.is_for_memory or self.lateness(found, draft):
            return draft
        found, draft = self.leaner(found), self.leaner(draft, max(found.schedule.time - draft.schedule.time, 0))
        return found if found.schedule.peak < draft.schedule.peak * (1 - _LEAST_GAIN) else draft

    def first_proposal(self, draft: Draft) -> Proposal:
        """The time may be better spent on the order, as by running microbatches one after the other.

        Only the stated machine counts here, as it does without rewrites, which must not do better.
        """
        starts, stacks = [draft], self.stacks(draft)
        if draft.schedule.time < self.deadline.stated:
            aim = Aim(_ROUND_SHARE, deadline=self.deadline.stated)
            squeezed = self.orders.reorder(draft.lowered, draft.schedule, aim)
            if squeezed.peak <= draft.schedule.peak * (1 - _LEAST_ORDER_GAIN):
                starts.append(draft.in_orders(squeezed.orders))
        proposals = (self.propose(each, Allowance(self.spendable_time(each)), stacks) for each in starts)
        return min(proposals, key=lambda each: each.choice.forecast.peak)

    def smallest(self, draft: Draft) -> Draft:
        """Each round spends the time that is left. One that overspends is dropped, and the next is given less."""
        if self.orders.is_stopped():
            return draft
        proposal = self.first_proposal(draft)
        draft, terms, least_gain, held_back = self.with_stacks(proposal), Allowance(), _LEAST_GAIN, 0
        is_large = sum(map(len, draft.lowered.step)) > _LARGE_STEP
        rounds = _MOST_ROUNDS[self.goal.effort] // (2 if is_large else 1)
        for number in range(rounds + _MOST_RETRIES):
            if not rounds or self.orders.is_stopped():
                break
            terms = terms._replace(time=max(self.spendable_time(draft) - held_back, 0))
            if number or proposal.choice.switches:
                proposal = self.propose(draft, terms, [])
            if proposal.is_empty or proposal.choice.forecast.peak > draft.schedule.peak * (1 - least_gain):
                break
            found = self.in_time(carried_out(proposal, self.drafts[proposal][0]), draft)
            if late := self.lateness(found, draft):
                terms, held_back = terms._replace(link_share=terms.link_share * _CAUTION), held_back + 2 * late
            elif found.schedule.peak < draft.schedule.peak:
                draft, least_gain, held_back, rounds = self.leaner(found), _LEAST_FURTHER_GAIN, 0, rounds - 1
            else:
                break
        return draft

    def with_stacks(self, proposal: Proposal) -> Draft:
        """Where its stacks make the step late, the program is asked again with less time and a slower link."""
        draft, terms = self.drafts[proposal]
        for _ in range(_MOST_STACK_TRIES):
            if not proposal.choice.switches or self.orders.is_stopped():
                break
            if found := self.carried_out(proposal):
                found = self.in_time(found, draft)
                if not (late := self.lateness(found, draft)) and found.schedule.peak < draft.schedule.peak:
                    return self.leaner(found)
                spare_time = max(terms.time - late, 0)
                terms = terms._replace(time=spare_time, link_share=terms.link_share * _CAUTION**2)
            proposal = self.propose(draft, terms, self.stacks(draft))
        return draft

    def in_time(self, found: Draft, before: Draft) -> Draft:
        """If it is late, it gives back some of the memory that it has gained, which may be cheaper than a new round."""
        found = self.faster(found, 0)
        if not self.lateness(found, before):
            return found
        return self.faster(found, (3 * found.schedule.peak + before.schedule.peak) // 4)

    def fitted(self, draft: Draft) -> Draft:
        """Frees as many live bytes as XLA's allocation is over the limit, at the least cost in time, until it fits."""
        margin, was_out_of_reach = _FIRST_MARGIN, False
        for _ in range(_MOST_ROUNDS_TO_FIT):
            excess = self.orders.judge(draft.lowered, draft.schedule).excess_bytes
            if excess <= 0 or self.orders.is_stopped():
                break
            target = max(int((draft.schedule.peak - excess) * (1 - margin)), 0)
            proposal = self.propose(draft, Allowance(live_limit=target), self.stacks(draft))
            is_out_of_reach = proposal.choice.forecast.peak > target * (1 + margin) and not proposal.choice.switches
            if proposal.is_empty or (is_out_of_reach and was_out_of_reach):
                break
            draft = self.faster(self.carried_out(proposal) or draft, target)
            draft = self.leaner(draft) if draft.schedule.peak > target else draft
            margin, was_out_of_reach = margin * (1 if proposal.choice.switches else 2), is_out_of_reach
        return draft

    def stacks(self, draft: Draft) -> list[Candidate]:
        return self.found(draft, False)

    def found(self, draft: Draft, is_for_time: bool) -> list[Candidate]:
        kinds = [e for e in KINDS.values() if e.option in self.goal.rewrite and e.is_for_time == is_for_time]
        return [each for kind in kinds for each in self.offered(kind.find(draft.lowered.module, draft.lowered.target))]

    def offered(self, offer: Offer) -> list[Candidate]:
        self.note(offer.refusals)
        return [
            each for each in offer.candidates if (each.kind, each.computation, each.instruction) not in self.refusals
        ]

    def carried_out(self, proposal: Proposal) -> Draft | None:
        """Stacks and splits are verified at once, so that a form that cannot be proven costs no other rewrite."""
        found = carried_out(proposal, self.drafts[proposal][0])
        if not (proposal.choice.switches and (fault := self.orders.fault(found.lowered, found.schedule))):
            return found
        reason, chosen = f"the verifier cannot prove it: {fault}", found.stages[-1].candidates
        self.note([Refusal(each.kind, each.computation, each.instruction, each.size_bytes, reason) for each in chosen])
        return None

    def note(self, refusals: list[Refusal]) -> None:
        self.refusals |= {(each.kind, each.computation, each.instruction): each for each in refusals}

    def propose(self, draft: Draft, terms: Allowance, stacks: list[Candidate]) -> Proposal:
        if isinstance(self.goal.host_memory_limit, int) or draft.lowered.target.rematerializes:
            terms = terms._replace(host_bytes=self.orders.judge(draft.lowered, draft.schedule).spare_host_bytes)
        proposal = Proposal(
            StepOrder(draft.lowered, draft.schedule),
            draft.cautious,
            self.goal,
            terms._replace(link_share=terms.link_share / LINK_MARGIN),
            stacks,
        )
        self.drafts[proposal] = draft, terms
        if not draft.stages:  # later rounds would also name what earlier ones added
            self.note(proposal.refusals)
        return proposal
