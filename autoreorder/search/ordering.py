"""Proposes orders of one module: the smallest, and the fastest within the memory limit.

Live bytes guide the solvers, but the limit is on XLA's allocation. An order that breaks it is repacked, and failing
that the guide is lowered.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Generator
from dataclasses import replace

from autoreorder.goal import Objective
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.step import StepSchedule
from autoreorder.model.step_bounds import Bounds
from autoreorder.search.budget import NOISE, NOTABLE, WORTHWHILE, Budget
from autoreorder.search.candidate import Candidate
from autoreorder.search.repacking import GAIN_PARTS, repack, usual_tries
from autoreorder.solvers.effort import EFFORTS, SMALL_NODES
from autoreorder.solvers.request import Request, Solution
from autoreorder.solvers.solve import solve
from autoreorder.solvers.task import LaneRunner

Proposals = Generator[Candidate, None, Candidate]  # it ends with the one to go on from

# Shares of the effort, for the searches among rewrites. A whole search with rewrites spends about one and a half.
OPENING_SHARE, ROUND_SHARE, LEAN_SHARE, LONG_SHARE = 0.15, 0.1, 0.05, 0.3

_WELL_MEASURED = 0.9  # of the time, covered by a profile
_LATER_SHARE = 0.25  # of the effort, for each search after the first
_GUIDES = {"low": 2, "normal": 3, "high": 6}  # tried at most; a small step gets those of high effort
_HUGE_NODES = 15_000  # beyond it a repair gets too few tries to be worth the risk of a looser guide
_FULL_SHARE_NODES, _LEAST_SCALE = 2500, 0.04  # a smaller step gets work for time in proportion, but no less than this
_LAST_REPACKING = 1.5  # times the usual tries, where the smallest order is the result
_LEAST_SHIFT = 0.02  # of the guide; packing alone often moves the allocation by as much
_MOST_PACKING = 0.1  # of XLA's allocation, by which orders with the same live bytes can differ


def is_small(candidate: Candidate) -> bool:
    return candidate.nodes <= SMALL_NODES


class Ordering:
    """A `share` is one of the effort's work for one search."""

    def __init__(self, budget: Budget, progress: Callable[[float], None], stop: threading.Event) -> None:
        self.budget, self.goal, self._progress = budget, budget.goal, progress
        self.runner = LaneRunner(stop, budget.goal.time_limit)
        self.proofs: list[Solution] = []  # of the searches in a module with no rewrites
        self._spent = 0.0

    def under(self, budget: Budget) -> Ordering:
        """Part of the same search, with another budget."""
        other = copy.copy(self)
        other.budget, other.goal = budget, budget.goal
        return other

    @property
    def is_stopped(self) -> bool:
        return self.runner.is_stopped

    def faster(self, start: Candidate, share: float, live_limit: int, on: StepSchedule | None = None) -> Candidate:
        """A short search. `on` is `start` on another machine."""
        request = self._request(start, share, memory_limit=min(max(live_limit, start.peak), UNLIMITED), input_time=0)
        return start.in_orders(self._solve(on or start.schedule, "time", request).best.orders)

    def leaner(
        self, start: Candidate, share: float, spare_time: int, on: StepSchedule | None = None, enough: int = UNLIMITED
    ) -> Candidate:
        """A short search for the fewest live bytes, which stops at `enough` if that is given."""
        on = on or start.schedule
        request = self._request(start, share, enough, input_time=min(on.time + spare_time, UNLIMITED))
        return start.in_orders(self._solve(on, "memory", request).best.orders)

    def cautiously_faster(self, current: Candidate, share: float, live_limit: int = 0) -> Candidate:
        """An order that hides the cautious machine's longer transfers mostly hides the stated one's too."""
        for on in (current.cautious, current.schedule):
            found = self.faster(current, share, live_limit, on)
            if self.budget.spare_time(found) >= self.budget.spare_time(current):
                current = found
                if not self.budget.is_late(found):
                    break
        return current

    def cautiously_leaner(self, current: Candidate, spare_time: int = 0) -> Candidate:
        """The stated machine would give up slack that only the overlap factors provide."""
        found = self.leaner(current, LEAN_SHARE, max(spare_time, 0), current.cautious)
        before, after = map(self.budget.spare_time, (current, found))
        is_worthwhile = before - after <= spare_time or found.peak < current.peak * (1 - NOTABLE)
        return found if is_worthwhile and after >= min(before, 0) else current

    def may_reach(self, start: Candidate, allocated_bytes: int) -> bool:
        """Whether the order alone has a chance: the search for a limit that it cannot meet is the longest of all."""
        floor = Bounds(start.lending.step).peak(start.lending, lambda _index, _problem, floor: floor)
        return self.budget.baseline.agreed.temporary_bytes - start.peak + floor <= (1 + _MOST_PACKING) * allocated_bytes

    def shrink(self, start: Candidate, share: float = 1.0, at_any_cost: bool = True) -> Proposals:
        """Towards the least memory. The limit only says where to stop, so a looser one is met if a tighter one is."""
        budget, deadline = self.budget, max(self.budget.latest, start.time)
        is_goal = self.goal.minimize == "memory"
        yield (best := self.repacked(start, deadline, share / 8))
        if is_goal or not budget.fits(best):
            yield (found := self.smallest(start, deadline, share, stops_at_fit=not is_goal))
            best = min(best, found, key=budget.excess)
        if at_any_cost and not budget.fits(best) and budget.limits_of(best).may_be_slower and deadline != UNLIMITED:
            yield (found := self.smallest(best, UNLIMITED, share, stops_at_fit=True))
            best = min(best, found, key=budget.excess)
        return best

    def smallest(
        self, start: Candidate, deadline: int, share: float, stops_at_fit: bool, on: StepSchedule | None = None
    ) -> Candidate:
        """One search and one repacking. `deadline` is a time on the machine of `on`."""
        on = on or start.schedule
        solution = self._searched(start, "memory", start.peak, share, deadline, on)
        found = (
            start.in_orders(each.orders)
            for each in (solution.best, *self._stages(solution, share))
            if each.time <= deadline
        )
        best = min(found, key=lambda each: (self.budget.excess(each), each.time), default=start)
        share *= _LAST_REPACKING if self.goal.minimize == "memory" and not best.rewritten.has_rewrites else 1
        return self.repacked(best, deadline, share, stops_at_fit, on is not start.schedule)

    def speed_up(self, best: Candidate, share: float = 1.0) -> Proposals:
        """`best` fits. The guide starts as far above its live bytes as its allocation is under the limit."""
        budget, small = self.budget, is_small(best)
        guide, low, high = best.peak + budget.headroom(best), best.peak, UNLIMITED
        start, part, misses = best, share, list[Candidate]()
        for _ in range(_GUIDES["high" if small else self.goal.effort]):
            solution = self._searched(start, "time", guide, part, budget.deadline, start.schedule)
            raw = start.in_orders(solution.best.orders)
            found = self._repaired(raw if small or misses else self._or_greedy(raw, best, guide), best, share)
            if not budget.fits(found):
                misses.append(found)
            best = min(found, best, key=budget.rank) if budget.fits(found) else self._best_stage(solution, best, share)
            yield best
            hoped = solution.unlimited_bound if budget.fits(raw) else raw.time
            if self.is_stopped or hoped >= best.time * (1 - (NOISE if small else WORTHWHILE)):
                break
            shift = max(abs(budget.headroom(found)), int(_LEAST_SHIFT * raw.peak))
            if budget.fits(raw):
                low, guide = guide, self._loosened(raw, guide, shift, high)
            else:
                high = min(guide, raw.peak)
                guide = max(high - shift, (low + high) // 2 if low < high else 0)
            if guide == low:
                break
            start, part = (best if small else found), share * _LATER_SHARE
        # A lower guide can cost a whole buffer's overlap. Then the order that nearly fits is worth a longer repair.
        if faster := [each for each in misses if each.time < best.time * (1 - WORTHWHILE)]:
            nearest = min(faster, key=lambda each: (budget.excess(each), each.time))
            yield (best := min(best, self.repacked(nearest, (nearest.time + best.time) // 2, share), key=budget.rank))
        return best

    def repacked(
        self, start: Candidate, deadline: int, share: float, stops_at_fit: bool = True, is_cautious: bool = False
    ) -> Candidate:
        limits, on = self.budget.limits_of(start), start.cautious if is_cautious else start.schedule
        tries = self._tries(start.schedule, share)
        return repack(start, on, limits, deadline, tries, stops_at_fit, lambda: self.is_stopped)

    def _tries(self, schedule: StepSchedule, share: float) -> int:
        return max(int(usual_tries(schedule.step) * share * EFFORTS[self.goal.effort].work / EFFORTS["normal"].work), 4)

    def _repaired(self, found: Candidate, best: Candidate, share: float) -> Candidate:
        """For at most a tenth of the time that it gains on `best`; but a small step has too few orders for that.

        A large one gets only some of the tries, as a lower guide often costs no time.
        """
        gain, small = best.time - found.time, is_small(found)
        for allowance in (gain // GAIN_PARTS, gain - 1)[: 1 + small] if gain > 0 else ():
            before, found = found, self.repacked(found, found.time + allowance, share if small else share / 3)
            if not small and 0 < 2 * self.budget.excess(found) < self.budget.excess(before):  # it was on its way
                found = self.repacked(found, found.time + allowance // GAIN_PARTS, share)
        return found

    def _or_greedy(self, found: Candidate, best: Candidate, guide: int) -> Candidate:
        """An order that is as fast and stays nearer to `best`, which fits, is often easier to repair."""
        if self.budget.fits(found):
            return found
        request = replace(self._request(best, 0.0, min(guide, UNLIMITED)), is_final=False, is_greedy=True)
        greedy = best.in_orders(self._solve(best.schedule, "time", request).best.orders)
        is_as_fast = greedy.time - found.time <= (best.time - found.time) // 100
        return min(found, greedy, key=self.budget.excess) if is_as_fast else found

    def _loosened(self, fit: Candidate, guide: int, shift: int, high: int) -> int:
        """XLA may keep temporaries in results, so a search that is short of memory may try more than it was given."""
        if high != UNLIMITED:
            return (guide + high) // 2 if is_small(fit) else guide
        most, is_huge = self._most_live(fit), fit.nodes > _HUGE_NODES
        if guide >= most or guide > UNLIMITED // 2 or (is_huge and self.goal.effort != "high"):
            return guide
        if is_small(fit):
            return most
        in_results = max(fit.peak - fit.allocation.fullest_bytes, 0)
        most = min(most, self.budget.limits_of(fit).temporary_bytes + 2 * in_results, fit.peak + 2 * shift)
        is_short = fit.peak >= guide * (1 - _LEAST_SHIFT)
        return most if is_short and most > guide * (1 + WORTHWHILE) else guide

    def _stages(self, solution: Solution, share: float) -> list[StepSchedule]:
        """An order on the search's way may be nearly as good as its last, and pack better."""
        latest = solution.stages[-max(self._tries(solution.best, share) // 8, 2) : -1]
        return [solution.best.with_orders(dict(enumerate(orders))) for orders in latest]

    def _best_stage(self, solution: Solution, best: Candidate, share: float) -> Candidate:
        faster = sorted((e for e in self._stages(solution, share) if e.time < best.time), key=lambda each: each.time)
        return next(filter(self.budget.fits, (Candidate(best.rewritten, each) for each in faster)), best)

    def _most_live(self, candidate: Candidate) -> int:
        """No order with more live bytes is within the limit."""
        limit = self.budget.limits_of(candidate).temporary_bytes
        return min(limit + candidate.rewritten.allocator.reusable_bytes, UNLIMITED)

    def _searched(
        self, start: Candidate, objective: Objective, guide: int, share: float, deadline: int, on: StepSchedule
    ) -> Solution:
        """A full search, which also breaks ties and, in a module with no rewrites, proves its bounds."""
        request = self._request(start, share, UNLIMITED if guide > UNLIMITED // 2 else guide, deadline)
        request = replace(
            request, is_final=True, most_live_bytes=self._most_live(start), proves=not start.rewritten.has_rewrites
        )
        if request.proves and start.peak <= guide:  # ties are broken towards the input
            request = replace(request, start=start.rewritten.legal_orders, warm_start=start.schedule.orders)
        solution = self._solve(on, objective, request)
        self.proofs += [solution] * request.proves
        return solution

    def _request(self, start: Candidate, share: float, memory_limit: int = UNLIMITED, input_time: int = 0) -> Request:
        lowered = start.rewritten.lowered
        coverage = lowered.durations.coverage
        return Request(
            start.schedule.orders,
            input_time=input_time,
            memory_limit=memory_limit,
            instruction_count=sum(len(source.computation.instructions) for source in lowered.sources),
            is_measured=coverage is not None and coverage.profiled_time_share >= _WELL_MEASURED,
            share=share,
            is_final=False,
            proves=False,
        )

    def _solve(self, on: StepSchedule, objective: Objective, request: Request) -> Solution:
        seconds = self.runner.seconds and max(self.runner.seconds_left, 1e-3)
        goal, before = replace(self.goal, minimize=objective, time_limit=seconds), self._spent
        share, self._spent = request.share, before + request.share
        if not request.proves and goal.effort != "high":  # among rewrites, more tries pay better than longer ones
            scale = min(max(sum(map(len, on.step)) / _FULL_SHARE_NODES, _LEAST_SCALE), 1)
            goal = replace(goal, solver="local-search") if goal.solver == "auto" and not request.is_final else goal
            request = replace(request, share=share * scale) if objective == "time" else request
        usual = 1.5 if self.goal.rewrite else 1.0  # the shares of a whole search

        def tell(done: float) -> None:
            self._progress(min((before + done * share) / usual, 1.0))

        return solve(on.step, request, goal, tell, self.runner.stop)
