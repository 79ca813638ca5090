"""Proposes rewrites: finds what is on offer, and puts it to the program for the present order."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence

from autoreorder.model.problem import UNLIMITED
from autoreorder.rewrites.candidates import Edit, Refusal
from autoreorder.rewrites.effects import Effect
from autoreorder.rewrites.kinds import KINDS, Kind
from autoreorder.search.arrays import Place
from autoreorder.search.budget import NOISE, NOTABLE, WORTHWHILE, Budget
from autoreorder.search.candidate import LINK_MARGIN, Candidate, Rewritten
from autoreorder.search.ordering import LONG_SHARE, OPENING_SHARE, ROUND_SHARE, Ordering
from autoreorder.search.proposal import Allowance, Proposal
from autoreorder.search.take_back import changes_of


class Rewriting:
    def __init__(self, ordering: Ordering, banned: Collection[Place]) -> None:
        self.ordering, self.budget, self.goal, self.banned = ordering, ordering.budget, ordering.goal, banned
        self.refusals: dict[Place, Refusal] = {}
        self.effects: dict[Edit, Effect] = {}  # of all that was on offer before any stack moved
        self._offers: dict[Rewritten, list[Edit]] = {}

    def under(self, budget: Budget, banned: Collection[Place] = ()) -> Rewriting:
        """Part of the same search, with another budget, and with more that is banned."""
        other = copy.copy(self)
        other.ordering, other.budget, other.goal = self.ordering.under(budget), budget, budget.goal
        other.banned, other._offers = {*self.banned, *banned}, {} if banned else self._offers
        return other

    def offered(self, current: Candidate) -> list[Edit]:
        """The edits that free memory."""
        if current.rewritten not in self._offers:
            kinds = (each for each in KINDS.values() if not each.is_for_time)
            self._offers[current.rewritten] = [edit for kind in kinds for edit in self._found(kind, current)]
        return self._offers[current.rewritten]

    def propose(self, current: Candidate, allowance: Allowance, edits: Sequence[Edit] = ()) -> Proposal:
        budget, host_bytes = self.budget, max(self.budget.spare_host_bytes(current), 0)
        counted_bytes = budget.rewritten_limits.counted_bytes
        if counted_bytes != UNLIMITED and current.allocation.footprint.counted_bytes > counted_bytes:
            host_bytes = 0  # XLA's rematerialization counts host memory too
        allowance = allowance._replace(host_bytes=host_bytes, link_share=allowance.link_share / LINK_MARGIN)
        proposal = Proposal(current, self.goal, allowance, edits, self.banned)
        if not any(stage.copies for stage in current.rewritten.stages):  # or it would name what those added
            self._note(proposal.refusals)
        if all(KINDS[each.kind].is_for_time for each in changes_of(current.rewritten) if isinstance(each, Edit)):
            self.effects = dict(zip(edits, proposal.effects, strict=True)) | self.effects
        return proposal

    def with_more_overlap(self, current: Candidate, live_limit: int) -> Candidate:
        """The program can only guess what such rewrites gain, so they stay only if a search bears it out."""
        for kind in (each for each in KINDS.values() if each.is_for_time and not each.is_last):
            current = self._borne_out(current, self._found(kind, current), live_limit)
        return current

    def with_less_work(self, fit: Candidate) -> Iterator[Candidate]:
        """In the same order, and in one that hides anew the transfers which that work hid."""
        fit = self.budget.baseline.opened if fit is self.budget.baseline.start else fit
        if edits := [edit for kind in KINDS.values() if kind.is_last for edit in self._found(kind, fit)]:
            proposal = self.propose(fit, Allowance(live_limit=UNLIMITED), edits)
            if -proposal.choice.forecast.added_time > NOISE * fit.time:
                yield (found := proposal.carried_out())
                found = self.ordering.faster(found, ROUND_SHARE, 0)
                yield self.ordering.repacked(found, (found.time + fit.time) // 2, ROUND_SHARE)

    def _borne_out(self, current: Candidate, edits: Sequence[Edit], live_limit: int) -> Candidate:
        budget, ordering, is_for_memory = self.budget, self.ordering, self.goal.minimize == "memory"
        allowance = Allowance(budget.spendable(current)) if is_for_memory else Allowance(live_limit=live_limit)
        while edits and not ordering.is_stopped:
            proposal = self.propose(current, allowance, edits)
            peak, added_time = proposal.choice.forecast
            if -added_time <= NOISE * current.time and peak >= current.peak * (1 - NOTABLE):
                break
            found = proposal.carried_out()
            if is_for_memory:
                found = ordering.cautiously_leaner(ordering.cautiously_faster(found, OPENING_SHARE, live_limit))
            else:
                found = ordering.faster(found, LONG_SHARE, live_limit)
            is_smaller = is_for_memory and found.peak < current.peak * (1 - NOTABLE) and not budget.is_late(found)
            if is_smaller or found.time < current.time * (1 - NOISE):
                return found
            # Where much was hoped for, the more promising half may gain it.
            is_promising = -added_time > 5 * WORTHWHILE * current.time
            edits = proposal.by_gain()[: len(proposal.stage.candidates) // 2] if is_promising else []
        return current

    def _found(self, kind: Kind, current: Candidate) -> list[Edit]:
        if kind.option not in self.goal.rewrite:
            return []
        edits, refusals = kind.find(current.rewritten.lowered.module, current.rewritten.lowered.target)
        self._note(refusals)
        return [each for each in edits if each.place not in self.banned]

    def _note(self, refusals: Sequence[Refusal]) -> None:
        for each in refusals:
            self.refusals.setdefault(each[:3], each)
