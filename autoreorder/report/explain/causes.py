"""Shares a wait among its causes, by asking which work could have run beside the transfer.

Work counts only while the transfer's stream is idle, and only for one wait. A kernel beside a collective is slowed, so
a unit of its work hides more than a unit of the wait, and saves less. This is an attribution, not a proof: the lower
bound is the proof, and what is blamed on the order would never save more than that allows.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from autoreorder.lowering.edges import Reason
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.problem import KERNEL, NETWORK, NONE, Problem, Slowdown
from autoreorder.model.simulator import Schedule
from autoreorder.model.vectors import Flags, Floats, Integers, positions
from autoreorder.report.explain.obstacles import FREE, Obstacles
from autoreorder.report.explain.stalls import Stall, calls_on_main_stream, main_clock

_NEGLIGIBLE_GAP = 0.02  # of a wait; a stream that pauses no longer than that is drawn as busy throughout


class Cause(StrEnum):
    ORDER = "poor order"
    MEMORY = "memory limit"
    GROUP = "scheduling group"
    EDGE = "control edge or hazard"
    SYNCHRONOUS = "kept synchronous"
    SATURATED = "network saturated"
    SCARCE = "too little work to hide all"
    DEPENDENT = "nothing independent to run"


class Share(NamedTuple):
    cause: Cause
    each_ns: float
    detail: str


@dataclass
class Headroom:
    """What the bounds still allow a step to gain, in nanoseconds."""

    within_limit: float
    unlimited: float


class _Work(NamedTuple):
    """The positions near a transfer, sorted by what keeps each from running beside it."""

    near: slice
    start_at: int
    obstacle: Integers
    free: Flags
    grouped: Flags
    scale: float  # the work that hides a unit of the transfer


def saved_share(slowdown: Slowdown) -> float:
    """How much of a wait the step gains when kernels hide it."""
    return max(slowdown.saving * slowdown.scale, 0.0)


class Diagnosis:
    """Of one problem. Arrays are by position in its order. Ask about the costliest wait first."""

    def __init__(self, source: SourceMap, asked: Problem, schedule: Schedule, room: int, reach: int) -> None:
        self.source, self.problem, self.schedule = source, schedule.problem, schedule
        self.asked = asked  # under the caution switches, which the input need not obey
        self.room, self.reach = room, reach
        arrays, order = self.problem.arrays, self.schedule.order
        self.position, self.obstacles = positions(order), Obstacles(source, order)
        self.clock, self.group = main_clock(self.schedule), arrays.group[order]
        self.allocated = arrays.allocated[order]
        self.freed = self.schedule.memory - np.append((self.schedule.memory - self.allocated)[1:], 0)
        self.kernel_ns = (arrays.duration * (arrays.role == KERNEL))[order]
        self.loops = calls_on_main_stream(self.problem)
        self.queues = [order[arrays.stream[order] == stream] for stream in range(arrays.stream_count)]
        self.busy_curves = [self._busy_curve(queue) for queue in self.queues]
        self.spare = [self._spare_work(stream) for stream in range(arrays.stream_count)]

    def shares(self, stall: Stall, headroom: Headroom) -> list[Share]:
        """They add up to the wait."""
        start, found = stall.start, list[Share]()
        node, work = self.problem.nodes[start], self._work_around(start)
        spare, saved = self.spare[node.stream], saved_share(node.slowdown) * stall.runs
        spare_before = spare[work.near].copy()

        def rest() -> float:
            return round(stall.each_ns - sum(share.each_ns for share in found), 6) if found else stall.each_ns

        def gain(cause: Cause, near: _Work, usable: Flags, most: float, wording: str) -> None:
            allowed = min(headroom.unlimited, headroom.within_limit) if cause is Cause.ORDER else headroom.unlimited
            ns, at = _claim(spare, near, usable, min(most, allowed / saved) if saved else 0.0)
            if ns:
                found.append(Share(cause, ns, wording.replace("WORK", self._name_at(at), 1)))
                headroom.unlimited -= ns * saved
                headroom.within_limit -= ns * saved if cause is Cause.ORDER else 0

        if start in self.loops:
            return [Share(Cause.SATURATED, rest(), "the loop needs the network, which is still in use")]
        if self.asked.nodes[start].blocks:
            ns, at = _claim(spare, work, work.free, rest())
            if ns:
                unless = " otherwise" if node.slowdown.pays else ", but both would slow down by more than that saves"
                found.append(Share(Cause.SYNCHRONOUS, ns, f"{self._name_at(at)} could run beside it{unless}"))
        gain(Cause.ORDER, work, work.free & self._fits(start, work), rest(), "WORK could run beside it")
        if rest() > 0 and (ahead := self._needless_queue(start, work)) != NONE:
            other, most = self._work_around(ahead), min(rest(), self.problem.nodes[ahead].duration)
            wording = f"WORK could run beside {self.source.instruction(ahead).name}, which it queues behind"
            gain(Cause.ORDER, other, other.free & self._fits(ahead, other), most, wording)
        gain(Cause.MEMORY, work, work.free, rest(), "WORK could run beside it with more memory")
        if (claimed := _claim(spare, work, work.grouped, rest()))[0]:
            found.append(Share(Cause.GROUP, claimed[0], self._group_detail(start, claimed[1])))
        if (claimed := _claim(spare, work, work.obstacle >= 0, rest()))[0]:
            reason, earlier, later = self.obstacles.edge(int(work.obstacle[claimed[1] - work.near.start]))
            cause = Cause.GROUP if reason is Reason.GROUP_ORDER else Cause.EDGE
            found.append(Share(cause, claimed[0], f"{reason} keeps {earlier} before {later}"))
        if rest() > 0 and (queued := self._queued(start, rest())):
            found.append(queued)
        if rest() > 0 and (scarce := self._wanted_elsewhere(start, work, spare_before - spare[work.near], rest())):
            found.append(scarce)
        if rest() > 0:
            found.append(Share(Cause.DEPENDENT, rest(), "the work left either feeds it or needs its result"))
        return found

    def _name_at(self, at: int) -> str:
        return self.source.instruction(int(self.schedule.order[at])).name

    def _done_at(self, start: int) -> int:
        node = self.problem.nodes[start]
        if node.partner != NONE:
            return int(self.position[node.partner])
        return int(self.position[start]) if node.blocks else len(self.position) - 1

    def _busy_curve(self, queue: Integers) -> tuple[Floats, Floats]:
        """Moments, and how long the stream has been busy by each."""
        begin, end = self.schedule.begin[queue], self.schedule.end[queue]
        total = np.cumsum(end - begin)
        moments, busy = np.column_stack((begin, end)).ravel(), np.column_stack((total - (end - begin), total)).ravel()
        return np.append(0.0, moments), np.append(0.0, busy)

    def _spare_work(self, stream: int) -> Floats:
        """The part of each position's work that hides nothing on this stream. No collective may span a loop's own."""
        is_work = self.kernel_ns > 0
        is_work[self.position[list(self.loops)]] |= stream != NETWORK
        idle = np.diff(self.clock - np.interp(self.clock, *self.busy_curves[stream]))
        return np.asarray(np.rint(idle) * is_work)

    def _work_around(self, start: int) -> _Work:
        start_at, done_at = int(self.position[start]), self._done_at(start)
        near = slice(max(start_at - self.reach, 0), min(done_at + self.reach + 1, len(self.position)))
        obstacle, group, own = self.obstacles.around(start_at, done_at, near), self.group[near], self.group[start_at]
        if own != NONE and own == self.group[done_at]:
            grouped = group != own
        elif self.problem.is_annotated:
            grouped = np.isin(group, group[(obstacle != FREE) & (group != NONE) & (group != own)])
        else:
            grouped = np.zeros(len(obstacle), np.bool_)
        is_free, scale = obstacle == FREE, self.problem.nodes[start].slowdown.scale
        return _Work(near, start_at, obstacle, is_free & ~grouped, is_free & grouped, scale)

    def _fits(self, start: int, work: _Work) -> Flags:
        """Whether memory lets the window be stretched over each position, or its work be brought into the window."""
        memory, near, start_at, done_at = self.schedule.memory, work.near, work.start_at, self._done_at(start)
        stretched = np.concatenate(
            (
                np.maximum.accumulate(memory[near.start : start_at][::-1])[::-1] + self.allocated[start_at],
                memory[start_at : done_at + 1],
                np.maximum.accumulate(memory[done_at + 1 : near.stop]) + self.freed[done_at],
            )
        )
        brought = memory[done_at] + self.allocated[near] + self.freed[near]
        return np.asarray(np.minimum(stretched, brought) <= self.room)

    def _needless_queue(self, start: int, work: _Work) -> int:
        """The transfer just ahead on the stream, if it delays this one and is itself wanted later."""
        queue = self.queues[self.problem.nodes[start].stream]
        earlier = queue[self.position[queue] < work.start_at]
        if not len(earlier) or self.schedule.begin[start] == self.clock[work.start_at]:
            return NONE
        ahead = int(earlier[-1])
        at = int(self.position[ahead]) - work.near.start
        return ahead if at >= 0 and work.free[at] and self._done_at(ahead) > self._done_at(start) else NONE

    def _group_detail(self, start: int, at: int) -> str:
        own, ids = self.group[self.position[start]], self.source.group_ids
        if own != NONE and own == self.group[self._done_at(start)]:
            return f"group {ids[own]} does not admit {self._name_at(at)}"
        return f"{self._name_at(at)} is bound to group {ids[self.group[at]]}"

    def _queued(self, start: int, most: float) -> Share | None:
        """For how long other transfers held the stream without a break, from its operands' being ready to its begin."""
        node, begin, end = self.problem.nodes[start], self.schedule.begin, self.schedule.end
        ready = max((self.clock[self.position[each] + 1] for each in node.predecessors), default=0)
        queue = self.queues[node.stream]
        since, held, longest = begin[start], 0.0, (0.0, NONE)
        for ahead in queue[self.position[queue] < self.position[start]][::-1].tolist():
            if since <= ready or held >= most or since - end[ahead] > _NEGLIGIBLE_GAP * most or ahead in self.loops:
                break
            own = float(max(end[ahead] - max(begin[ahead], ready), 0))
            since, held, longest = begin[ahead], held + own, max(longest, (own, ahead))
        if not held:
            return None
        name, stream = self.source.instruction(longest[1]).name, self.source.streams[node.stream]
        return Share(Cause.SATURATED, min(held, most), f"it follows {name}, which occupies its stream ({stream})")

    def _wanted_elsewhere(self, start: int, work: _Work, offered: Floats, most: float) -> Share | None:
        """Independent work that hides another transfer, or will have to. `offered` is what this wait got of each."""
        left = np.where(work.free, np.maximum(self.kernel_ns[work.near] - offered, 0), 0)
        left[work.start_at - work.near.start : self._done_at(start) - work.near.start] = 0
        if left.sum() < 1:
            return None
        at = int(left.argmax()) + work.near.start
        queue = self.queues[self.problem.nodes[start].stream]
        begin, end = self.schedule.begin[queue], self.schedule.end[queue]
        shared = np.where(queue == start, 0, np.minimum(end, self.clock[at + 1]) - np.maximum(begin, self.clock[at]))
        why = "then another transfer would wait"
        if 2 * shared.max() > self.clock[at + 1] - self.clock[at]:
            why = f"it already hides {self.source.instruction(int(queue[shared.argmax()])).name}"
        detail = f"{self._name_at(at)} could run beside it, but {why}"
        return Share(Cause.SCARCE, min(float(left.sum()) / work.scale, most), detail)


def _claim(spare: Floats, work: _Work, usable: Flags, wanted: float) -> tuple[float, int]:
    """Hides up to `wanted` with the nearest usable work. Returns how much, and the position that gave most."""
    found = np.flatnonzero(usable & (spare[work.near] > 0)) + work.near.start
    if wanted <= 0 or not len(found):
        return 0.0, NONE
    nearest = found[np.argsort(np.abs(found - work.start_at), kind="stable")]
    total = np.minimum(np.cumsum(spare[nearest]), wanted * work.scale)
    taken = np.diff(total, prepend=0)
    spare[nearest] -= taken
    return float(total[-1]) / work.scale, int(nearest[taken.argmax()])
