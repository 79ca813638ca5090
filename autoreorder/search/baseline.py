"""The input, lowered and priced. It serves every search that differs only in its goal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from autoreorder.allocation.allocator import footprint_of, with_rules_of
from autoreorder.allocation.assignment import Footprint, Limits
from autoreorder.allocation.device_memory import DeviceMemory, device_memory
from autoreorder.allocation.rules import AGREEMENT
from autoreorder.durations.profile import Profile
from autoreorder.figures import Figures
from autoreorder.hlo.loops import with_trip_counts
from autoreorder.hlo.module import Module, collector_paused
from autoreorder.lowering.lower import Lowered, lower
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.step import StepSchedule
from autoreorder.rewrites.async_pairs import wrap_stream_calls
from autoreorder.rewrites.barriers import lift_barriers, without_barriers
from autoreorder.rewrites.inlining import inline_calls
from autoreorder.rewrites.stages import Stage
from autoreorder.search.candidate import Candidate, Rewritten, figures_of
from autoreorder.target import Target


@dataclass(frozen=True, eq=False)
class Baseline:
    source: Module
    plain: Rewritten  # with its calls inlined and its streams wrapped, and no other change
    schedule: StepSchedule  # of `plain`, in the input's order
    figures: Figures  # of `source`, which inlining alone may improve on
    agreed: Footprint  # of `source`, by the workspace sizes that decisions go by

    @property
    def lowered(self) -> Lowered:
        return self.plain.lowered

    @property
    def target(self) -> Target:
        return self.lowered.target

    @cached_property
    def device(self) -> DeviceMemory:
        return device_memory(self.lowered.module, self.target)

    @cached_property
    def start(self) -> Candidate:
        """The legal order that is nearest to the input's."""
        return self.plain.in_orders(self.plain.legal_orders)

    @cached_property
    def opened(self) -> Candidate:
        """Where rewrites begin. `jax.checkpoint` passes what it saves through barriers, which hide who reads it."""
        if (module := without_barriers(self.lowered.module)) is self.lowered.module:
            return self.start
        opened = Rewritten(self.plain.lower(module), module, (Stage(),))
        return opened.in_orders(opened.legal_orders)

    @property
    def own_limits(self) -> Limits:
        """No more than the input. A collective that turns asynchronous may add its two tables of pointers."""
        own, less = self.agreed.temporary_bytes, self.target.correction_bytes
        tolerance = int(own * AGREEMENT) if self.target.passes_follow else UNLIMITED
        return Limits(own - less, windowless_bytes=own - self.agreed.window_bytes - less, tolerance_bytes=tolerance)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those of reading, pricing and lowering."""
        return *self.source.warnings, *self.lowered.warnings, *self.lowered.durations.warnings


@collector_paused()
def prepare(module: Module, target: Target, profile: Profile | None = None, as_written: bool = False) -> Baseline:
    """The input is taken with its groups and hints applied, unless `as_written`."""
    target = with_rules_of(module, target)
    counted = with_trip_counts(module, dict(target.trip_count), must_match=not target.passes_follow)
    opened = lift_barriers(counted) if target.lift_barriers else counted
    inlined = opened if target.keeps_forms else inline_calls(wrap_stream_calls(opened))
    lowered = lower(inlined, target, profile)
    plain = Rewritten(lowered, inlined)
    schedule = stated = lowered.as_written() if as_written else lowered.as_annotated()
    if inlined is not counted and (as_written or _has_same_orders(schedule, lowered.as_written())):
        if inlined is not opened:  # a call holds its operands and results throughout, and waits for the network
            stated = lower(wrap_stream_calls(opened), replace(target, ignore_groups=True), profile).as_written()
        given = counted if target.keeps_forms else wrap_stream_calls(counted)
        agreed = footprint_of(given, target, target.hosts_must_agree)
        real = agreed if plain.allocator.has_real_sizes else footprint_of(given, target)
    else:
        as_it_came = Candidate(plain, schedule)
        agreed, real = as_it_came.allocation.footprint, as_it_came.footprint
    found = Baseline(module, plain, schedule, figures_of(stated, real), agreed)
    has_groups = module.is_scheduled and target.phases_groups and any(each.group_ids for each in lowered.sources)
    if has_groups and found.own_limits.spare(found.start.allocation) < -target.correction_bytes:
        # The inner order that was given to the groups packs worse than the input does.
        return prepare(module, replace(target, phases_groups=False), profile, as_written)
    return found


def _has_same_orders(a: StepSchedule, b: StepSchedule) -> bool:
    return all((first == second).all() for first, second in zip(a.orders, b.orders, strict=True))
