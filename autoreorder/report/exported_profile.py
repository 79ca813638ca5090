"""Our durations as a PGLE profile, under the names of the module as it was read."""

from __future__ import annotations

from autoreorder.durations.profile import format_profile
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.lowering.lower import durations_of
from autoreorder.options import Options


def exported_profile(module: Module, options: Options) -> str:
    """Loops and calls are priced by their contents, so they have no entry unless the profile timed one."""
    pricer, costs_us = durations_of(module, options), {}
    for computation in opcodes.sequences(module):
        for instruction in computation.instructions:
            if not opcodes.sequences_run_by(module, instruction):
                duration = pricer.duration_ns(computation, instruction)
            else:
                duration = pricer.profiled_ns(computation, instruction) or 0
            if duration or pricer.profiled_ns(computation, instruction) == 0:
                costs_us[instruction.name] = duration / 1000
    return format_profile(costs_us)
