"""Rounds of rewrites for the fastest step within the memory limit. What the limit does not need is taken back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from autoreorder.model.problem import UNLIMITED
from autoreorder.search.arrays import Place
from autoreorder.search.budget import NOISE, NOTABLE, WORTHWHILE, Budget
from autoreorder.search.candidate import Candidate
from autoreorder.search.fit_bounds import least_bytes
from autoreorder.search.minimizing import least_memory
from autoreorder.search.ordering import LEAN_SHARE, LONG_SHARE, OPENING_SHARE, ROUND_SHARE, Ordering, is_small
from autoreorder.search.proposal import Allowance
from autoreorder.search.rewriting import Rewriting
from autoreorder.search.take_back import changes_of, dearest_first, needless, resized, with_more_parts

_MOST_ROUNDS = 6  # each ends over the limit
_MOST_TAKE_BACKS = 3
# Where a few arrays decide, what a search finds depends on luck. So a small step's dear fit is tried in more ways.
_LUCKY_NODES = {"low": 100, "normal": 200, "high": 2000}
_RUNG, _MOST_RUNGS = 0.96, 5  # the ladder's limits are powers of this share of the input's allocation
_MOST_SWAPS = 4
_FAR_SLOWER = 2.5  # times the cost of the fastest fit


def fastest_fits(rewriting: Rewriting, start: Candidate, best: Candidate) -> Iterator[Candidate]:
    """`best` is what the order alone has reached."""
    budget, ordering = rewriting.budget, rewriting.ordering
    has_room = budget.fits(start)
    plain = ordering.faster(best if has_room else start, OPENING_SHARE, UNLIMITED if has_room else 0)
    fast = rewriting.with_more_overlap(plain, UNLIMITED)
    if budget.fits(best) and fast.time >= best.time * (1 - WORTHWHILE):
        return
    fast = fast if budget.fits(fast) else ordering.leaner(fast, ROUND_SHARE, int(fast.time * WORTHWHILE))
    yield (best := min(best, fitted(rewriting, fast), key=budget.rank))
    if least_bytes(budget.baseline) > budget.limits.temporary_bytes:
        return
    is_dear = not budget.fits(best) or best.time > fast.time * (1 + 2 * NOTABLE)
    tries_ladder = is_dear and fast.nodes <= _LUCKY_NODES[budget.goal.effort]
    if tries_ladder and budget.fits(lucky := min([best, *_on_ladder(rewriting, fast)], key=budget.rank)):
        yield (lucky := fitted(rewriting, _swapped(rewriting, lucky)))
        best = lucky if budget.fits(best) else best  # after a miss, the other starts get no deadline
    yield from (fitted(rewriting, each) for each in _other_starts(rewriting, start, fast, best))


def fitted(rewriting: Rewriting, current: Candidate) -> Candidate:
    """Within the limit if it can be, and then in its fastest order with no rewrite that the limit does not need."""
    ordering = rewriting.ordering
    if not rewriting.budget.fits(current := _within_limit(rewriting, current)):
        return current
    *_, fastest = ordering.speed_up(_taken_back(ordering, current, tries=1), LONG_SHARE)
    return _taken_back(ordering, fastest)


def _swapped(rewriting: Rewriting, fit: Candidate) -> Candidate:
    """Tries to do without each of the dearest rewrites, with others in its place."""
    budget, tried = rewriting.budget, set[Place]()
    for _ in range(_MOST_SWAPS):
        changes = changes_of(fit.rewritten)
        places = {(changes[n].kind, changes[n].computation, changes[n].instruction): n for n in dearest_first(fit)}
        if (place := next((each for each in places if each not in tried), None)) is None:
            break
        tried.add(place)
        without = resized(fit, {places[place]: 0})
        if without and budget.fits(found := _within_limit(rewriting.under(budget, [place]), without)):
            fit = min(fit, _taken_back(rewriting.ordering, found), key=budget.rank)
    return fit


def _on_ladder(rewriting: Rewriting, fast: Candidate) -> list[Candidate]:
    """Fits under a fixed ladder of limits, until they get far slower. So a looser limit has the tighter ones' luck."""
    budget, fits = rewriting.budget, list[Candidate]()
    limits = (int(budget.baseline.agreed.temporary_bytes * _RUNG**step) for step in count())
    for limit in islice((each for each in limits if each <= budget.limits.temporary_bytes), _MOST_RUNGS):
        rung = rewriting.under(Budget.of(budget.baseline, replace(budget.goal, memory_limit=limit)))
        if not budget.fits(found := _within_limit(rung, fast)):
            continue
        fits.append(_taken_back(rung.ordering, found))
        if fits[-1].time - fast.time > _FAR_SLOWER * (min(each.time for each in fits) - fast.time):
            break
    return [_taken_back(rewriting.ordering, min(fits, key=budget.rank))] if fits else []


