"""Lists the decisions that are worth the program's time, and the clauses that tie them together.

An array is cut into absences wherever a clone may read it. A clone needs its inputs in its own stage, and each of
those may in turn be kept, loaded or computed again. So chains, and clones that read what was offloaded, need no
decisions of their own.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autoreorder.model.problem import NONE, UNLIMITED
from autoreorder.solvers.choice.checkpoints import Checkpoints
from autoreorder.solvers.choice.decisions import (
    IN_TRANSIT,
    MEMORY,
    QUEUED,
    Absence,
    Change,
    Decision,
    Gap,
    Literal,
    Menu,
)
from autoreorder.solvers.choice.timeline import FROM_HOST, TO_HOST, Question, Switch, Timeline

_LONGEST_CHAIN = 4  # enough for a norm, a GEMM and an activation
_LOWEST_SHARE = 0.2  # of the peak: no choice brings it further down, so lower checkpoints do not matter


class Breadth(NamedTuple):
    """The most of each that the program holds."""

    checkpoints: int  # for each timeline
    gaps: int
    clones: int


def build_menu(question: Question, breadth: Breadth) -> Menu:
    checkpoints: list[Checkpoints] = []
    for timeline in question.timelines:
        checkpoints.append(Checkpoints(timeline, checkpoints[-1].stop if checkpoints else 0, breadth.checkpoints))
    return _Builder(Menu(question, checkpoints), breadth).build()


def release(question: Question, gap: Gap) -> int:
    """When its store begins at the earliest, on the link's idle clock: no sooner than it must, to be done in time."""
    timeline = question.timelines[gap.timeline]
    array, idle = timeline.arrays[gap.array], timeline.idle[TO_HOST]
    return int(max(idle[array.made.last + 1], idle[gap.begin] - question.links[TO_HOST].duration(array.size)))


