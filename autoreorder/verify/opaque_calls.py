"""Custom calls that are not known to be pure. They may share state, and may wait for other devices without a word."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.hlo.scheduling_groups import group_id
from autoreorder.hlo.streams import Streams
from autoreorder.verify.pairing import Pairing
from autoreorder.verify.rules import Rules
from autoreorder.verify.runs import Event

_NOT_PURE = "a custom call that is not known to be pure"


class OpaqueCalls:
    """They keep their order, and no collective is newly in flight beside one, unless a scheduling group holds it."""

    def __init__(self, before: Module, rules: Rules) -> None:
        self.module, self.rules = before, rules
        self.is_opaque = Streams(before, collective_calls=rules.collective_call, pure_calls=rules.pure_call).is_opaque

    def faults(self, pairing: Pairing) -> Iterator[str]:
        work = (event for event in pairing.before.events if event.operation.kind != "view")
        if not (old := {event for event in work if self.is_opaque(event.operation.work)}):
            return
        original = pairing.original
        calls = [event for event in pairing.after.events if original.get(event) in old]
        for first, second in pairwise(calls):
            if original[first].operation.begin > original[second].operation.begin:
                yield f"{pairing.name(second)} must precede {pairing.name(first)}: {_NOT_PURE}"
        was_beside = set(_beside(old, pairing.before.events))
        for call, collective in _beside(set(calls), pairing.after.events):
            given = original.get(collective, collective)
            is_asked = not self.rules.ignore_groups and group_id(self.module, given.operation.instruction) is not None
            if (original[call], given) not in was_beside and not is_asked:
                yield f"{pairing.name(collective)} is in flight during {pairing.name(call)}: {_NOT_PURE}"


def _beside(calls: set[Event], events: list[Event]) -> Iterator[tuple[Event, Event]]:
    """Each call, with each collective that shares time with it."""
    running: list[Event] = []
    for event in (each for each in events if each in calls or each.meets_peers):
        running = [other for other in running if other.operation.end > event.operation.begin or _stays_open(other)]
        yield from ((event, other) for other in running if event in calls and other.meets_peers)
        yield from ((other, event) for other in running if other in calls and event.meets_peers)
        running.append(event)


def _stays_open(event: Event) -> bool:
    """A send that has no done here is in flight to the end."""
    return event.operation.done is None and opcodes.is_start(event.operation.instruction)
