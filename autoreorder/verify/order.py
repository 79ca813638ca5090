"""The order of side effects and collectives, and which collectives are in flight together."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.scheduling_groups import group_id
from autoreorder.hlo.streams import Lane, Streams, annotation, inherited, is_host_transfer, may_overlap
from autoreorder.verify.opaque_calls import OpaqueCalls
from autoreorder.verify.pairing import Pairing
from autoreorder.verify.programs import Operation
from autoreorder.verify.rules import Rules
from autoreorder.verify.runs import Event, Execution

_TRANSFER_DONES = ("recv-done", "send-done")
_NEVER = 1 << 62


class _Moment(NamedTuple):
    """An operation's start, or its done."""

    event: Event
    is_end: bool

    @property
    def time(self) -> int:
        return self.event.operation.end if self.is_end else self.event.operation.begin

    @property
    def name(self) -> str:
        operation = self.event.operation
        return (operation.done if self.is_end and operation.done else operation.instruction).name


class _Window(NamedTuple):
    event: Event
    begin: int
    end: int
    lane: Lane | None  # None if it runs on the main stream


class OrderRules:
    """For two modules whose values are the same."""

    def __init__(self, before: Streams, after: Streams, rules: Rules) -> None:
        self.before, self.after, self.rules = before, after, rules
        self._opaque_calls = OpaqueCalls(before.module, rules)
        self._transfers = inherited(before.module, opcodes.POINT_TO_POINT, lambda each: not is_host_transfer(each))

    def faults(self, pairing: Pairing) -> Iterator[str]:
        yield from self._side_effects(pairing)
        yield from self._collective_order(pairing)
        yield from self._switches(pairing)
        yield from self._shared_time(pairing)
        yield from self._opaque_calls.faults(pairing)

    def _side_effects(self, pairing: Pairing) -> Iterator[str]:
        now = {pairing.original.get(event): event for event in pairing.after.observed}
        for earlier, later in self._effect_constraints(pairing.before):
            first, second = (_Moment(now.get(each.event, each.event), each.is_end) for each in (earlier, later))
            if first.time > second.time:
                yield f"{earlier.name} must precede {later.name}: the order of side effects"

    def _effect_constraints(self, run: Execution) -> Iterator[tuple[_Moment, _Moment]]:
        """Effects keep their order. A transfer may start before an earlier one is done, but no done may move up.

        Ranks in a ring that all waited for their recv before their send would hang. In a scheduling group only the
        other members count, since the user has asked for the block.
        """
        effects = [event for event in run.observed if event.has_effect]
        moments = [_Moment(event, event.operation.kind in _TRANSFER_DONES) for event in effects]
        moments += [_Moment(event, True) for event in effects if event.operation.done]
        latest: dict[int | None, _Moment] = {}  # by group; under None, of all
        ended: list[_Moment] = []
        arrived: list[_Moment] = []
        for moment in sorted(moments, key=lambda each: each.time):
            operation = moment.event.operation
            is_transfer = operation.kind in opcodes.POINT_TO_POINT or operation.kind in _TRANSFER_DONES
            if moment.is_end:
                (arrived if is_transfer else ended).append(moment)
                if is_transfer and (earlier := latest.get(self._group(moment))):
                    yield earlier, moment
                continue
            yield from ((earlier, moment) for earlier in ([latest[None]] if latest else []) + ended)
            ended = [] if operation.done or is_transfer else [_Moment(moment.event, True)]
            if not is_transfer:
                yield from ((earlier, moment) for earlier in arrived)
                arrived = []
            latest[None] = latest[self._group(moment)] = moment

    def _group(self, moment: _Moment) -> int | None:
        operation = moment.event.operation
        instruction = operation.done if moment.is_end and operation.done else operation.instruction
        return None if self.rules.ignore_groups else group_id(self.before.module, instruction)

    def _collective_order(self, pairing: Pairing) -> Iterator[str]:
        """A send's peer keeps the input's order, so no collective may pass a send or a recv."""
        old, new = (
            [event for event in run.observed if event.meets_peers or _is_pipelined_done(event.operation)]
            for run in (pairing.before, pairing.after)
        )
        copies: dict[Event, list[Event]] = {event: [] for event in old}
        for event in new:
            copies[pairing.original[event]].append(event)
        fence: list[Event] = []
        since: list[Event] = []
        for event in old:
            is_fence = self._transfers(event.operation.work) or _is_pipelined_done(event.operation)
            for earlier in fence + since if is_fence else fence:
                yield from _if_swapped(earlier, event, copies, "the order of sends and receives")
            fence, since = ([event], []) if is_fence else (fence, since)
            since += [] if is_fence else [event]
        if self.rules.keep_collective_order:
            for event in (event for event in old if [list(e.parts) for e in copies[event]] != [list(event.parts)]):
                yield f"{event.operation.instruction.name} was split or repeated: the kept order of collectives"
            for earlier, later in pairwise(old):
                yield from _if_swapped(earlier, later, copies, "the kept order of collectives")

    def _switches(self, pairing: Pairing) -> Iterator[str]:
        for event, old in pairing.original.items():
            now, was = event.operation, old.operation
            if now.done is None and now.kind not in opcodes.COLLECTIVES:
                continue
            is_asked = now.kind in self.rules.force_sync
            is_asked |= self.rules.keeps_forms and opcodes.is_marked_sync(was.instruction)
            if is_asked and not _is_synchronous(now):
                yield f"{pairing.name(event)} must be synchronous"
            # A collective that XLA has made synchronous has lost its annotation, and was on no side stream.
            has_stream = now.done and (was.done or was.kind == "call")
            if has_stream and annotation(now.instruction) != annotation(was.instruction):
                yield f"{pairing.name(event)} was moved to another stream"

    def _shared_time(self, pairing: Pairing) -> Iterator[str]:
        """The input is not blamed for what it does itself."""
        windows = _windows(pairing.after, self.after)
        old: dict[Event, _Window] = {}
        crowded: set[Event] = set()
        for first, second in _clashes(windows):
            if not old:
                old = {window.event: window for window in _windows(pairing.before, self.before)}
                crowded = {window.event for pair in _clashes(list(old.values())) for window in _crowded(*pair)}
            a, b = (old[pairing.original[window.event]] for window in (first, second))
            if first.lane and second.lane:
                if a is b or a.begin > b.end or b.begin > a.end or not _clash(a.lane, b.lane):
                    yield (
                        f"{pairing.name(first.event)} and {pairing.name(second.event)} may be in flight on different "
                        "streams, and share more than one rank: such collectives can deadlock"
                    )
                continue
            blamed = _crowded(first, second, spares_second=a.event in crowded and not _blocks(second.event.operation))
            for name in (pairing.name(each.event) for each in blamed if pairing.original[each.event] not in crowded):
                yield f"{name} shares time with another collective, and one of them is synchronous"
        if limit := self.rules.max_in_flight:
            for window in _beyond(limit, windows):
                yield f"{pairing.name(window.event)} starts with {limit} collectives in flight already"


