"""What XLA will allocate for a module, in the order that it has or in any orders of its lowered problems."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from autoreorder.allocation.assignment import Allocation, Footprint, allocate
from autoreorder.allocation.call_sites import CallSites, Slots
from autoreorder.allocation.clock import empty_windows, times
from autoreorder.allocation.rematerialization import counted_arrays
from autoreorder.allocation.rematerialization_count import CountedArrays, counted_peak
from autoreorder.allocation.rules import CHECKED_JAX_RELEASES, SHARE_DONATED, SHARE_NOTHING, SHARE_RESULTS, rules_of
from autoreorder.allocation.value_arrays import as_arrays, reusable_bytes, value_bytes
from autoreorder.allocation.values import Dataflow
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.lowering.apply import is_as_written, opened_windows, splits_in_place
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.problem import NONE, Flags, Order, identity
from autoreorder.target import Target

_KEPT_ALLOCATIONS = 8
_NEWEST_ONLY = (SHARE_DONATED, SHARE_NOTHING)


class ModuleAllocator:
    """With `agreed_workspaces`, autotuned workspaces have the size on which all hosts agree, not their real one."""

    def __init__(self, module: Module, target: Target, agreed_workspaces: bool, lowered: Lowered | None = None) -> None:
        slots = {source.computation.name: _slots(source) for source in lowered.sources} if lowered else None
        self._target, self.agreed_workspaces = target, agreed_workspaces
        self._has_older_rules = rules_of(target).is_before_0_12
        self._sites = sites = CallSites(module, slots)
        collectives = [each for _, each in sites.collectives]
        self._is_bare = np.array([not opcodes.is_start(each) for each in collectives], np.bool_)
        self._is_marked = np.array([opcodes.is_marked_sync(each) for each in collectives], np.bool_) & ~self._is_bare
        self._work = sites.work(self._is_marked)
        self._is_final = not target.passes_follow and self._has_passed_the_hook(module)
        flow = Dataflow(
            sites,
            folds_tuples=not (self._has_older_rules or self._is_final),
            is_in_place=splits_in_place(lowered or module),
            user_buffers=target.user_buffers,
        )
        self.reusable_bytes = reusable_bytes(flow, sites.sites[0])
        self.has_real_sizes = not agreed_workspaces or all(
            value_bytes(module, value, True) == value_bytes(module, value, False) for value in flow.values
        )
        self.values = as_arrays(flow, sites, agreed_workspaces, rules_of(target))

    def _has_passed_the_hook(self, module: Module) -> bool:
        """The hook sees a proto that may have barriers, and in which even a collective that hides nothing is a pair."""
        found = frozenset[str]().union(*(each.opcodes for each in self._sites.sequences))
        if module.origin is None or not found.isdisjoint(opcodes.COLLECTIVES) or "opt-barrier" in found:
            return "opt-barrier" not in found
        return not (self._is_closed_as_written & ~self._is_marked).any()

    @cached_property
    def _counted(self) -> CountedArrays:
        return counted_arrays(self._sites, self.agreed_workspaces, follows_async_aliasing=self._has_older_rules)

    def _written_orders(self) -> list[Order]:
        return [identity(len(each.instructions)) for each in self._sites.sequences]

    @cached_property
    def _is_closed_as_written(self) -> Flags:
        time = times(self._sites.frames, self._written_orders())
        return empty_windows(self._sites.pairs, self._work, time) | self._is_marked

    def as_written(self) -> Footprint:
        return self._allocation(self._written_orders(), self._is_bare).footprint

    def _allocation(self, orders: Sequence[Order], stays_bare: Flags) -> Allocation:
        """`orders` has the slots of each sequence. XLA makes a pair synchronous if its window holds no work."""
        time = times(self._sites.frames, orders)
        converted = stays_bare | self._is_marked | empty_windows(self._sites.pairs, self._work, time)
        if not self._is_final:
            may_start = self._target.rematerializes
            count = counted_peak(self._counted, self._sites.frames, time, converted) if may_start else 0
            found = allocate(self.values, time, converted)
            return replace(found, footprint=found.footprint._replace(counted_bytes=count))
        # A final module may be run as it is written, or its order be compiled again, as a plan is.
        converted &= self._is_bare | ~self._is_closed_as_written
        found = allocate(self.values, time, stays_bare)
        if (converted == stays_bare).all():
            return found
        return replace(found, most_bytes=max(found.most_bytes, allocate(self.values, time, converted).most_bytes))


class Allocator(ModuleAllocator):
    """For the search. It gives the figures of the module that `apply_orders` would make, without making it."""

    def __init__(self, lowered: Lowered, target: Target, agreed_workspaces: bool) -> None:
        self._lowered = lowered
        super().__init__(lowered.module, target, agreed_workspaces, lowered)
        self._unfolded: dict[int, tuple[Order, Order, set[str]]] = {}
        self._recent: dict[bytes, Allocation] = {}

    @property
    def real(self) -> Allocator:
        return self if self.has_real_sizes else Allocator(self._lowered, self._target, agreed_workspaces=False)

    def _written_orders(self) -> list[Order]:
        return [source.unfolded_input for source in self._lowered.sources]

    def footprint(self, orders: Sequence[Order]) -> Footprint:
        return self.allocation(orders).footprint

    def node_at(self, point: int) -> tuple[int, int]:
        """A problem's index and a node of it, which is NONE for a view or for an end of the sequence."""
        frame = self._sites.frames[bisect_right(self._sites.frames, point, key=lambda each: each.first_point) - 1]
        numbers, slot = self._lowered.sources[frame.sequence].folded_number, point - frame.first_point
        return frame.sequence, int(numbers[slot]) if slot < len(numbers) else NONE

    def allocation(self, orders: Sequence[Order]) -> Allocation:
        """The input and the result are each asked about several times, so the last few answers are kept."""
        key = np.concatenate(orders).tobytes()
        self._recent[key] = self._recent.pop(key) if key in self._recent else self._allocation_in(orders)
        if len(self._recent) > _KEPT_ALLOCATIONS:
            del self._recent[next(iter(self._recent))]
        return self._recent[key]

    def _allocation_in(self, orders: Sequence[Order]) -> Allocation:
        unfolded = [self._unfold(index, order) for index, order in enumerate(orders)]
        opened = {source.computation: names for source, (_, names) in zip(self._lowered.sources, unfolded, strict=True)}
        is_opened = np.array([each.name in opened[site.computation] for site, each in self._sites.collectives], bool)
        return self._allocation([slots for slots, _ in unfolded], self._is_bare & ~is_opened)

    def _unfold(self, index: int, order: Order) -> tuple[Order, set[str]]:
        """Candidates mostly differ in one sequence, so the last answer for each is kept."""
        if index not in self._unfolded or (self._unfolded[index][0] != order).any():
            problem, source = self._lowered.step[index], self._lowered.sources[index]
            slots = source.unfolded_input if is_as_written(problem, source, order) else source.unfold(order)
            self._unfolded[index] = order.copy(), slots, opened_windows(problem, source, order)
        return self._unfolded[index][1:]


