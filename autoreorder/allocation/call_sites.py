"""Lays a module's sequences out on XLA's one clock: each has a frame for every place from which it is called."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autoreorder.allocation.clock import Frame, Pairs
from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.model.problem import NONE, Flags, Integers, integers

MAX_REPEATED_INSTRUCTIONS = 500_000  # XLA copies a computation for each of its callers
_TICKS = 2  # of a slot: what an async start wraps runs one tick before it
_NO_WORK = frozenset({"bitcast", "constant", "get-tuple-element", "parameter"})  # in a collective's window


class Slots(NamedTuple):
    """Of one sequence, by instruction. The two differ for a collective that may be split."""

    first: Mapping[str, int]
    last: Mapping[str, int]


@dataclass(eq=False)
class Site:
    computation: Computation
    first: dict[str, int]  # points, by instruction
    last: dict[str, int]
    beginning: int
    dones: dict[str, Instruction]  # by start
    callees: dict[str, list[Site]] = field(default_factory=dict)  # by caller
    pairs: dict[str, int] = field(default_factory=dict)  # by start, or by collective that may be split

    @property
    def end(self) -> int:
        return self.beginning + 1

    def finish(self, instruction: Instruction) -> int:
        """The point at which its work is over."""
        return self.last[self.dones.get(instruction.name, instruction).name]


class CallSites:
    """`sites` and `frames` run in step, callers first."""

    def __init__(self, module: Module, slots: Mapping[str, Slots] | None = None) -> None:
        self.module = module
        self.sequences = opcodes.sequences(module)
        self._index = {computation.name: index for index, computation in enumerate(self.sequences)}
        self._slots = slots or {each.name: _one_slot_each(each) for each in self.sequences}
        self._widths = self._measure()
        self.sites: list[Site] = []
        self.frames: list[Frame] = []
        self.collectives: list[tuple[Site, Instruction]] = []  # by pair
        self._add(module.entry, NONE, 0)
        for site in self.sites:
            self._add_callees(site)
            self._add_pairs(site)
        self.pairs = Pairs(
            integers([site.first[each.name] for site, each in self.collectives]),
            integers([site.finish(each) for site, each in self.collectives]),
        )

    def work(self, is_marked: Flags) -> Integers:
        """The points that keep a collective around them asynchronous. One that is marked synchronous is among them."""
        points = [
            site.last[each.name]
            for site in self.sites
            for each in site.computation.instructions
            if each.opcode not in _NO_WORK
        ]
        idle = {*self.pairs.start.tolist(), *self.pairs.done[~is_marked].tolist()}
        return integers([point for point in points if point not in idle])

    def _measure(self) -> dict[str, list[int]]:
        widths: dict[str, list[int]] = {}
        for computation in self.sequences:
            first, last = self._slots[computation.name]
            widths[computation.name] = own = [_TICKS] * (max(last.values()) + 1)
            for caller in computation.callers:
                own[first[caller.name]] += sum(
                    sum(widths[callee.name]) for callee in opcodes.sequences_run_by(self.module, caller)
                )
        if sum(widths[self.module.entry_name]) // _TICKS > sum(map(len, widths.values())) + MAX_REPEATED_INSTRUCTIONS:
            raise InputError(
                f"{self.module.source}: a copy of each computation for each of its callers would add more than the "
                f"limit of {MAX_REPEATED_INSTRUCTIONS:,} instructions"
            )
        return widths

    def _add(self, computation: Computation, caller: int, lead: int) -> Site:
        base = self.sites[-1].end + 1 if self.sites else 0
        widths = self._widths[computation.name]
        first, last = ({name: base + slot for name, slot in each.items()} for each in self._slots[computation.name])
        self.sites.append(Site(computation, first, last, base + len(widths), opcodes.dones_by_start(computation)))
        self.frames.append(Frame(self._index[computation.name], base, integers(widths), caller, lead))
        return self.sites[-1]

    def _add_callees(self, site: Site) -> None:
        for caller in site.computation.callers:
            callees = opcodes.sequences_run_by(self.module, caller)
            lead = sum(sum(self._widths[callee.name]) for callee in callees)
            for callee in callees:
                site.callees.setdefault(caller.name, []).append(self._add(callee, site.first[caller.name], lead))
                lead -= sum(self._widths[callee.name])

    def _add_pairs(self, site: Site) -> None:
        for each in site.computation.instructions:
            is_pair = each.name in site.dones and opcodes.kind(self.module, each) in opcodes.COLLECTIVES
            if is_pair or site.first[each.name] != site.last[each.name]:
                site.pairs[each.name] = len(self.collectives)
                self.collectives.append((site, each))


def _one_slot_each(computation: Computation) -> Slots:
    numbers = {each.name: number for number, each in enumerate(computation.instructions)}
    return Slots(numbers, numbers)
