"""Proposes rewrites. The program chooses for the present order, and the order of the new module is searched again."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

from autoreorder.model.problem import UNLIMITED
from autoreorder.rewrites.candidates import Edit, Refusal
from autoreorder.rewrites.effects import Effect
from autoreorder.rewrites.kinds import KINDS, Kind
from autoreorder.search.arrays import Place
from autoreorder.search.budget import WORTHWHILE, Budget
from autoreorder.search.candidate import LINK_MARGIN, Candidate, Rewritten
from autoreorder.search.fit_bounds import least_bytes
from autoreorder.search.ordering import Ordering, is_small
from autoreorder.search.proposal import Allowance, Proposal
from autoreorder.search.take_back import changes_of, dearest_first, needless, resized, with_more_parts

# Shares of the effort. A whole search with rewrites spends about one and a half.
_OPENING_SHARE, _ROUND_SHARE, _LEAN_SHARE, _LAST_SHARE = 0.15, 0.1, 0.05, 0.3
_ROUNDS = {"low": 2, "normal": 2, "high": 8}  # of copies, for the least memory
_LARGE_NODES = 5000  # such a step gets half the rounds, since each takes as long as a search for the order alone
_MOST_MISSES = 6  # rounds that end late, or over the limit
_MOST_TAKE_BACKS = 3  # tries, before the last search for the order and after it
_NOTABLE = 0.015  # of the peak: a smaller gain does not repay another round
_LEAST_TIME_GAIN = 0.0005  # of the step; two searches of one module differ by as much
_LARGE_GAIN = 0.15  # of the peak: a round that gains it earns another, and an order that does rivals the rewrites
_CAUTION = 0.85  # of the link's rate, after a round whose transfers did not hide
_RUNG, _MOST_RUNGS = 0.96, 5  # the ladder's limits are powers of this share of the input's allocation
_MOST_SWAPS = 4
_FAR_SLOWER = 2.5  # times the cost of the fastest fit
_LADDER_NODES = {"low": 100, "normal": 200, "high": 2000}  # the largest step whose dear fit is tried in more ways


class Rewriting:
    def __init__(self, ordering: Ordering, banned: Collection[Place]) -> None:
        self.ordering, self.budget, self.goal, self.banned = ordering, ordering.budget, ordering.goal, banned
        self.refusals: dict[Place, Refusal] = {}
        self.effects: dict[Edit, Effect] = {}  # of all that was on offer before any stack moved
        self._offers: dict[Rewritten, list[Edit]] = {}

    def fit(self, start: Candidate, best: Candidate) -> Iterator[Candidate]:
        """The fastest step within the limit, given the `best` order alone."""
        budget, ordering = self.budget, self.ordering
        has_room = budget.fits(start)
        plain = ordering.faster(best if has_room else start, _OPENING_SHARE, UNLIMITED if has_room else 0)
        fast = self._for_time(plain, UNLIMITED)
        if budget.fits(best) and fast.time >= best.time * (1 - WORTHWHILE):
            return
        fast = fast if budget.fits(fast) else ordering.leaner(fast, _LEAN_SHARE, 0)
        own = self.fitted(fast)
        yield (best := min(best, own, key=budget.rank))
        is_dear = budget.fits(best) and best.time > fast.time * (1 + 2 * _NOTABLE)
        if is_dear and fast.nodes <= _LADDER_NODES[self.goal.effort]:
            yield (best := self.fitted(self._swapped(min([best, *self._on_ladder(fast)], key=budget.rank))))
        if least_bytes(budget.baseline) <= budget.limits.temporary_bytes:
            yield from map(self.fitted, self._other_starts(start, fast, best))

    def _swapped(self, fit: Candidate) -> Candidate:
        """Tries to do without each of the dearest rewrites, with others in its place."""
        tried = set[Place]()
        for _ in range(_MOST_SWAPS):
            changes = changes_of(fit.rewritten)
            places = {(changes[n].kind, changes[n].computation, changes[n].instruction): n for n in dearest_first(fit)}
            if (place := next((each for each in places if each not in tried), None)) is None:
                break
            tried.add(place)
            other = self._under(self.budget)
            other.banned = {*self.banned, place}
            if (found := resized(fit, {places[place]: 0})) and self.budget.fits(found := other._within_limit(found)):
                fit = min(fit, self._taken_back(found), key=self.budget.rank)
        return fit

    def _on_ladder(self, fast: Candidate) -> list[Candidate]:
        """The fits of a small step under a fixed ladder of limits, down to where they get far slower.

        Where a few arrays decide, what a search finds depends on luck. This way a looser limit has the luck of the
        tighter ones too.
        """
        budget, fits = self.budget, list[Candidate]()
        limits = (int(budget.baseline.agreed.temporary_bytes * _RUNG**step) for step in count())
        for limit in islice((each for each in limits if each <= budget.limits.temporary_bytes), _MOST_RUNGS):
            rung = self._under(Budget.of(budget.baseline, replace(self.goal, memory_limit=limit)))
            if not budget.fits(found := rung._within_limit(fast)):
                break
            fits.append(rung._taken_back(found))
            if fits[-1].time - fast.time > _FAR_SLOWER * (min(each.time for each in fits) - fast.time):
                break
        return [self._taken_back(min(fits, key=budget.rank))] if fits else []

    def _other_starts(self, start: Candidate, fast: Candidate, best: Candidate) -> Iterator[Candidate]:
        """Where a fit costs time, or none was found, the time may be better spent on the order.

        Microbatches may run one after the other, say. The least memory within that time is the last hope.
        """
        budget, fits = self.budget, self.budget.fits(best)
        if (fits and best.time <= fast.time * (1 + 2 * WORTHWHILE)) or self.ordering.runner.is_stopped:
            return
        lean = self.ordering.leaner(fast, _ROUND_SHARE, (best.time - fast.time) // 2 if fits else UNLIMITED)
        if lean.peak < fast.peak * (1 - 2 * _NOTABLE):
            yield lean
        if not fits or start.nodes <= _LADDER_NODES[self.goal.effort]:
            goal, deadline = replace(self.goal, minimize="memory"), best.time if fits else UNLIMITED
            found = self._under(replace(budget, goal=goal, deadline=deadline)).minimize(start)
            if budget.fits(found) or not fits:
                yield found

    def _under(self, budget: Budget) -> Rewriting:
        """Part of the same search, with another budget."""
        other = copy.copy(self)
        other.ordering, other.budget, other.goal = self.ordering.under(budget), budget, budget.goal
        return other

    def fitted(self, current: Candidate) -> Candidate:
        """Within the limit if it can be, and then in its fastest order with no rewrite that the limit does not need."""
        if not self.budget.fits(current := self._within_limit(current)):
            return current
        *_, fastest = self.ordering.speed_up(self._taken_back(current), _LAST_SHARE)
        return self._taken_back(fastest)

    def _within_limit(self, current: Candidate) -> Candidate:
        """Frees as many live bytes as XLA's allocation is over the limit, until it fits."""
        budget, ordering = self.budget, self.ordering
        for turn in range(_MOST_MISSES):
            if (excess := budget.excess(current)) <= 0 or ordering.runner.is_stopped:
                break
            # At first a little is left for the program's rounding. After each miss, more goes for XLA's packing.
            margin = WORTHWHILE * (current.peak * 2**turn if turn else -excess)
            guide = max(int(current.peak - excess - margin), 0)
            found = self._settled(self._lowered_to(current, guide), guide)
            is_stuck = found is current or found.peak > max(guide, current.peak * (1 - _NOTABLE)) * (1 + WORTHWHILE)
            current = min(found, current, key=budget.rank) if is_stuck else found
            if is_stuck:
                break
        if not budget.fits(current) and current.rewritten.has_rewrites:
            return ordering.smallest(current, UNLIMITED, _OPENING_SHARE, stops_at_fit=True)
        return current

    def _lowered_to(self, current: Candidate, guide: int) -> Candidate:
        """At the least cost in time. Where the order falls short of the forecast, it may pay as much for each byte."""
        if (found := self._grown(current, guide)) is not current:
            return found
        proposal = self._propose(current, Allowance(live_limit=guide), self._edits(current))
        found = proposal.carried_out()
        if proposal.stage.candidates and (found := self._grown(found, guide)).peak > guide:
            proposal = self._propose(found, Allowance(live_limit=guide))
            found = proposal.carried_out()
        peak, added_time = proposal.choice.forecast
        if found.peak <= (enough := max(peak, guide)):
            return found
        time = max(added_time, 0) * (found.peak - enough) // max(proposal.candidate.peak - peak, 1)
        return self.ordering.leaner(found, _LEAN_SHARE, time, enough=enough)

    def _grown(self, current: Candidate, guide: int) -> Candidate:
        """Where a stack was taken in part, the program found no cheaper bytes than more of it."""
        more = with_more_parts(current.rewritten, current.peak - guide)
        found = resized(current, more) if more else None
        return found if found and found.peak < current.peak and self.budget.spare_host_bytes(found) >= 0 else current

    def _settled(self, found: Candidate, guide: int) -> Candidate:
        """In a faster order, and repacked where that mends a miss for next to no time."""
        found = self.ordering.faster(found, _ROUND_SHARE, guide)
        is_near = self.budget.excess(found) < 2 * _NOTABLE * found.peak or is_small(found)
        return (
            self.ordering.repacked(found, int(found.time * (1 + _LEAST_TIME_GAIN)), _ROUND_SHARE) if is_near else found
        )

    def _taken_back(self, fit: Candidate) -> Candidate:
        """Without the rewrites that the limit does not need. Where XLA then packs worse, fewer of them go."""
        share = 1.0
        for _ in range(_MOST_TAKE_BACKS):
            guide = min(fit.peak + int(self.budget.headroom(fit) * share), UNLIMITED)
            parts = list(needless(fit, guide).items()) if fit.rewritten.rewrites else []
            if not parts or self.ordering.runner.is_stopped:
                break
            if found := resized(fit, dict(parts[: max(int(len(parts) * share), 1)])):
                found = min(self._settled(found, guide), found, key=self.budget.rank)
            if found and self.budget.rank(found) < self.budget.rank(fit):
                fit = found
            else:
                share /= 2
        return fit

    def minimize(self, start: Candidate) -> Candidate:
        """The least memory. Each round spends the time that is left, or as little as half after an overspent one."""
        budget, current = self.budget, self._with_time_gained(start, _OPENING_SHARE)
        current = self._for_time(self._leaner(current, budget.spare_time(current) // 10), current.peak)
        proposal = self._first_proposal(current)
        current, least_gain, held_back, link_share = proposal.candidate, WORTHWHILE, 0, 1.0
        rounds = _ROUNDS[self.goal.effort] // (2 if start.nodes > _LARGE_NODES else 1)
        edits, misses = self._edits(current), 0
        while not self.ordering.runner.is_stopped and proposal.choice.forecast.peak < current.peak * (1 - least_gain):
            found = self._in_time(proposal.carried_out(), current)
            if (late := min(budget.spare_time(current), 0) - budget.spare_time(found)) > 0:
                held_back += min(2 * late, (self._spendable(current) - held_back) // 2)
                misses, link_share = misses + 1, link_share * _CAUTION
            elif proposal.stage.candidates:
                current, held_back, link_share, edits = self._leaner(found), 0, 1.0, []
            elif found.peak < current.peak:
                is_worth_another = start.nodes <= _LARGE_NODES or held_back > 0  # that time is still unspent
                is_free = is_worth_another and rounds == 1 and found.peak < current.peak * (1 - _LARGE_GAIN)
                rounds, held_back, least_gain, edits = rounds - (not is_free), 0, _NOTABLE, []
                current = self._leaner(found)
            else:
                break
            if not rounds or misses > _MOST_MISSES // 2:
                break
            allowance = Allowance(max(self._spendable(current) - held_back, 0), link_share=link_share)
            proposal = self._propose(current, allowance, edits if misses < _MOST_MISSES // 2 else [])
        return self._finished(current) if current.rewritten.has_rewrites else current

    def _finished(self, current: Candidate) -> Candidate:
        """Without the rewrites that free nothing near the peak, in its smallest order."""
        budget, parts = self.budget, needless(current, int(current.peak * (1 - 4 * _NOTABLE)))
        if parts and (fewer := resized(current, parts)) and fewer.peak <= current.peak and not budget.is_late(fewer):
            current = fewer
        for on in (current.cautious, current.schedule):  # what costs no time on the first seldom does on the second
            deadline = min(on.time + max(budget.spare_time(current), 0), UNLIMITED)
            found = self.ordering.smallest(current, deadline, _OPENING_SHARE, stops_at_fit=False, on=on)
            if not budget.is_late(found):
                break
        return min(current, found, key=budget.rank)

    def _first_proposal(self, current: Candidate) -> Proposal:
        """The time may be better spent on the order. For that only the stated machine counts, as without rewrites."""
        lean = self.ordering.leaner(current, _ROUND_SHARE, max(self.budget.latest - current.time, 0))
        starts = [current, lean] if lean.peak <= current.peak * (1 - _LARGE_GAIN) else [current]
        proposals = (self._propose(each, Allowance(self._spendable(each)), self._edits(each)) for each in starts)
        return min(proposals, key=lambda each: each.choice.forecast.peak)

    def _spendable(self, current: Candidate) -> int:
        """A round that overspends is lost, whereas what it leaves over goes to the next."""
        spare = max(self.budget.spare_time(current), 0)
        return spare if spare == UNLIMITED else spare - spare // 12

    def _with_time_gained(self, current: Candidate, share: float, live_limit: int = 0) -> Candidate:
        """An order that hides the cautious machine's longer transfers mostly hides the stated one's too."""
        for on in (current.cautious, current.schedule):
            found = self.ordering.faster(current, share, live_limit, on)
            if self.budget.spare_time(found) >= self.budget.spare_time(current):
                current = found
                if not self.budget.is_late(found):
                    break
        return current

    def _in_time(self, found: Candidate, before: Candidate) -> Candidate:
        """If it is late, it gives back some of the memory that it has gained, which may be cheaper than a new round."""
        found = self._with_time_gained(found, _LEAN_SHARE)
        if not self.budget.is_late(found):
            return found
        return self._with_time_gained(found, _ROUND_SHARE, (3 * found.peak + before.peak) // 4)

    def _leaner(self, current: Candidate, spare_time: int = 0) -> Candidate:
        """On the cautious machine: the stated one would give up slack that only the overlap factors provide."""
        found = self.ordering.leaner(current, _LEAN_SHARE, max(spare_time, 0), current.cautious)
        before, after = map(self.budget.spare_time, (current, found))
        is_worthwhile = before - after <= spare_time or found.peak < current.peak * (1 - _NOTABLE)
        return found if is_worthwhile and after >= min(before, 0) else current

    def _for_time(self, current: Candidate, live_limit: int) -> Candidate:
        """The program can only guess what such rewrites gain, so they stay only if a search bears it out."""
        is_for_memory = self.goal.minimize == "memory"
        for kind in (each for each in KINDS.values() if each.is_for_time and not each.is_last):
            edits = self._found(kind, current)
            while edits and not self.ordering.runner.is_stopped:
                allowance = Allowance(self._spendable(current)) if is_for_memory else Allowance(live_limit=live_limit)
                proposal = self._propose(current, allowance, edits)
                peak, added_time = proposal.choice.forecast
                if -added_time <= _LEAST_TIME_GAIN * current.time and peak >= current.peak * (1 - _NOTABLE):
                    break
                found = proposal.carried_out()
                if is_for_memory:
                    found = self._leaner(self._with_time_gained(found, _OPENING_SHARE, live_limit))
                else:
                    found = self.ordering.faster(found, 2 * _OPENING_SHARE, live_limit)
                is_smaller = is_for_memory and found.peak < current.peak * (1 - _NOTABLE)
                if found.time < current.time * (1 - _LEAST_TIME_GAIN) or (
                    is_smaller and not self.budget.is_late(found)
                ):
                    current = found
                    break
                # Where much was hoped for, the more promising half may gain it.
                is_promising = -added_time > 5 * WORTHWHILE * current.time
                edits = proposal.by_gain()[: len(proposal.stage.candidates) // 2] if is_promising else []
        return current

    def with_less_work(self, fit: Candidate) -> Iterator[Candidate]:
        """In the same order, unless XLA then packs it worse."""
        fit = self.budget.baseline.opened if fit is self.budget.baseline.start else fit
        if edits := [edit for kind in KINDS.values() if kind.is_last for edit in self._found(kind, fit)]:
            proposal = self._propose(fit, Allowance(live_limit=UNLIMITED), edits)
            if -proposal.choice.forecast.added_time > _LEAST_TIME_GAIN * fit.time:
                found = proposal.carried_out()
                yield self.ordering.repacked(found, (found.time + fit.time) // 2, _ROUND_SHARE)

    def _edits(self, current: Candidate) -> list[Edit]:
        """Those that free memory."""
        if current.rewritten not in self._offers:
            kinds = (each for each in KINDS.values() if not each.is_for_time)
            self._offers[current.rewritten] = [edit for kind in kinds for edit in self._found(kind, current)]
        return self._offers[current.rewritten]

    def _found(self, kind: Kind, current: Candidate) -> list[Edit]:
        if kind.option not in self.goal.rewrite:
            return []
        edits, refusals = kind.find(current.rewritten.lowered.module, current.rewritten.lowered.target)
        self._note(refusals)
        return [each for each in edits if each.place not in self.banned]

    def _note(self, refusals: Sequence[Refusal]) -> None:
        self.refusals = {each[:3]: each for each in refusals} | self.refusals

    def _propose(self, current: Candidate, allowance: Allowance, edits: Sequence[Edit] = ()) -> Proposal:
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
