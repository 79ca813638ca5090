"""The limits of one search in bytes and nanoseconds, worked out once. Nothing else ranks candidates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from autoreorder.allocation.assignment import Limits
from autoreorder.allocation.rematerialization import rematerialization_limit
from autoreorder.allocation.rules import AGREEMENT
from autoreorder.goal import HOST_WORTH, Goal
from autoreorder.model.problem import UNLIMITED
from autoreorder.search.baseline import Baseline
from autoreorder.search.candidate import Candidate

# Shares of the time or the memory.
NOISE = 0.0005  # two searches of one module differ by as much
WORTHWHILE = 0.002  # a smaller gain repays neither a rewrite nor another search
NOTABLE = 0.015  # a smaller gain does not repay another round of rewrites


@dataclass(frozen=True, eq=False)
class Budget:
    """It is the same on every host."""

    baseline: Baseline
    goal: Goal  # with nothing left open: it has neither `fit` nor `pool`
    stated_bytes: int  # the memory limit as the user knows it
    limits: Limits  # for a module with no rewrites
    rewritten_limits: Limits
    host_bytes: int
    deadline: int  # for a step that need not be slower to fit

    @classmethod
    def of(cls, baseline: Baseline, goal: Goal) -> Budget:
        goal, own = _settled(baseline, goal), baseline.agreed
        host = goal.host_memory_limit
        slowdown = (goal.max_slowdown or 0.0) if goal.minimize == "memory" else 0.0
        return cls(
            baseline,
            goal,
            _stated_bytes(baseline, goal),
            *_limits(baseline, goal),
            max(host, own.host_bytes) if isinstance(host, int) else UNLIMITED,
            _slower(baseline, slowdown),
        )

    def allowing(self, memory_ratio: float) -> Budget:
        """For a plan. With the input as its limit, it may take as much more as it was allowed when it was made."""
        if self.goal.memory_limit != "input" or self.stated_bytes == UNLIMITED:
            return self
        ratio = max(memory_ratio, 1 + AGREEMENT)
        plain, rewritten = (
            Limits(int(each.temporary_bytes * ratio), each.counted_bytes)
            for each in (self.limits, self.rewritten_limits)
        )
        return replace(self, stated_bytes=int(self.stated_bytes * ratio), limits=plain, rewritten_limits=rewritten)

    def limits_of(self, candidate: Candidate) -> Limits:
        return self.rewritten_limits if candidate.rewritten.has_rewrites else self.limits

    def excess(self, candidate: Candidate) -> int:
        """The bytes by which XLA's allocation is over the memory limit; at most 0 if it is within."""
        return self.limits_of(candidate).excess(candidate.allocation)

    def headroom(self, candidate: Candidate) -> int:
        return self.limits_of(candidate).headroom(candidate.allocation)

    def spare_host_bytes(self, candidate: Candidate) -> int:
        return (
            UNLIMITED if self.host_bytes == UNLIMITED else self.host_bytes - candidate.allocation.footprint.host_bytes
        )

    def fits(self, candidate: Candidate) -> bool:
        return self.excess(candidate) <= 0 <= self.spare_host_bytes(candidate)

    def costs_too_much(self, fit: Candidate) -> bool:
        """Whether it meets the memory limit only by being slower than the user allows."""
        slowdown, start = self.goal.max_slowdown, self.baseline.start
        return (
            slowdown is not None
            and self._is_input_over
            and fit.time > max(_slower(self.baseline, slowdown), start.time)
        )

    @property
    def _is_input_over(self) -> bool:
        return self.baseline.agreed.temporary_bytes > self.limits.temporary_bytes

    @cached_property
    def latest(self) -> int:
        """The deadline, unless the input itself breaks a rule whose mending makes it later."""
        return max(self.deadline, self.baseline.start.time)

    @cached_property
    def _cautious_latest(self) -> int:
        start = self.baseline.start
        return start.cautious.time * self.latest // max(start.time, 1)

    def spare_time(self, candidate: Candidate) -> int:
        """For rewrites, which must be in time on the stated machine and on the cautious one. Negative if it is late.

        On the cautious machine, they may be as late as the order alone already was.
        """
        if self.latest == UNLIMITED:
            return UNLIMITED
        cautious_latest = max(self._cautious_latest, candidate.rewritten.cautious_start)
        return min(self.latest - candidate.time, cautious_latest - candidate.cautious.time)

    def spendable(self, candidate: Candidate) -> int:
        """For a round of rewrites. One that overspends is lost, whereas what it leaves over goes to the next."""
        spare = max(self.spare_time(candidate), 0)
        return spare if spare == UNLIMITED else spare - spare // 12

    def is_late(self, candidate: Candidate) -> bool:
        is_cautious = self.goal.minimize == "memory" and candidate.rewritten.has_rewrites
        return self.spare_time(candidate) < 0 if is_cautious else candidate.time > self.latest

    def rank(self, candidate: Candidate) -> tuple[float, ...]:
        """Lower is better: the memory limits come first, then the deadline, then the goal."""
        over = max(-self.spare_host_bytes(candidate), 0), max(self.excess(candidate), 0)
        footprint, own = candidate.allocation.footprint, self.baseline.agreed
        # A step that fits as it is stays as it is, unless rewrites gain enough or only take work away.
        is_needless = any(each.cost_us for each in candidate.rewritten.rewrites) and not self._is_input_over
        limits = self.limits_of(candidate)  # which may forgive a few tables
        size = (limits.temporary_bytes - limits.spare(candidate.allocation)) * (1 + WORTHWHILE * is_needless)
        if self.goal.minimize == "memory" and not self.is_late(candidate):
            return *over, False, size, candidate.time
        offloaded = max(footprint.host_bytes - own.host_bytes, 0) if candidate.rewritten.has_rewrites else 0
        price = 1 + WORTHWHILE * is_needless + HOST_WORTH * offloaded / max(own.temporary_bytes, 1)
        return *over, True, candidate.time * price, len(candidate.rewritten.rewrites)

    def rank_unfit(self, candidate: Candidate) -> tuple[float, ...]:
        """Where nothing fits, no time is spent in vain: the deadline comes first."""
        return self.spare_host_bytes(candidate) < 0, self.is_late(candidate), *self.rank(candidate)