def _other_starts(rewriting: Rewriting, start: Candidate, fast: Candidate, best: Candidate) -> Iterator[Candidate]:
    """Where a fit costs time, or none was found, the time may be better spent.

    On the order: microbatches may run one after the other, say. Or on rounds for the least memory, which take the
    cheap bytes first, whereas a round under a far limit pays any price for its last ones.
    """
    budget, fits, cost = rewriting.budget, rewriting.budget.fits(best), best.time - fast.time
    if (fits and cost <= 2 * WORTHWHILE * fast.time) or rewriting.ordering.is_stopped:
        return
    is_lucky, is_dear = start.nodes <= _LUCKY_NODES[budget.goal.effort], cost > 2 * NOTABLE * fast.time
    if is_lucky or not (fits and is_dear):
        lean = rewriting.ordering.leaner(fast, ROUND_SHARE, cost // 2 if fits else UNLIMITED)
        if fast.peak - lean.peak > max(2 * NOTABLE * fast.peak, budget.excess(fast) / 4 * fits):
            yield lean
    if is_lucky or is_dear or not fits:
        deadline = best.time - (0 if is_lucky else cost // 3) if fits else UNLIMITED
        goal = replace(budget.goal, minimize="memory")
        yield least_memory(rewriting.under(replace(budget, goal=goal, deadline=deadline)), start)


def _within_limit(rewriting: Rewriting, current: Candidate) -> Candidate:
    """Frees as many live bytes as XLA's allocation is over the limit, until it fits."""
    budget, ordering = rewriting.budget, rewriting.ordering
    for turn in range(_MOST_ROUNDS):
        if (excess := budget.excess(current)) <= 0 or ordering.is_stopped:
            break
        # At first a little is left for the program's rounding. After each miss, more goes for XLA's packing.
        margin = WORTHWHILE * (current.peak * 2**turn if turn else -excess)
        guide = max(int(current.peak - excess - margin), 0)
        found = _settled(ordering, _lowered_to(rewriting, current, guide), guide)
        if found is current or found.peak > max(guide, current.peak * (1 - NOTABLE)) * (1 + WORTHWHILE):
            current = min(found, current, key=budget.rank)
            break
        current = found
    if not budget.fits(current) and current.rewritten.has_rewrites:
        return ordering.smallest(current, UNLIMITED, OPENING_SHARE, stops_at_fit=True)
    return current


def _lowered_to(rewriting: Rewriting, current: Candidate, guide: int) -> Candidate:
    """At the least cost in time. Where the order falls short of the forecast, it may pay as much for each byte."""
    if (found := _grown(rewriting.budget, current, guide)) is not current:
        return found
    proposal = rewriting.propose(current, Allowance(live_limit=guide), rewriting.offered(current))
    found = proposal.carried_out()
    if proposal.stage.candidates and (found := _grown(rewriting.budget, found, guide)).peak > guide:
        proposal = rewriting.propose(found, Allowance(live_limit=guide))
        found = proposal.carried_out()
    peak, added_time = proposal.choice.forecast
    if found.peak <= (enough := max(peak, guide)):
        return found
    time = max(added_time, 0) * (found.peak - enough) // max(proposal.candidate.peak - peak, 1)
    return rewriting.ordering.leaner(found, LEAN_SHARE, time, enough=enough)


def _grown(budget: Budget, current: Candidate, guide: int) -> Candidate:
    """Where a stack was taken in part, the program found no cheaper bytes than more of it."""
    more = with_more_parts(current.rewritten, current.peak - guide)
    found = resized(current, more) if more else None
    return found if found and found.peak < current.peak and budget.spare_host_bytes(found) >= 0 else current


def _settled(ordering: Ordering, found: Candidate, guide: int) -> Candidate:
    """In a faster order, and repacked where that mends a miss for next to no time."""
    found = ordering.faster(found, ROUND_SHARE, guide)
    is_near = ordering.budget.excess(found) < 2 * NOTABLE * found.peak or is_small(found)
    return ordering.repacked(found, int(found.time * (1 + NOISE)), ROUND_SHARE) if is_near else found


def _taken_back(ordering: Ordering, fit: Candidate, tries: int = _MOST_TAKE_BACKS) -> Candidate:
    """Without the rewrites that the limit does not need. Where XLA then packs worse, fewer of them go."""
    budget, share = ordering.budget, 1.0
    for _ in range(tries):
        guide = min(fit.peak + int(budget.headroom(fit) * share), UNLIMITED)
        parts = list(needless(fit, guide).items()) if fit.rewritten.rewrites else []
        if not parts or ordering.is_stopped:
            break
        if found := resized(fit, dict(parts[: max(int(len(parts) * share), 1)])):
            found = min(faster := _settled(ordering, found, guide), found, key=budget.rank)
            if not budget.fits(found) and faster.time < fit.time * (1 - NOTABLE):  # it is worth a long repair
                found = ordering.repacked(faster, (faster.time + fit.time) // 2, LONG_SHARE)
        if found and budget.rank(found) < budget.rank(fit):
            fit = found
        else:
            share /= 2
    return fit