class _Builder:
    def __init__(self, menu: Menu, breadth: Breadth) -> None:
        self.menu, self.question, self.breadth = menu, menu.question, breadth
        self.gaps: dict[tuple[int, int], list[Gap]] = {}  # by timeline and array
        self.clones: dict[tuple[int, int, int], int] = {}  # by timeline, work and stage: the decision
        self.outputs: dict[tuple[int, int], list[int]] = {}
        for index, timeline in enumerate(self.question.timelines):
            for number, array in enumerate(timeline.arrays):
                self.outputs.setdefault((index, array.work), []).append(number)

    def build(self) -> Menu:
        for switch in self.question.switches:
            self.add_switch(switch)
        for number, switch in enumerate(self.question.switches):
            self.menu.clauses += [(Literal(number, False), Literal(rival, False)) for rival in switch.rivals]
            if switch.parts > 1:
                self.count_parts(number, switch.parts)
        ranked = self.ranked_gaps()[: self.breadth.gaps]
        for _, gap in ranked:
            self.gaps.setdefault((gap.timeline, gap.array), []).append(gap)
        self.add_clones(ranked)
        for gap in (gap for gaps in self.gaps.values() for gap in gaps):
            self.add_absences(gap)
        self.require_inputs()
        self.exclude_arrays()
        return self.menu

    def add_switch(self, switch: Switch) -> None:
        changes = []
        for timeline, first, stop, size in switch.spans:
            stage = self.menu.checkpoints[timeline].stage
            changes.append(Change(MEMORY, stage(first), stage(stop), size))
        self.menu.add(Decision(tuple(changes), switch.time, switch.host_size, switch.traffic))

    def count_parts(self, number: int, parts: int) -> None:
        """The switch keeps only what it adds to memory. All else goes with each part."""
        changes, time, host_size, traffic, _, _ = self.menu.decisions[number]
        self.menu.decisions[number] = Decision(tuple(each for each in changes if each.size > 0))
        freed = tuple(each._replace(size=-(-each.size // parts)) for each in changes if each.size < 0)
        copies = tuple(each._replace(size=-(-each.size // parts)) for each in traffic)
        self.menu.counts[number] = self.menu.add(
            Decision(freed, time // parts, -(-host_size // parts), copies, most=parts)
        )

    def ranked_gaps(self) -> list[tuple[float, Gap]]:
        """By their bytes, times the share of the high points that they span."""
        found = []
        for index, weights in enumerate(_weights(self.menu)):
            checkpoints = self.menu.checkpoints[index]
            summed = [0.0, *np.cumsum(weights).tolist()]
            for gap in _gaps_between_reads(index, checkpoints):
                share = summed[gap.stop - checkpoints.first] - summed[gap.first - checkpoints.first]
                found.append((share * checkpoints.timeline.arrays[gap.array].size, gap))
        return sorted((each for each in found if each[0] > 0), key=lambda each: -each[0])

    def add_clones(self, ranked: list[tuple[float, Gap]]) -> None:
        """Those first whose whole chain frees the most for its time."""
        waiting: list[tuple[float, int, int, int, int, int, int, float]] = []

        def offer(gap: Gap, stage: int, worth: float, spent: int, length: int) -> None:
            timeline = self.question.timelines[gap.timeline]
            work = timeline.arrays[gap.array].work
            if work == NONE:
                return
            latest = min(
                timeline.works[work].latest, timeline.works[work].tied if self.is_move(gap, stage) else UNLIMITED
            )
            if latest <= self.menu.checkpoints[gap.timeline].position(stage - 1):
                return
            spent += self.clone_time(gap, stage)
            if spent <= self.question.spare_time and length <= _LONGEST_CHAIN:
                position = min(gap.needs[stage], latest)
                heapq.heappush(waiting, (spent / worth, length, gap.timeline, work, stage, position, spent, worth))

        for worth, gap in ranked:
            offer(gap, gap.stop, worth, 0, 1)
        while waiting and len(self.clones) < self.breadth.clones:
            _, length, index, work, stage, position, spent, worth = heapq.heappop(waiting)
            if (index, work, stage) in self.clones:
                continue
            timeline = self.question.timelines[index]
            cost = min(spent, timeline.works[work].cost * timeline.runs)
            self.clones[index, work, stage] = self.menu.add(
                Decision(self.in_flight(index, work, position), max(cost, 1))
            )
            for sibling in self.outputs[index, work]:
                if (own := self.gap_at(index, sibling, stage)) and own.end != NONE:
                    own.needs.setdefault(stage, position)
            for array in timeline.works[work].inputs:
                if needed := self.gap_at(index, array, stage) or self.new_tail(index, array, stage):
                    needed.needs[stage] = min(position, needed.needs.get(stage, position))
                    offer(needed, stage, worth, spent, length + 1)

    def in_flight(self, index: int, work: int, position: int) -> tuple[Change, ...]:
        """Asynchronous work holds its results from its start on."""
        timeline, stage = self.question.timelines[index], self.menu.checkpoints[index].stage
        size = sum(timeline.arrays[array].size for array in self.outputs[index, work])
        first = stage(timeline.start_of(work, position)) if timeline.works[work].lead else stage(position)
        return (Change(MEMORY, first, stage(position), size),) if first < stage(position) else ()

    def is_move(self, gap: Gap, stage: int) -> bool:
        """Work whose only result is first read in this stage just moves there."""
        array = self.question.timelines[gap.timeline].arrays[gap.array]
        is_first_read = stage == gap.stop and gap.end == array.reads[0].first if array.reads else False
        return is_first_read and len(self.outputs[gap.timeline, array.work]) == 1

    def clone_time(self, gap: Gap, stage: int) -> int:
        timeline = self.question.timelines[gap.timeline]
        work = timeline.works[timeline.arrays[gap.array].work]
        return 0 if self.is_move(gap, stage) and not work.lead else work.cost * timeline.runs

    def gap_at(self, timeline: int, array: int, stage: int) -> Gap | None:
        """The gap for which the array may be absent when the stage begins."""
        return next((gap for gap in self.gaps.get((timeline, array), ()) if gap.first < stage <= gap.stop), None)

    def new_tail(self, timeline: int, number: int, stage: int) -> Gap | None:
        checkpoints = self.menu.checkpoints[timeline]
        array = checkpoints.timeline.arrays[number]
        begin = max(read.last for read in (array.made, *array.reads)) + 1
        if stage <= checkpoints.stage(begin):
            return None
        tail = Gap(timeline, number, begin, NONE, checkpoints.stage(begin), checkpoints.stop)
        self.gaps.setdefault((timeline, number), []).append(tail)
        return tail

    def add_absences(self, gap: Gap) -> None:
        """Where nothing is decided, an array stays between its reads, and is gone after the last."""
        menu, array = self.menu, self.question.timelines[gap.timeline].arrays[gap.array]
        first, is_tail = gap.first, gap.end == NONE
        for stage in sorted(gap.needs):
            change = Change(MEMORY, first, stage, array.size if is_tail else -array.size)
            is_absent = Literal(menu.add(Decision((change,))), not is_tail)
            if gap.absences:  # it can stay only if it is there
                menu.clauses.append((*_is_there(gap.absences[-1]), is_absent))
            load = self.add_offload(gap, stage) if array.may_offload else NONE
            gap.absences.append(
                Absence(stage, is_absent, load, self.clones.get((gap.timeline, array.work, stage), NONE))
            )
            first = stage
        if not is_tail:
            menu.clauses.append(_is_there(gap.absences[-1]))
        menu.gaps.append(gap)

    def add_offload(self, gap: Gap, stage: int) -> int:
        """A store as the gap begins, and a load for this stage. Either may be waited for, to free memory sooner."""
        question, checkpoints = self.question, self.menu.checkpoints[gap.timeline]
        timeline, size = checkpoints.timeline, checkpoints.timeline.arrays[gap.array].size
        spanned = checkpoints.positions[gap.first - checkpoints.first : stage - checkpoints.first]
        released = release(question, gap)
        # By checkpoint: how much of each transfer's time is missing, if the array is to be absent there.
        missing = (
            released + question.links[TO_HOST].duration(size) - timeline.idle[TO_HOST][spanned],
            timeline.idle[FROM_HOST][spanned + 1] + question.links[FROM_HOST].duration(size),
        )
        missing[FROM_HOST][:] -= timeline.idle[FROM_HOST][gap.needs[stage]]
        least_wait = int((missing[TO_HOST].clip(0) + missing[FROM_HOST].clip(0)).min())
        if least_wait * timeline.runs > question.spare_time or size > question.spare_host_size:
            return NONE
        leaving, arriving = (int((each > 0).sum()) for each in missing)
        may_begin = int(np.searchsorted(timeline.idle[TO_HOST], released))
        queued = checkpoints.stage(min(max(may_begin, timeline.arrays[gap.array].made.last + 1), gap.begin))
        in_transit = (
            Change(IN_TRANSIT[TO_HOST], gap.first, gap.first + leaving, size),
            Change(IN_TRANSIT[FROM_HOST], stage - arriving, stage, size),
        )
        queues = Change(QUEUED[TO_HOST], queued, queued + 1, size), Change(QUEUED[FROM_HOST], stage - 1, stage, size)
        offload = self.menu.add(Decision((*queues, *in_transit), host_size=size))
        stalls = (gap.first, int(missing[TO_HOST][0])), (stage, int(missing[FROM_HOST][-1]))
        for change, stall in zip(in_transit, stalls, strict=True):
            if 0 < stall[1] * timeline.runs <= question.spare_time:
                wait = self.menu.add(Decision((change._replace(size=-size),), stall=stall))
                self.menu.clauses.append((Literal(offload), Literal(wait, False)))
        return offload

    def require_inputs(self) -> None:
        for (index, work, stage), clone in self.clones.items():
            for array in self.question.timelines[index].works[work].inputs:
                if gap := self.gap_at(index, array, stage):
                    absence = next(each for each in gap.absences if each.stage == stage)
                    self.menu.clauses.append((*_is_there(absence), Literal(clone, False)))

    def exclude_arrays(self) -> None:
        for number, switch in enumerate(self.question.switches):
            for gap in (gap for array in switch.excludes for gap in self.gaps.get(array, ()) if gap.end != NONE):
                self.menu.clauses += [(Literal(number, False), each.is_absent.negated()) for each in gap.absences]


def _is_there(absence: Absence) -> tuple[Literal, ...]:
    """In its stage, the array was never away, or is loaded, or is computed again."""
    return absence.is_absent.negated(), *(Literal(each) for each in (absence.load, absence.clone) if each != NONE)


def _gaps_between_reads(index: int, checkpoints: Checkpoints) -> Iterator[Gap]:
    for number, array in enumerate(checkpoints.timeline.arrays):
        begin = array.made.last + 1
        for read in array.reads if array.may_offload or array.work != NONE else ():
            first, stop = checkpoints.stage(begin), checkpoints.stage(read.first)
            if first < stop:
                yield Gap(index, number, begin, read.first, first, stop, {stop: read.first})
            begin = max(begin, read.last + 1)


def _weights(menu: Menu) -> list[NDArray[np.float64]]:
    """By timeline, how much each checkpoint matters. They add up to 1, or to 0 where memory never stands high."""
    timelines: tuple[Timeline, ...] = menu.question.timelines
    levels = []
    for timeline in timelines:
        levels.append(timeline.memory.copy())
        for position, callee in timeline.calls:
            levels[-1][position] = max(levels[-1][position], timeline.memory[position] + levels[callee].max())
    outside = [0] * len(timelines)
    for index, timeline in reversed(list(enumerate(timelines))):
        for position, callee in timeline.calls:
            outside[callee] = max(outside[callee], outside[index] + int(timeline.memory[position]))
    floor = max(menu.question.memory_limit or 0, _LOWEST_SHARE * int(levels[-1].max()))
    found = []
    for level, held, checkpoints in zip(levels, outside, menu.checkpoints, strict=True):
        above = (level + held - floor).clip(0).astype(np.float64)
        above[[position for position, _ in checkpoints.timeline.calls]] *= len(checkpoints.positions)
        found.append(above[checkpoints.positions] / max(above[checkpoints.positions].sum(), 1))
    return found
