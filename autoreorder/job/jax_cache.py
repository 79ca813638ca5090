"""Executables from JAX's persistent cache.

Its key holds our options. What is free on the GPUs changes from run to run, and seldom matters, so that is not in the
key. Instead, a note at the end of each entry says what the executable was made for, and which result it has. With that,
a host whose cache is warm can tell whether the executable still fits, and give cold hosts its order.
"""

from __future__ import annotations

import json
from dataclasses import replace

from .compilation import DONE, STOCK
from .dispatch import REPLAYED, SMALL_BYTES, Answer, Fields
from .machine import Machine
from .program import Program

_MARK = b"\0autoreorder's note\0"
_END = b"\0end of note\0"


def with_note(entry: bytes, program: Program) -> bytes:
    if not program.has_met:
        return entry
    free = program.machine and program.machine.free_bytes if program.is_step else None
    note = {"answer": program.answer.to_json(), "is_stock": program.is_stock, "free_bytes": free}
    return b"".join((entry, _MARK, json.dumps(note).encode(), _END))


def split_note(entry: bytes) -> tuple[bytes, Fields | None]:
    if not entry.endswith(_END):
        return entry, None
    entry, _, note = entry.rpartition(_MARK)
    return entry, json.loads(note.removesuffix(_END))


def accept(program: Program, note: Fields | None) -> str:
    """Gives a program whose executable was loaded its answer. If that will not do, returns a key for one that might."""
    where = "JAX's compilation cache or from another host, in the order that these options gave it"
    program.answer = Answer(REPLAYED, f"it came from {where}")
    stored = Answer.from_json(note["answer"]) if note else None
    if note and stored and stored.input:
        return _accept_searched(program, stored, note)
    settings, taken = program.job.settings, program.allocated_bytes or 0
    machine = program.machine if settings.makes_fit and settings.picks(program.name) and taken > SMALL_BYTES else None
    if machine and taken > machine.free_bytes - program.held_bytes:
        return f"{machine.free_bytes}"
    return _conflict(program, stored, note["is_stock"]) if note and stored else ""


def _accept_searched(program: Program, stored: Answer, note: Fields) -> str:
    """A step that was made to fit is made again where there is more room, as that may be faster."""
    program.meeting.introduce(program.machine)
    if program.machine and stored.machine and (machine := program.meeting.smallest(program.machine)):
        was_tight, own = stored.limit == "device", program.machine.free_bytes
        has_changed = was_tight and program.job.process == 0 and note["free_bytes"] != own  # only it writes entries
        if has_changed or _has_shrunk(stored, machine, program.allocated_bytes or 0):
            return f"{machine.free_bytes} {own} {machine.pinned_pool_bytes} {machine.host_bytes}"
        if not was_tight:
            stored = replace(stored, machine=stored.machine.with_memory_of(machine))
    if conflict := _conflict(program, stored, note["is_stock"]):
        return conflict
    program.is_stock = note["is_stock"]
    program.answer = replace(stored, outcome=REPLAYED, reason=f"from JAX's compilation cache: {stored.gist}")
    return ""


def _has_shrunk(stored: Answer, now: Machine, taken: int) -> bool:
    """In a way that matters to the stored result."""
    then = stored.machine
    assert then
    if now.free_bytes < then.free_bytes and taken > now.free_bytes - stored.held_bytes:
        return True
    worst = then.with_worst_of([vars(now)])
    offloads = bool(stored.output and stored.output["host_bytes"])
    return offloads and (worst.pinned_pool_bytes, worst.host_bytes) != (then.pinned_pool_bytes, then.host_bytes)


def _conflict(program: Program, stored: Answer, is_stock: bool) -> str:
    """Offers the stored result to the other hosts, as if it had just been compiled."""
    meeting, step = program.meeting, [STOCK if is_stock else DONE, 0]
    if meeting.settle(stored) or meeting.decide(step) != step:
        return "another host has another result"
    meeting.confirm(stored, None)
    return ""
