"""Whether an executable from JAX's cache suits a job. Absent GPUs load none, so the program is a stand-in."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from autoreorder.job import jax_cache
from autoreorder.job.dispatch import Answer
from autoreorder.job.machine import Machine
from autoreorder.job.meeting import Meeting

THEN = Machine(gpu="H100", is_present=True, device_bytes=100, pool_bytes=90, resident_bytes=10, pinned_pool_bytes=64)


def program(machine, answer=None):
    """It has 20 bytes of arguments and 50 of temporaries."""
    given = {"machine": machine, "answer": answer, "allocated_bytes": 50, "held_bytes": 20, "meeting": Meeting()}
    return SimpleNamespace(**given, job=SimpleNamespace(process=0), has_met=True, is_step=True, is_stock=False)


@pytest.mark.parametrize(
    ("limit", "now", "is_used"),
    [
        ("input", {"resident_bytes": 20}, True),
        ("input", {"resident_bytes": 21}, False),
        ("input", {"resident_bytes": 0, "pinned_pool_bytes": 1}, True),
        ("device", {}, True),
        ("device", {"resident_bytes": 0}, False),  # with more room, less would be offloaded
        ("device", {"pinned_pool_bytes": 32}, False),
    ],
)
def test_an_entry_is_used_while_it_fits_and_wastes_no_room(limit, now, is_used):
    figures = {"temporary_bytes": 50, "host_bytes": 40 * (limit == "device")}
    answer = Answer("reordered", "step -5%", input=figures, output=figures, limit=limit, held_bytes=20, machine=THEN)
    entry, note = jax_cache.split_note(jax_cache.with_note(b"executable", program(THEN, answer)))
    restarted = program(replace(THEN, **now))
    assert (entry, jax_cache.accept(restarted, note) == "") == (b"executable", is_used)
    if is_used:
        assert restarted.answer.reason == "from JAX's compilation cache: step -5%"
        assert restarted.answer.room_bytes == 70 - restarted.machine.resident_bytes
