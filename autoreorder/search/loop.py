"""The search is one loop: propose, price, keep the better. The best candidate is then verified."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from autoreorder.allocation.assignment import Limits
from autoreorder.allocation.rules import AGREEMENT
from autoreorder.errors import NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.model.overlap import step_bound
from autoreorder.model.problem import Order
from autoreorder.rewrites.candidates import Refusal
from autoreorder.search.baseline import Baseline
from autoreorder.search.budget import Budget
from autoreorder.search.candidate import Candidate, Rewritten
from autoreorder.search.outcome import Outcome, Proven
from autoreorder.search.repacking import GAIN_PARTS, repack, usual_tries
from autoreorder.search.verification import culprits, verified

if TYPE_CHECKING:
    from autoreorder.search.ordering import Ordering
    from autoreorder.search.plans.plan import Plan
    from autoreorder.search.rewriting import Rewriting

_MOST_SEARCHES = 4  # each without the rewrites that the verifier has refused so far; the last without any


class _Best:
    def __init__(self, budget: Budget, first: Candidate) -> None:
        self.budget, self.found, self.in_time = budget, first, first

    def of(self, proposals: Iterable[Candidate]) -> tuple[Candidate, Candidate | None]:
        """What to hand on; and if that misses the limits, what came nearest to them."""
        budget = self.budget
        for each in proposals:
            # A search for time has broken its ties by hints and slack. For memory, a tie is no reason to change.
            self.found = min((each, self.found)[:: 1 if budget.goal.minimize == "time" else -1], key=budget.rank)
            self.in_time = min(each, self.in_time, key=budget.rank_unfit)
        is_met = budget.fits(self.found) and not budget.costs_too_much(self.found)
        return (self.found, None) if is_met else (self.in_time, self.found)


def search(
    baseline: Baseline,
    goal: Goal,
    warm_start: Sequence[Order] | None = None,
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
) -> Outcome:
    from autoreorder.search.ordering import Ordering  # a replay loads no solver
    from autoreorder.search.parking import parked
    from autoreorder.search.rewriting import Rewriting

    budget, unproven = Budget.of(baseline, goal), list[Refusal]()
    ordering = Ordering(budget, progress or (lambda _: None), stop or threading.Event())
    proposals = _for_memory if budget.goal.minimize == "memory" else _for_time
    for left in reversed(range(_MOST_SEARCHES)):
        rewriting, best = Rewriting(ordering, {each[:3] for each in unproven}), _Best(budget, baseline.start)
        may_rewrite = bool(budget.goal.rewrite and left)
        start = baseline.opened if may_rewrite else baseline.start
        if warm_start is not None and not may_rewrite:
            start = min(start, start.in_orders(warm_start), key=budget.rank)
        found, missed = best.of(proposals(start, best, ordering, rewriting if may_rewrite else None))
        if missed and may_rewrite and not ordering.is_stopped:
            found, missed = best.of(parked(missed, budget, rewriting.banned))
        if not missed and may_rewrite and not ordering.is_stopped:
            found, missed = best.of(rewriting.with_less_work(found))
        module, fault = verified(found, baseline.source, goal.rewrite)
        if not (fault and found.rewritten.stages):
            break
        unproven += culprits(found, budget, fault)
    if fault:
        raise NoLegalOrderError(f"{module.source}: the order fails the legality check: {fault}")
    refusals = sorted([*rewriting.refusals.values(), *unproven], key=lambda each: -each.size_bytes)
    bounds = _bounds(missed or found, missed is not None, ordering, rewriting)
    return Outcome(
        budget, found, module, missed, bounds, tuple(refusals), tuple(unproven), ordering.runner.stop.is_set()
    )


def _for_memory(start: Candidate, best: _Best, ordering: Ordering, rewriting: Rewriting | None) -> Iterator[Candidate]:
    """Rewrites have to beat the order alone, wherever that has a chance."""
    from autoreorder.search.fitting import fitted
    from autoreorder.search.minimizing import least_memory
    from autoreorder.search.ordering import LONG_SHARE, is_small

    if not rewriting:
        yield from ordering.shrink(start)
        return
    yield (smallest := least_memory(rewriting, start))
    if not best.found.rewritten.has_rewrites:
        yield from ordering.shrink(start if smallest.rewritten.has_rewrites else smallest)
    elif ordering.may_reach(start, best.found.allocation.most_bytes):
        yield from ordering.shrink(start, 1.0 if is_small(start) else LONG_SHARE)
    if not best.budget.fits(best.found) or best.budget.is_late(best.found):
        yield fitted(rewriting, smallest)


def _for_time(start: Candidate, best: _Best, ordering: Ordering, rewriting: Rewriting | None) -> Iterator[Candidate]:
    """Where rewrites may shed an excess, the order alone gets the rest of its effort only once it has beaten them."""
    from autoreorder.search.fitting import fastest_fits
    from autoreorder.search.ordering import LONG_SHARE, is_small

    budget, plain = best.budget, start
    share = LONG_SHARE if rewriting and not budget.fits(start) and not is_small(start) else 1.0
    if not budget.fits(start) and (not rewriting or ordering.may_reach(start, budget.limits.temporary_bytes)):
        plain = yield from ordering.shrink(start, share, at_any_cost=share == 1)
    if budget.fits(plain):
        plain = yield from ordering.speed_up(plain, share)
    if rewriting and not ordering.is_stopped:
        yield from fastest_fits(rewriting, start, plain)
    if share < 1 and best.found is plain and budget.fits(plain):
        yield from ordering.speed_up(plain, 1 - share)


def _bounds(found: Candidate, is_missed: bool, ordering: Ordering, rewriting: Rewriting) -> Proven:
    from autoreorder.search.fit_bounds import least_bytes, least_times

    budget, proofs = ordering.budget, ordering.proofs
    has_floor = is_missed or budget.goal.minimize == "memory"
    if is_missed and budget.goal.rewrite:
        return Proven(memory=least_bytes(budget.baseline))
    if found.rewritten.has_rewrites:
        times = least_times(budget.baseline, rewriting.effects, budget.rewritten_limits.temporary_bytes)
        return Proven(
            min(times[0], found.time), min(times[1], found.time), least_bytes(budget.baseline) if has_floor else None
        )
    unlimited = max((each.unlimited_bound for each in proofs), default=0) or step_bound(found.schedule.step)
    within = max([unlimited, *(each.lower_bound for each in proofs)])
    live = max((each.memory_floor or 0 for each in proofs), default=0)
    floor = (
        max(live - found.rewritten.allocator.reusable_bytes, found.allocation.values.floor_bytes) if has_floor else None
    )
    return Proven(min(within, found.time), min(unlimited, found.time), floor)


def replay(baseline: Baseline, goal: Goal, plan: Plan) -> Outcome:
    """The legal order that is closest to the plan's, repacked if this compile packs it worse. It proves no bound."""
    from autoreorder.search.plans.matching import planned_orders, planned_rewrites

    budget, rewritten = (
        Budget.of(baseline, replace(goal, max_slowdown=None)).allowing(plan.memory_ratio),
        baseline.plain,
    )
    if plan.stages:
        module, stages = planned_rewrites(plan, baseline.lowered.module, baseline.target)
        rewritten = Rewritten(rewritten.lower(module), rewritten.origin, stages)
    planned = rewritten.in_orders(planned_orders(plan, rewritten.lowered))
    found, missed = _Best(budget, planned).of(_repackings(planned, budget, plan))
    module, fault = verified(missed or found, baseline.source, goal.rewrite)
    if fault:
        raise NoLegalOrderError(f"{plan.source}: the plan's order is not legal here: {fault}")
    return Outcome(budget, missed or found, module, missed, plan_source=plan.source)


def _repackings(planned: Candidate, budget: Budget, plan: Plan) -> Iterator[Candidate]:
    """Each gives up more of the plan's gain. One that fits is mended at no cost: its user counts on the saving."""
    limits, baseline = budget.limits_of(planned), budget.baseline
    gain = max(int(baseline.schedule.time * max(plan.time_ratio, 1)) - planned.time, 0)
    if plan.stages and budget.fits(planned):
        promised = int(baseline.agreed.temporary_bytes * plan.memory_ratio * (1 + AGREEMENT))
        limits, gain = Limits(min(promised, limits.temporary_bytes), limits.counted_bytes), 0
    found, tries = planned, usual_tries(planned.schedule.step)
    for parts in (GAIN_PARTS, GAIN_PARTS // 2, 2):
        yield (found := repack(found, found.schedule, limits, planned.time + gain // parts, tries))
