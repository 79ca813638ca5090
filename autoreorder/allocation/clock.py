"""XLA's one clock for a whole module, on which a callee runs just before its caller (`hlo_live_range.cc`).

A slot is an instruction, or a half of a collective that may be split. A point is a time that moves with the orders.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import Flow, flow_of
from autoreorder.hlo.module import Computation, Module
from autoreorder.model.problem import NONE, Order
from autoreorder.model.vectors import Flags, Integers, identity, integers

MAX_REPEATED_INSTRUCTIONS = 500_000  # XLA copies a computation for each of its callers
_TICKS = 2  # of a slot: what an async start wraps may run one tick before it
_NO_WORK = frozenset({"bitcast", "constant", "get-tuple-element", "parameter"})  # in a collective's window

Slots = tuple[
    Integers, Integers
]  # by position: the first and the last, which differ for a collective that may be split


@dataclass(eq=False)
class Site:
    """A sequence at one place from which it is called. Its points are its slots, its beginning and its end."""

    flow: Flow
    sequence: int
    base: int  # the number of its first instruction, among those of all sites
    first_point: int
    widths: Integers  # by slot: its own ticks, and those of all that it calls
    caller: int  # a point, or NONE
    lead: int  # the ticks from its beginning to its caller
    first: Integers  # by position: points
    last: Integers
    callees: dict[int, list[Site]] = field(default_factory=dict)  # by the position of their caller
    pairs: dict[int, int] = field(default_factory=dict)  # by that of a start, or of a collective that may be split

    @property
    def beginning(self) -> int:
        return self.first_point + len(self.widths)

    @property
    def end(self) -> int:
        return self.beginning + 1


class Clock:
    """`sites` has callers first. A pair is a collective that may be either synchronous or a start and a done."""

    def __init__(self, module: Module, slots: Mapping[str, Slots] | None = None) -> None:
        self.module, self.sequences = module, opcodes.sequences(module)
        self._index = {computation.name: index for index, computation in enumerate(self.sequences)}
        self._slots = slots or {each.name: (identity(len(each.instructions)),) * 2 for each in self.sequences}
        self._widths = self._measure()
        self.sites: list[Site] = []
        self._add(module.entry, NONE, 0)
        starts: list[int] = []
        for site in self.sites:
            self._add_callees(site)
            for at in self._collectives(site):
                site.pairs[at] = len(starts)
                starts.append(site.base + at)
        # By instruction. `finish` is the point at which its work is over.
        self.instructions = [each for site in self.sites for each in site.flow.instructions]
        self.first = np.concatenate([site.first for site in self.sites])
        self.last = np.concatenate([site.last for site in self.sites])
        self.done = np.concatenate([site.base + integers(site.flow.done) for site in self.sites])
        self.finish = self.last[self.done]
        self.pair = np.full(len(self.instructions), NONE)
        self.pair[starts] = identity(len(starts))
        # By pair.
        self.collectives = [self.instructions[start] for start in starts]
        self.opens, self.closes = self.first[starts], self.finish[starts]
        self.is_bare = np.array([not opcodes.is_start(each) for each in self.collectives], np.bool_)
        self.is_marked = np.array(list(map(opcodes.is_marked_sync, self.collectives)), np.bool_) & ~self.is_bare
        # What keeps a collective around it asynchronous. The done of one that is marked synchronous does.
        work = self.last[[each.opcode not in _NO_WORK for each in self.instructions]]
        self._work = work[np.isin(work, np.append(self.opens, self.closes[~self.is_marked]), invert=True)]

    def times(self, orders: Sequence[Order]) -> Integers:
        """By point. `orders` has the slots of each sequence."""
        found = np.empty(self.sites[-1].end + 1, np.int64)
        for site in self.sites:
            order = orders[site.sequence]
            beginning = 0 if site.caller == NONE else found[site.caller] - site.lead
            ends = beginning + np.cumsum(site.widths[order])
            found[site.first_point + order] = ends - 1
            found[site.beginning], found[site.end] = beginning, ends[-1]
        return found

    def is_closed(self, time: Integers) -> Flags:
        """By pair: whether XLA makes it synchronous, since it is marked so or its window holds no work."""
        worked = np.sort(time[self._work])
        is_empty = np.searchsorted(worked, time[self.opens], "right") == np.searchsorted(worked, time[self.closes])
        return np.asarray(is_empty | self.is_marked)

    def site_at(self, point: int) -> Site:
        return self.sites[bisect_right(self.sites, point, key=lambda each: each.first_point) - 1]

    def _callers(self, computation: Computation) -> list[tuple[int, list[Computation]]]:
        run = ((each, opcodes.sequences_run_by(self.module, each)) for each in computation.callers_but_fusions)
        return [(flow_of(computation).position[each.name], callees) for each, callees in run if callees]

    def _measure(self) -> dict[str, Integers]:
        widths: dict[str, Integers] = {}
        most = sum(int(last.max()) + 1 for _, last in self._slots.values()) + MAX_REPEATED_INSTRUCTIONS
        for computation in self.sequences:
            first, last = self._slots[computation.name]
            widths[computation.name] = own = np.full(last.max() + 1, _TICKS)
            for at, callees in self._callers(computation):
                own[first[at]] += sum(widths[callee.name].sum() for callee in callees)
            if own.sum() // _TICKS > most:
                raise InputError(
                    f"{self.module.source}: a copy of each computation for each of its callers would add more than "
                    f"the limit of {MAX_REPEATED_INSTRUCTIONS:,} instructions"
                )
        return widths

    def _add(self, computation: Computation, caller: int, lead: int) -> Site:
        base, point = (
            (self.sites[-1].base + len(self.sites[-1].first), self.sites[-1].end + 1) if self.sites else (0, 0)
        )
        name, (first, last) = computation.name, self._slots[computation.name]
        place = self._index[name], base, point, self._widths[name], caller, lead
        self.sites.append(Site(flow_of(computation), *place, point + first, point + last))
        return self.sites[-1]

    def _add_callees(self, site: Site) -> None:
        for at, callees in self._callers(site.flow.computation):
            lead = sum(int(self._widths[callee.name].sum()) for callee in callees)
            for callee in callees:
                site.callees.setdefault(at, []).append(self._add(callee, int(site.first[at]), lead))
                lead -= int(self._widths[callee.name].sum())

    def _collectives(self, site: Site) -> list[int]:
        flow = site.flow
        starts = np.flatnonzero(integers(flow.done) != identity(len(flow.done))).tolist()
        paired = (at for at in starts if opcodes.kind(self.module, flow.instructions[at]) in opcodes.COLLECTIVES)
        return sorted((*paired, *np.flatnonzero(site.first != site.last).tolist()))
