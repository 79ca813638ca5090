"""Ties the events of a trace to the instructions of a module."""

from __future__ import annotations

from autoreorder.durations.profile_lookup import ProfileLookup
from autoreorder.durations.table import Durations, WorkKind
from autoreorder.durations.traces.measurement import MeasuredStep
from autoreorder.durations.traces.steps import TraceLane, TraceRole, traced_steps
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module


def measure(module: Module, lookup: ProfileLookup, modelled: Durations) -> MeasuredStep | None:
    """None unless the profile is a trace with timestamps."""
    recording = lookup.recording
    if not recording.tracks:
        return None
    # Inside a CUDA graph, a library's kernels may not say whose they are. They still keep the GPU busy.
    roles = {
        name: TraceRole(TraceLane.COLLECTIVE if name.startswith("nccl") else TraceLane.KERNEL)
        for name in recording.costs_us
    }
    for computation in opcodes.sequences(module):
        for position, instruction in enumerate(computation.instructions):
            work = modelled.work(computation, instruction)
            if work is None:
                continue
            names = lookup.names(computation, instruction)
            if instruction.whole:  # it is a part of a collective that was traced before it was split
                names = [*names, *lookup.names(instruction.whole, instruction.whole.root)]
            if work.kind is WorkKind.CALL:
                if _shows_contents(module, lookup, instruction):  # then its own event only repeats theirs
                    roles.pop(instruction.name, None)
                continue
            is_collective = work.kind is WorkKind.COLLECTIVE
            lane = (
                TraceLane.COLLECTIVE
                if is_collective
                else TraceLane.SIDE
                if opcodes.is_start(instruction)
                else TraceLane.KERNEL
            )
            key, runs = (computation.name, instruction.name), modelled.runs[computation.name]
            role = TraceRole(lane, key, runs, position if computation is module.entry else None, work.transfer)
            roles |= dict.fromkeys(names, role)
    steps, skipped = traced_steps(recording.tracks, roles)
    return MeasuredStep(steps, skipped, roles, modelled.device_count) if steps else None


def _shows_contents(module: Module, lookup: ProfileLookup, caller: Instruction) -> bool:
    """A CUDA graph may be one event, with nothing of what it holds."""
    callees = opcodes.sequences_run_by(module, caller)
    return any(lookup.names(callee, each) for callee in callees for each in callee.instructions)