def _slower(baseline: Baseline, share: float) -> int:
    return round(min(UNLIMITED, baseline.figures.step_us * 1000 * (1 + share)))


def _settled(baseline: Baseline, goal: Goal) -> Goal:
    """A step that fits gets a better order and no more memory. One that does not is made to fit."""
    needed = baseline.agreed.temporary_bytes + baseline.target.correction_bytes
    if goal.memory_limit == "fit":
        goal = replace(goal, memory_limit="input" if baseline.device.fits(needed) else "device")
    if goal.host_memory_limit == "pool":
        goal = replace(goal, host_memory_limit=baseline.target.host_pool_bytes)
    is_within = goal.memory_limit == "input" or needed <= _stated_bytes(baseline, goal)
    return replace(goal, rewrite=()) if goal.rewrites_only_to_fit and is_within else goal


def _stated_bytes(baseline: Baseline, goal: Goal) -> int:
    """A module with no schedule has no allocation of its own."""
    if goal.memory_limit == "input":
        return baseline.figures.temporary_bytes if baseline.source.is_scheduled else UNLIMITED
    if goal.memory_limit == "device":
        return baseline.device.room_bytes
    return min(goal.memory_limit, UNLIMITED) if isinstance(goal.memory_limit, int) else UNLIMITED


def _limits(baseline: Baseline, goal: Goal) -> tuple[Limits, Limits]:
    """Without rewrites and with them. Where XLA's rematerialization is on, a result must not set it off."""
    stated, own, target = _stated_bytes(baseline, goal), baseline.agreed, baseline.target
    is_relative = goal.memory_limit == "input" and stated != UNLIMITED
    limits = baseline.own_limits if is_relative else Limits(stated - target.correction_bytes * (stated != UNLIMITED))
    if not target.rematerializes:
        return limits, limits
    limits = replace(limits, counted_bytes=rematerialization_limit(baseline.lowered.module, target))
    if (over := own.counted_bytes - limits.counted_bytes) <= 0:
        return limits, limits
    if is_relative:  # XLA would shed about as much from its own order
        limits = Limits(max(own.temporary_bytes - over, 0), limits.counted_bytes)
    is_asked = not is_relative and own.temporary_bytes > stated
    plain = replace(limits, may_be_slower=is_asked)
    # XLA counts host memory too, so no offload can stop it. A step that fits matters more than its prediction.
    is_for_memory = is_asked or goal.minimize == "memory" or not goal.rewrite  # the last is a plan
    return plain, Limits(limits.temporary_bytes) if is_for_memory else plain
