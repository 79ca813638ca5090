"""The memory promise: XLA's figures for the input, the limits that follow from them, and the word on a result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from autoreorder.allocation.allocator import Allocator, footprint_of
from autoreorder.allocation.assignment import Footprint, Limits
from autoreorder.allocation.device_memory import DeviceMemory, device_memory
from autoreorder.allocation.rematerialization import rematerialization_limit
from autoreorder.allocation.rules import AGREEMENT
from autoreorder.errors import NoLegalOrderError
from autoreorder.goal import Goal
from autoreorder.hlo.module import Module
from autoreorder.lowering.lower import Lowered
from autoreorder.model.problem import UNLIMITED, Order
from autoreorder.model.step import StepSchedule
from autoreorder.report.explain import memory_limit as messages
from autoreorder.report.explain.peak import find_peak
from autoreorder.report.explain.terms import Terms
from autoreorder.report.findings import Figures
from autoreorder.target import Target

if TYPE_CHECKING:
    from autoreorder.search.plans.plan import Plan


@dataclass(frozen=True, eq=False)
class Memory:
    """In the pass, decisions go by workspace sizes that all hosts agree on, and figures by this host's real ones."""

    lowered: Lowered
    allocator: Allocator  # of `lowered`, for decisions
    agreed_input: Footprint
    input: Footprint
    is_rewritten: bool = False

    @classmethod
    def of(cls, lowered: Lowered, given: Module | Sequence[Order]) -> Memory:
        """The input is a module, or `lowered` in these orders."""

        def footprint(allocator: Allocator) -> Footprint:
            if isinstance(given, Module):
                return footprint_of(given, lowered.target, allocator.agreed_workspaces)
            return allocator.footprint(given)

        allocator = Allocator(lowered, lowered.target, lowered.target.hosts_must_agree)
        agreed = footprint(allocator)
        return cls(lowered, allocator, agreed, agreed if allocator.has_real_sizes else footprint(allocator.real))

    def after(self, lowered: Lowered) -> Memory:
        """For the same input, once it has been rewritten."""
        if lowered is self.lowered:
            return self
        allocator = Allocator(lowered, self.target, self.target.hosts_must_agree)
        return replace(self, lowered=lowered, allocator=allocator, is_rewritten=True)

    @property
    def target(self) -> Target:
        return self.lowered.target

    def device(self) -> DeviceMemory:
        return device_memory(self.lowered.module, self.target)

    def settled(self, goal: Goal) -> Goal:
        """With all that depends on the input decided."""
        own = self.agreed_input.temporary_bytes
        if goal.memory_limit == "fit":
            goal = replace(goal, memory_limit="input" if self.device().fits(own) else "device")
        if goal.host_memory_limit == "pool":
            goal = replace(goal, host_memory_limit=self.target.host_pool_bytes)
        is_within = goal.memory_limit == "input" or own <= self.stated_limit(goal) - self.target.correction_bytes
        return replace(goal, rewrite=()) if goal.rewrites_only_to_fit and is_within else goal

    def stated_limit(self, goal: Goal) -> int:
        """In bytes. A module with no schedule has no allocation of its own."""
        if goal.memory_limit == "input":
            return self.input.temporary_bytes if self.lowered.module.is_scheduled else UNLIMITED
        if goal.memory_limit == "device":
            return self.device().room_bytes
        return min(goal.memory_limit, UNLIMITED) if isinstance(goal.memory_limit, int) else UNLIMITED

    def limits(self, goal: Goal) -> Limits:
        """What a search must keep. They are the same on every host."""
        limit, own = self.stated_limit(goal), self.agreed_input
        is_relative = goal.memory_limit == "input" and limit != UNLIMITED
        limits = Limits(limit if limit == UNLIMITED else limit - self.target.correction_bytes)
        if is_relative:
            # A collective that turns asynchronous gains two tables of pointers, which must not forbid its overlap.
            tolerance = int(own.temporary_bytes * AGREEMENT) if self.target.passes_follow else UNLIMITED
            windowless, less = own.temporary_bytes - own.window_bytes, self.target.correction_bytes
            limits = Limits(own.temporary_bytes - less, windowless_bytes=windowless - less, tolerance_bytes=tolerance)
        if not (self.target.rematerializes):
            return limits
        limits = replace(limits, counted_bytes=rematerialization_limit(self.lowered.module, self.target))
        over = own.counted_bytes - limits.counted_bytes
        if over > 0 and is_relative:  # XLA would shed about as much from its own order
            limits = Limits(max(own.temporary_bytes - over, 0), limits.counted_bytes)
        is_asked = not is_relative and own.temporary_bytes > limit
        is_for_memory = is_asked or goal.minimize == "memory" or not goal.rewrite  # the last is a plan
        if over > 0 and self.is_rewritten and is_for_memory:
            # XLA counts host memory too, so no offload can stop it. A step that fits matters more than its prediction.
            return Limits(limits.temporary_bytes)
        return replace(limits, may_be_slower=over <= 0 or is_asked)

    def rematerialization_warnings(self, source: Module, output: Footprint) -> Iterator[str]:
        if not (self.is_rewritten and self.target.rematerializes):
            return
        if output.counted_bytes > (limit := rematerialization_limit(self.lowered.module, self.target)):
            yield f"{source.source}: {messages.rematerialization_follows(output.counted_bytes, limit)}"

    def is_raised_by_groups(self) -> bool:
        """Whether the inner order that was given to scheduling groups packs worse than the input does."""
        if not (self.lowered.module.is_scheduled and any(source.group_ids for source in self.lowered.sources)):
            return False
        start = self.allocator.allocation(self.lowered.legal_orders())
        return self.limits(Goal()).spare(start) < 0

    def check(self, goal: Goal, best: StepSchedule, floor: int) -> None:
        """Raises unless `best` may be the result. The pass hands on the smallest order, though it misses its limit."""
        limits, found = self.limits(goal), self.allocator.allocation(best.orders)
        if limits.excess(found) <= 0:
            return
        if found.footprint.counted_bytes > limits.counted_bytes or not limits.may_be_slower:
            counted = max(self.agreed_input.counted_bytes, found.footprint.counted_bytes)
            raise NoLegalOrderError(
                f"{messages.rematerialization_starts(counted, limits.counted_bytes)}. No order was found that is as "
                f"fast and small enough to prevent that. {messages.REMATERIALIZATION_REMEDY}"
            )
        if self.target.passes_follow and goal.memory_limit != "input":
            return
        sentences = (
            f"{self.lowered.module.source}: {messages.limit_missed(limits.temporary_bytes, found.most_bytes)}",
            messages.device_arithmetic(self.device()) if goal.memory_limit == "device" else "",
            messages.verdict(limits.temporary_bytes, floor),
            messages.in_the_way(find_peak(self.lowered, best, Terms(self.lowered))),
        )
        raise NoLegalOrderError(". ".join(filter(None, sentences)), found.most_bytes, floor)

    def fit_plan(self, goal: Goal, planned: StepSchedule, input_time: int, plan: Plan) -> tuple[StepSchedule, int]:
        """The plan's order, repacked if this compile packs it worse than the plan's did; and the limit that it keeps.

        With the input as its limit, a plan may take as much more as it was allowed when it was made.
        """
        limits, stated = self.limits(goal), self.stated_limit(goal)
        if goal.memory_limit == "input":
            allowed = max(plan.memory_ratio, 1 + AGREEMENT)
            limits = Limits(int(limits.temporary_bytes * allowed), limits.counted_bytes)
            stated = int(stated * allowed)
        found, aim = self.allocator.allocation(planned.orders), limits
        if plan.stages and limits.excess(found) <= 0:  # its user counts on the saving, so mend what costs no time
            promised = int(self.agreed_input.temporary_bytes * plan.memory_ratio * (1 + AGREEMENT))
            aim, input_time = Limits(min(promised, limits.temporary_bytes), limits.counted_bytes), planned.time
        if aim.excess(found) > 0:
            from autoreorder.search.repacking import repack

            repacked = repack(planned, aim, self.allocator, input_time)
            if limits.excess(repacked.allocation) <= max(limits.excess(found), 0):
                planned, found = repacked
        counted = found.footprint.counted_bytes
        if counted > limits.counted_bytes:
            cause = messages.rematerialization_starts(counted, limits.counted_bytes)
            raise NoLegalOrderError(f"{plan.source}: with its order, {cause}. {messages.REMATERIALIZATION_REMEDY}")
        if limits.excess(found) > 0:
            raise NoLegalOrderError(
                f"{plan.source}: the plan's order needs {found.most_bytes:,} temporary bytes here; the limit is "
                f"{limits.temporary_bytes:,}",
                lowest_bytes=found.most_bytes,
            )
        return planned, stated

    def limit_kept(self, goal: Goal, orders: Sequence[Order]) -> int:
        """The limit to report. That of the input includes the few tables that the result has added."""
        limit = self.stated_limit(goal)
        if goal.memory_limit != "input" or limit == UNLIMITED:
            return limit
        return limit + max(self.allocator.footprint(orders).temporary_bytes - self.agreed_input.temporary_bytes, 0)

    def warnings(self, goal: Goal, source: Module, temporary_bytes: int, limit: int = UNLIMITED) -> Iterator[str]:
        """About an order of `source` that takes `temporary_bytes`."""
        if goal.memory_limit == "input" and temporary_bytes > limit * (1 + AGREEMENT):
            yield f"{source.source}: {messages.workspaces_differ(limit, temporary_bytes)}"
        elif goal.memory_limit != "input" and temporary_bytes > limit:
            yield f"{source.source}: {messages.limit_missed(limit, temporary_bytes)}, and is used"
        yield from messages.device_warnings(source, self.device(), temporary_bytes, goal)
        yield from messages.prediction_warnings(source, self.target, self.input.temporary_bytes)


def live_limit(limit: int, figures: Figures) -> int:
    """The limit in live bytes, in which explanations count: as far above this order's as it is above its allocation."""
    return limit if limit == UNLIMITED else max(limit + figures.live_bytes - figures.temporary_bytes, 0)
