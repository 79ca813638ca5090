"""Whether a trial has the memory that it needs, beside the job's own."""

from __future__ import annotations

from .. import node
from ..pools import pinned_bytes
from ..program import Program
from ..sizes import format_size

_HOST_SHARE = 0.75  # of the RAM that is available; the rest is for one result at a time, and for the job


def lack_on_host(program: Program, donated_bytes: int) -> str:
    """Empty if the donated arguments can wait on the host, beside what the step pins on its first run."""
    own, machine = len(program.executable.local_devices()), program.machine
    pinned = program.executable.get_compiled_memory_stats().host_temp_size_in_bytes
    needed = donated_bytes + (own * pinned_bytes(pinned, machine.pinned_pool_bytes or 0) if machine and pinned else 0)
    available = int(_HOST_SHARE * node.available_bytes() * min(own / (machine.gpus_per_node if machine else own), 1))
    if needed <= available:
        return ""
    return f"it would need {format_size(needed)} on the host, which can spare {format_size(available)}"


def lack_on_device(ours: Program, other: Program) -> str:
    """Empty if `other` fits where the job is about to run `ours`."""
    needed, machine = _needed_bytes(other), ours.answer.machine or ours.machine
    if machine is None or needed <= _needed_bytes(ours):
        return ""
    in_use = max((each.memory_stats() or {}).get("bytes_in_use", 0) for each in ours.executable.local_devices())
    arguments = other.executable.get_compiled_memory_stats().argument_size_in_bytes
    free = min(machine.usable_bytes - in_use, machine.free_bytes - arguments)
    return "" if needed <= free else f"it needs {format_size(needed)} on each GPU, where {format_size(free)} are free"


def _needed_bytes(program: Program) -> int:
    """Beside the arguments."""
    stats = program.executable.get_compiled_memory_stats()
    return int(stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes)
