"""What XLA will allocate for a module, in the order that it has or in any orders of its lowered problems."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from autoreorder.allocation.assignment import Allocation, Footprint, allocate
from autoreorder.allocation.clock import Clock
from autoreorder.allocation.dataflow import Dataflow
from autoreorder.allocation.rematerialization import Count
from autoreorder.allocation.rules import CHECKED_JAX_RELEASES, SHARE_DONATED, SHARE_NOTHING, SHARE_RESULTS, rules_of
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import NO_SUCH_FLAG, Module
from autoreorder.lowering.apply import is_as_written, opened_windows, splits_in_place
from autoreorder.lowering.lower import Lowered
from autoreorder.model.problem import NONE, Order
from autoreorder.model.vectors import Flags, Integers, identity
from autoreorder.target import Target

_KEPT_ALLOCATIONS = 8


class ModuleAllocator:
    """With `agreed_workspaces`, autotuned workspaces have the size on which all hosts agree, not their real one."""

    def __init__(self, module: Module, target: Target, agreed_workspaces: bool, lowered: Lowered | None = None) -> None:
        slots = {each.computation.name: (each.first, each.last) for each in lowered.sources} if lowered else None
        self._clock = clock = Clock(module, slots)
        written = [each.unfolded_input for each in lowered.sources] if lowered else None
        self._written_time = clock.times(written or [identity(len(each.instructions)) for each in clock.sequences])
        self._is_closed_as_written = clock.is_closed(self._written_time)
        self._is_final, rules = not target.passes_follow and self._has_passed_the_hook(module), rules_of(target)
        self._flow = Dataflow(clock, rules, self._is_final, splits_in_place(lowered or module), target.user_buffers)
        self._count = Count(clock, rules.is_before_0_12) if target.rematerializes and not self._is_final else None
        self.agreed_workspaces, self.values = (
            agreed_workspaces,
            self._flow.as_arrays(self._flow.sizes(agreed_workspaces)),
        )
        self._counted_sizes = self._count.sizes(agreed_workspaces) if self._count else self.values.size

    def _has_passed_the_hook(self, module: Module) -> bool:
        """The hook sees a proto that may have barriers, and in which even a collective that hides nothing is a pair."""
        found = frozenset[str]().union(*(each.opcodes for each in self._clock.sequences))
        if module.origin is None or not found.isdisjoint(opcodes.COLLECTIVES) or "opt-barrier" in found:
            return "opt-barrier" not in found
        return not (self._is_closed_as_written & ~self._clock.is_marked).any()

    @cached_property
    def reusable_bytes(self) -> int:
        return self._flow.reusable_bytes()

    def as_written(self) -> Footprint:
        return self._allocation(self._written_time, self._clock.is_bare).footprint

    def _allocation(self, time: Integers, stays_bare: Flags) -> Allocation:
        converted = stays_bare | self._clock.is_closed(time)
        if not self._is_final:
            count = self._count.peak(self._counted_sizes, time, converted) if self._count else 0
            found = allocate(self.values, time, converted)
            return replace(found, footprint=found.footprint._replace(counted_bytes=count))
        # A final module may be run as it is written, or its order be compiled again, as a plan is.
        converted &= self._clock.is_bare | ~self._is_closed_as_written
        found = allocate(self.values, time, stays_bare)
        if (converted == stays_bare).all():
            return found
        return replace(found, most_bytes=max(found.most_bytes, allocate(self.values, time, converted).most_bytes))


class Allocator(ModuleAllocator):
    """For the search. It gives the figures of the module that `apply_orders` would make, without making it."""

    def __init__(self, lowered: Lowered, target: Target, agreed_workspaces: bool) -> None:
        super().__init__(lowered.module, target, agreed_workspaces, lowered)
        self._lowered, self._recent = lowered, dict[bytes, Allocation]()

    @cached_property
    def real(self) -> Allocator:
        """With this host's own workspaces."""
        size = self._flow.sizes(False)[self._flow.kept] if self.agreed_workspaces else self.values.size
        if (size == self.values.size).all():
            return self
        real = copy(self)
        real.agreed_workspaces, real.values, real._recent = False, replace(self.values, size=size), {}
        real._counted_sizes = self._count.sizes(False) if self._count else size
        return real

    @property
    def has_real_sizes(self) -> bool:
        return self.real is self

    def footprint(self, orders: Sequence[Order]) -> Footprint:
        return self.allocation(orders).footprint

    def node_at(self, point: int) -> tuple[int, int]:
        """A problem's index and a node of it, which is NONE for a view or for an end of the sequence."""
        site = self._clock.site_at(point)
        numbers, slot = self._lowered.sources[site.sequence].folded_number, point - site.first_point
        return site.sequence, int(numbers[slot]) if slot < len(numbers) else NONE

    def allocation(self, orders: Sequence[Order]) -> Allocation:
        """The input and the result are each asked about several times, so the last few answers are kept."""
        key = np.concatenate(orders).tobytes()
        self._recent[key] = self._recent.pop(key) if key in self._recent else self._allocation_in(orders)
        if len(self._recent) > _KEPT_ALLOCATIONS:
            del self._recent[next(iter(self._recent))]
        return self._recent[key]

    def _allocation_in(self, orders: Sequence[Order]) -> Allocation:
        clock, slots, opened = self._clock, [], []
        for problem, source, order in zip(self._lowered.step, self._lowered.sources, orders, strict=True):
            slots.append(source.unfolded_input if is_as_written(problem, source, order) else source.unfold(order))
            opened.append(source.kept[opened_windows(problem, order)])
        points = np.concatenate([site.first_point + opened[site.sequence] for site in clock.sites])
        return self._allocation(clock.times(slots), clock.is_bare & np.isin(clock.opens, points, invert=True))


def footprint_of(module: Module, target: Target, agreed_workspaces: bool = False) -> Footprint:
    return ModuleAllocator(module, target, agreed_workspaces).as_written()


def with_rules_of(module: Module, target: Target) -> Target:
    """With what a dump tells of its compile: by its flags, or else by the rules that give XLA's own figure."""
    told = target.temp_buffer_mode or module.temp_buffer_mode
    if told and told != NO_SUCH_FLAG:
        return replace(target, temp_buffer_mode=told)
    if target.jax_version:
        return target
    older = [replace(target, jax_version=release) for release in CHECKED_JAX_RELEASES[-2::-1]]
    newest, *others = (replace(target, temp_buffer_mode=mode) for mode in (SHARE_DONATED, SHARE_RESULTS, SHARE_NOTHING))
    guesses, stated = older if told else [newest, *older, *others], module.stated_temporary_bytes
    fitting = (each for each in guesses if stated is not None and footprint_of(module, each).temporary_bytes == stated)
    return next(fitting, older[0] if told else target)
