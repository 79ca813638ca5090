"""Rounds of rewrites for the least memory within the deadline. Each spends the time that is left."""

from __future__ import annotations

from autoreorder.model.problem import UNLIMITED
from autoreorder.search.budget import NOTABLE, WORTHWHILE
from autoreorder.search.candidate import Candidate
from autoreorder.search.ordering import LEAN_SHARE, OPENING_SHARE, ROUND_SHARE, Ordering
from autoreorder.search.proposal import Allowance, Proposal
from autoreorder.search.rewriting import Rewriting
from autoreorder.search.take_back import needless, resized

_ROUNDS = {"low": 2, "normal": 4, "high": 8}  # of copies
_MOST_MISSES = 3  # rounds that end late
_LARGE_NODES = 5000  # there a round takes as long as a search for the order alone, so it needs time to spend
_RIVAL_GAIN = 0.15  # of the peak: an order that gains it rivals the rewrites
_CAUTION = 0.85  # of the link's rate, after a round whose transfers did not hide


def least_memory(rewriting: Rewriting, start: Candidate) -> Candidate:
    budget, ordering = rewriting.budget, rewriting.ordering
    current = ordering.cautiously_faster(start, OPENING_SHARE)
    current = ordering.cautiously_leaner(current, budget.spare_time(current) // 10)
    current = _after_rounds(rewriting, _first_proposal(rewriting, rewriting.with_more_overlap(current, current.peak)))
    return _finished(ordering, current) if current.rewritten.has_rewrites else current


def _first_proposal(rewriting: Rewriting, current: Candidate) -> Proposal:
    """The time may be better spent on the order. For that only the stated machine counts, as without rewrites."""
    budget = rewriting.budget
    lean = rewriting.ordering.leaner(current, ROUND_SHARE, max(budget.latest - current.time, 0))
    starts = [current, lean] if lean.peak <= current.peak * (1 - _RIVAL_GAIN) else [current]
    proposals = (rewriting.propose(each, Allowance(budget.spendable(each)), rewriting.offered(each)) for each in starts)
    return min(proposals, key=lambda each: each.choice.forecast.peak)


def _after_rounds(rewriting: Rewriting, proposal: Proposal) -> Candidate:
    """A round that ends late is tried again, with up to half of its time held back."""
    budget, ordering, current = rewriting.budget, rewriting.ordering, proposal.candidate
    rounds, misses, least_gain = _ROUNDS[budget.goal.effort], 0, WORTHWHILE
    while not ordering.is_stopped and proposal.choice.forecast.peak < current.peak * (1 - least_gain):
        found, tried = _in_time(ordering, proposal.carried_out(), current), proposal.allowance
        if (late := min(budget.spare_time(current), 0) - budget.spare_time(found)) > 0:
            if (misses := misses + 1) > _MOST_MISSES:
                break
            allowance = Allowance(max(tried.time - 2 * late, tried.time // 2), link_share=tried.link_share * _CAUTION)
            proposal = rewriting.propose(current, allowance, proposal.offered if misses < _MOST_MISSES else ())
            continue
        if not proposal.stage.candidates and found.peak >= current.peak:
            break
        before, current = current, ordering.cautiously_leaner(found)
        if not proposal.stage.candidates:  # after edits, the copies that were forecast with them are still to come
            rounds, least_gain = rounds - 1, NOTABLE
            is_idle = current.nodes > _LARGE_NODES and budget.spendable(current) < NOTABLE * current.time
            if not rounds or is_idle or current.peak > before.peak * (1 - NOTABLE):
                break
        proposal = rewriting.propose(current, Allowance(budget.spendable(current)))
    return current


def _in_time(ordering: Ordering, found: Candidate, before: Candidate) -> Candidate:
    """If it is late, it gives back some of the memory that it has gained, which may be cheaper than a new round."""
    found = ordering.cautiously_faster(found, LEAN_SHARE)
    if not ordering.budget.is_late(found):
        return found
    return ordering.cautiously_faster(found, ROUND_SHARE, (3 * found.peak + before.peak) // 4)


def _finished(ordering: Ordering, current: Candidate) -> Candidate:
    """Without the rewrites that free nothing near the peak, in its smallest order."""
    budget, parts = ordering.budget, needless(current, int(current.peak * (1 - 4 * NOTABLE)))
    if parts and (fewer := resized(current, parts)) and fewer.peak <= current.peak and not budget.is_late(fewer):
        current = fewer
    for on in (current.cautious, current.schedule):  # what costs no time on the first seldom does on the second
        deadline = min(on.time + max(budget.spare_time(current), 0), UNLIMITED)
        found = ordering.smallest(current, deadline, OPENING_SHARE, stops_at_fit=False, on=on)
        found = ordering.cautiously_faster(found, ROUND_SHARE) if budget.is_late(found) else found
        if not budget.is_late(found):
            break
    return min(current, found, key=budget.rank)
