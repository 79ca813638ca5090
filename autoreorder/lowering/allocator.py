"""What XLA will allocate for a module, in the order that it has or in any orders of its lowered problems."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.lowering.apply import is_as_written, opened_windows, splits_in_place
from autoreorder.lowering.call_sites import CallSites, Slots
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.rematerialization import counted_arrays
from autoreorder.lowering.source_map import SourceMap
from autoreorder.lowering.value_arrays import as_arrays
from autoreorder.lowering.values import Dataflow
from autoreorder.model.allocation import Footprint, allocate
from autoreorder.model.allocation_clock import empty_windows, times
from autoreorder.model.problem import Flags, Order, identity
from autoreorder.model.rematerialization import CountedArrays, counted_peak
from autoreorder.options import Options

# tests/compiler/test_allocation.py compares with the real compiler. Run it before adding a release.
CHECKED_JAX_RELEASES = ("0.11", "0.12")
_RELEASES_WITH_OLDER_RULES = ("0.10.", "0.11.")


class ModuleAllocator:
    """With `agreed_workspaces`, autotuned workspaces have the size on which all hosts agree, not their real one."""

    def __init__(
        self, module: Module, options: Options, agreed_workspaces: bool, slots: Mapping[str, Slots] | None = None
    ) -> None:
        self._options, self._agreed_workspaces = options, agreed_workspaces
        self._has_older_rules = options.jax_version.startswith(_RELEASES_WITH_OLDER_RULES)
        self._sites = sites = CallSites(module, slots)
        flow = Dataflow(sites, folds_tuples=not self._has_older_rules, is_in_place=splits_in_place(module))
        self.values = as_arrays(flow, sites, agreed_workspaces)
        collectives = [each for _, each in sites.collectives]
        self._is_bare = np.array([not opcodes.is_start(each) for each in collectives], np.bool_)
        self._is_final = not options.in_compiler and _has_passed_the_hook(module, sites)
        self._is_marked = np.array([opcodes.is_marked_sync(each) for each in collectives], np.bool_) & ~self._is_bare
        self._work = sites.work(self._is_marked)

    @cached_property
    def _counted(self) -> CountedArrays:
        return counted_arrays(self._sites, self._agreed_workspaces, follows_async_aliasing=self._has_older_rules)

    def _written_orders(self) -> list[Order]:
        return [identity(len(each.instructions)) for each in self._sites.sequences]

    @cached_property
    def _is_closed_as_written(self) -> Flags:
        time = times(self._sites.frames, self._written_orders())
        return empty_windows(self._sites.pairs, self._work, time) | self._is_marked

    def as_written(self) -> Footprint:
        return self._footprint(self._written_orders(), self._is_bare)

    def _footprint(self, orders: Sequence[Order], stays_bare: Flags) -> Footprint:
        """`orders` has the slots of each sequence. XLA makes a pair synchronous if its window holds no work."""
        time = times(self._sites.frames, orders)
        converted = stays_bare | self._is_marked | empty_windows(self._sites.pairs, self._work, time)
        if not self._is_final:
            may_start = self._options.in_compiler and self._options.rematerializes
            count = counted_peak(self._counted, self._sites.frames, time, converted) if may_start else 0
            return allocate(self.values, time, converted)._replace(counted_bytes=count)
        # A final module may be run as it is written, or be compiled again with its order. The larger figure holds.
        converted &= self._is_bare | ~self._is_closed_as_written
        forms = [stays_bare] if (converted == stays_bare).all() else [stays_bare, converted]
        return max(allocate(self.values, time, is_sync) for is_sync in forms)


class Allocator(ModuleAllocator):
    """For the search. It gives the figures of the module that `apply_orders` would make, without making it."""

    def __init__(self, lowered: Lowered, options: Options, agreed_workspaces: bool) -> None:
        slots = {source.computation.name: _slots(source) for source in lowered.sources}
        super().__init__(lowered.module, options, agreed_workspaces, slots)
        self._lowered = lowered
        self._unfolded: dict[int, tuple[Order, Order, set[str]]] = {}

    def _written_orders(self) -> list[Order]:
        return [source.unfolded_input for source in self._lowered.sources]

    def footprint(self, orders: Sequence[Order]) -> Footprint:
        unfolded = [self._unfold(index, order) for index, order in enumerate(orders)]
        opened = {source.computation: names for source, (_, names) in zip(self._lowered.sources, unfolded, strict=True)}
        is_opened = np.array([each.name in opened[site.computation] for site, each in self._sites.collectives], bool)
        return self._footprint([slots for slots, _ in unfolded], self._is_bare & ~is_opened)

    def _unfold(self, index: int, order: Order) -> tuple[Order, set[str]]:
        """Candidates mostly differ in one sequence, so the last answer for each is kept."""
        if index not in self._unfolded or (self._unfolded[index][0] != order).any():
            problem, source = self._lowered.step[index], self._lowered.sources[index]
            slots = source.unfolded_input if is_as_written(problem, source, order) else source.unfold(order)
            self._unfolded[index] = order.copy(), slots, opened_windows(problem, source, order)
        return self._unfolded[index][1:]


def footprint_of(module: Module, options: Options, agreed_workspaces: bool = False) -> Footprint:
    return ModuleAllocator(module, options, agreed_workspaces).as_written()


def is_checked_release(jax_version: str) -> bool:
    return jax_version.startswith(tuple(f"{release}." for release in CHECKED_JAX_RELEASES))


def _slots(source: SourceMap) -> Slots:
    nodes = [(source.instructions[node].name, node) for node in source.unfolded_input.tolist()]
    return Slots(first=dict(reversed(nodes)), last=dict(nodes))


def _has_passed_the_hook(module: Module, sites: CallSites) -> bool:
    """The hook sees a proto in which every collective is a pair. Barriers vanish after it."""
    found = frozenset[str]().union(*(each.opcodes for each in sites.sequences))
    return "opt-barrier" not in found and (module.origin is None or not found.isdisjoint(opcodes.COLLECTIVES))