def footprint_of(module: Module, target: Target, agreed_workspaces: bool = False) -> Footprint:
    return ModuleAllocator(module, target, agreed_workspaces).as_written()


def with_rules_of(module: Module, target: Target) -> Target:
    """With what a dump tells of its compile: by its flags, or else by the rules that give XLA's own figure."""
    target = replace(target, temp_buffer_mode=target.temp_buffer_mode or module.temp_buffer_mode)
    if target.jax_version or module.stated_temporary_bytes is None or target.temp_buffer_mode in _NEWEST_ONLY:
        return target
    modes = [target.temp_buffer_mode] if target.temp_buffer_mode else [SHARE_DONATED, SHARE_RESULTS, SHARE_NOTHING]
    guesses = [replace(target, temp_buffer_mode=mode) for mode in modes]
    if SHARE_RESULTS in modes:
        guesses.append(replace(target, temp_buffer_mode=SHARE_RESULTS, jax_version=CHECKED_JAX_RELEASES[0]))
    fitting = (each for each in guesses if footprint_of(module, each).temporary_bytes == module.stated_temporary_bytes)
    return next(fitting, target)


def _slots(source: SourceMap) -> Slots:
    nodes = [(source.instructions[node].name, node) for node in source.unfolded_input.tolist()]
    return Slots(first=dict(reversed(nodes)), last=dict(nodes))