def _if_swapped(earlier: Event, later: Event, copies: dict[Event, list[Event]], reason: str) -> Iterator[str]:
    if copies[earlier] and copies[later] and copies[earlier][-1].operation.begin > copies[later][0].operation.begin:
        yield f"{earlier.operation.instruction.name} must precede {later.operation.instruction.name}: {reason}"


def _is_pipelined_done(operation: Operation) -> bool:
    return operation.kind in _TRANSFER_DONES and operation.work.attribute("is_host_transfer") != "true"


def _blocks(operation: Operation) -> bool:
    return not opcodes.is_start(operation.instruction) or opcodes.is_marked_sync(operation.instruction)


def _is_synchronous(operation: Operation) -> bool:
    return operation.has_idle_window or _blocks(operation)


def _windows(run: Execution, streams: Streams) -> list[_Window]:
    """A send that has no done here is in flight to the end."""
    found = []
    for event in (event for event in run.observed if event.meets_peers):
        operation = event.operation
        is_open = opcodes.is_start(operation.instruction) and operation.done is None
        lane = None if _is_synchronous(operation) else streams.lane(operation.instruction)
        found.append(_Window(event, operation.begin, _NEVER if is_open else operation.end, lane))
    return found


def _clash(first: Lane | None, second: Lane | None) -> bool:
    return first is None or second is None or not may_overlap(first, second)


def _crowded(first: _Window, second: _Window, spares_second: bool = False) -> Iterator[_Window]:
    """Of two that share time: any whose window holds no work, and the later one if either is marked or bare."""
    yield from (each for each in (first, second) if each.lane is None and not _blocks(each.event.operation))
    if not spares_second and (_blocks(first.event.operation) or _blocks(second.event.operation)):
        yield second


def _clashes(windows: list[_Window]) -> Iterator[tuple[_Window, _Window]]:
    """Open windows are kept by lane, so that a long queue on one stream costs nothing."""
    in_flight: dict[Lane | None, list[_Window]] = {}
    for window in windows:
        for lane, others in in_flight.items():
            if others and _clash(lane, window.lane):
                others[:] = [other for other in others if other.end > window.begin]
                yield from ((other, window) for other in others)
        in_flight.setdefault(window.lane, []).append(window)


def _beyond(limit: int, windows: list[_Window]) -> Iterator[_Window]:
    ends: list[int] = []
    for window in (each for each in windows if each.event.operation.kind not in opcodes.POINT_TO_POINT):
        while ends and ends[0] < window.begin:
            heapq.heappop(ends)
        if len(ends) >= limit:
            yield window
        heapq.heappush(ends, window.end)
