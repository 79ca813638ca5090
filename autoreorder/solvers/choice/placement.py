"""From the decisions that were taken to returns: who reads which copy, and where each transfer starts and is done."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from autoreorder.model.problem import NONE
from autoreorder.model.vectors import Integers, integers, zeros
from autoreorder.solvers.choice.decisions import Gap, Menu
from autoreorder.solvers.choice.menu import release
from autoreorder.solvers.choice.timeline import FROM_HOST, TO_HOST, Return


@dataclass(eq=False)
class _Placement:
    decision: int
    work: int
    position: int
    gap: Gap
    readers: list[tuple[int, int | _Placement]] = field(
        default_factory=list
    )  # an array, and a first position or a return
    start: int = NONE
    store: tuple[int, int] = (NONE, NONE)
    is_move: bool = False


_Need = tuple[int, int | _Placement]  # where an array is read, and by what


def place(menu: Menu, taken: Set[int], stalls: Sequence[int]) -> list[Return]:
    """`stalls` has the nanoseconds for each stage. The returns of one array are listed from first to last."""
    drafts = [draft for index in range(len(menu.checkpoints)) for draft in _useful(menu, index, taken, stalls)]
    number = {draft: at for at, draft in enumerate(drafts)}
    return [
        Return(
            draft.gap.timeline,
            draft.work,
            draft.position,
            draft.start,
            tuple((array, reader) for array, reader in draft.readers if isinstance(reader, int)),
            tuple((array, number[reader]) for array, reader in draft.readers if isinstance(reader, _Placement)),
            draft.store,
            draft.is_move,
        )
        for draft in drafts
    ]


def _useful(menu: Menu, index: int, taken: Set[int], stalls: Sequence[int]) -> list[_Placement]:
    """Without the offloads for which the link has no room after all: their load would follow their store at once."""
    drafts = _Placer(menu, index, taken, stalls).place()
    idle = {draft.decision for draft in drafts if draft.work == NONE and draft.start <= draft.store[1]}
    return _useful(menu, index, taken - idle, stalls) if idle else drafts


class _Placer:
    def __init__(self, menu: Menu, index: int, taken: Set[int], stalls: Sequence[int]) -> None:
        self.question, self.checkpoints, self.taken = menu.question, menu.checkpoints[index], taken
        self.timeline = self.checkpoints.timeline
        self.stalls = stalls[self.checkpoints.first : self.checkpoints.stop]
        self.gaps: dict[int, list[Gap]] = defaultdict(list)
        for gap in sorted((gap for gap in menu.gaps if gap.timeline == index), key=lambda gap: gap.begin):
            self.gaps[gap.array].append(gap)
        self.needs: list[list[_Need]] = [[(read.first, read.first) for read in a.reads] for a in self.timeline.arrays]

    def place(self) -> list[_Placement]:
        """Readers come before what they read, so that only what some reader takes is brought back."""
        arrays, drafts = self.timeline.arrays, list[_Placement]()
        latest_first = sorted(range(len(arrays)), key=lambda array: -arrays[array].made.last)
        for _, outputs in groupby(latest_first, key=lambda array: arrays[array].made):
            drafts += self.returns_of(list(outputs))
        offloads = [draft for draft in drafts if draft.work == NONE]
        self.time_stores(offloads)
        self.time_loads(offloads)
        return sorted(drafts, key=lambda draft: draft.position)

    def returns_of(self, outputs: list[int]) -> list[_Placement]:
        """Of all the results of one instruction."""
        drafts: dict[int, _Placement] = {}  # by decision
        for array in outputs:
            self.bring_back(array, drafts)
        clones = sorted((draft for draft in drafts.values() if draft.work != NONE), key=lambda draft: draft.position)
        if clones and not any(self.needs[array] for array in outputs):
            self.move(clones[0])
        for clone in clones:
            work = self.timeline.works[clone.work]
            clone.start = clone.position = min(clone.position, work.latest)
            if work.lead:
                clone.start = min(
                    max(self.timeline.start_of(clone.work, clone.position), clone.gap.begin), clone.position
                )
            for array in work.inputs:
                self.needs[array].append((clone.position, work.position if clone.is_move else clone))
        return list(drafts.values())

    def move(self, clone: _Placement) -> None:
        clone.is_move, work = True, self.timeline.works[clone.work]
        for array in work.inputs:
            self.needs[array].remove((work.position, work.position))

    def bring_back(self, array: int, drafts: dict[int, _Placement]) -> None:
        """Hands each read to the last return before it. Those of the original stay in `needs`."""
        for gap in reversed(self.gaps[array]):
            for absence in reversed(gap.absences):
                source = absence.load if absence.load in self.taken else absence.clone
                is_absent = (absence.is_absent.decision in self.taken) == absence.is_absent.is_taken
                begins = self.checkpoints.position(absence.stage - 1)
                later = [need for need in self.needs[array] if need[0] > begins]
                if not (is_absent and source in self.taken and later):
                    continue
                self.needs[array] = [need for need in self.needs[array] if need[0] <= begins]
                work = NONE if source == absence.load else self.timeline.arrays[array].work
                position = min(position for position, _ in later)
                if work != NONE:  # its inputs are there in this stage only
                    position = min(position, self.checkpoints.position(absence.stage))
                draft = drafts.setdefault(source, _Placement(source, work, position, gap))
                draft.position = min(draft.position, position)
                draft.readers += [(array, reader) for _, reader in later]
                if work == NONE:
                    self.needs[array].append((gap.begin - 1, draft))

    def stalled(self, direction: int) -> tuple[Integers, Integers]:
        """The link's idle clock at each position, before and after any stall that stands there."""
        positions, added = self.checkpoints.positions, zeros(len(self.timeline.clock))
        added[positions if direction == TO_HOST else np.concatenate(([0], positions[:-1] + 1))] = self.stalls
        after = self.timeline.idle[direction] + np.cumsum(added)
        return after - added, after

    def booked(self, direction: int, stalled: Integers) -> list[int]:
        """When, on a clock with the stalls, the transfers that the module already has take the link."""
        idle, booked = self.timeline.idle[direction], integers(self.timeline.booked[direction])
        at = np.searchsorted(idle, booked).clip(0, len(idle) - 1)
        return sorted((booked + (stalled - idle)[at]).tolist())

    def duration(self, offload: _Placement, direction: int) -> int:
        return self.question.links[direction].duration(self.timeline.arrays[offload.gap.array].size)

    def time_stores(self, offloads: list[_Placement]) -> None:
        """First come, first served."""
        before, after = self.stalled(TO_HOST)
        booked = self.booked(TO_HOST, before)
        idle, free = self.timeline.idle[TO_HOST].tolist(), 0
        for offload in sorted(offloads, key=lambda each: release(self.question, each.gap)):
            made = self.timeline.arrays[offload.gap.array].made.last + 1
            released = release(self.question, offload.gap)
            at = min(max(bisect_right(idle, released) - 1, made), offload.gap.begin)
            duration = self.duration(offload, TO_HOST)
            begin = _first_fit(booked, max(free, int(before[at])), duration)
            free = begin + duration
            start = min(max(int(np.searchsorted(before, begin, "right")) - 1, at), offload.position)
            latest = min(self.timeline.between_calls(offload.gap.begin)[1], offload.position)
            offload.store = min(start, latest), min(max(int(np.searchsorted(after, free)), start), latest)

    def time_loads(self, offloads: list[_Placement]) -> None:
        """From the end backwards, each as late as it can be."""
        before, after = self.stalled(FROM_HOST)
        taken_from, backwards = int(after[-1]), [-each for each in reversed(self.booked(FROM_HOST, after))]
        for offload in sorted(offloads, key=lambda each: -each.position):
            duration = self.duration(offload, FROM_HOST)
            taken_from = -_first_fit(backwards, -min(taken_from, int(after[offload.position])), duration) - duration
            start = int(np.searchsorted(before, taken_from, "right")) - 1
            earliest = max(self.timeline.between_calls(offload.position)[0], offload.store[1])
            offload.start = min(max(start, earliest), offload.position)


def _first_fit(booked: list[int], begin: int, duration: int) -> int:
    """A transfer cannot be interrupted, so it must end before the next that is booked."""
    at = bisect_right(booked, begin)
    while at < len(booked) and booked[at] < begin + duration:
        begin, at = booked[at], at + 1
    return begin
