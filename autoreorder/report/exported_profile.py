"""Our durations as a PGLE profile, under the names of the module as it was read."""

from __future__ import annotations

from autoreorder.durations.profile import format_profile
from autoreorder.hlo import opcodes
from autoreorder.pipeline import Study


def exported_profile(study: Study) -> str:
    """Loops and calls are priced by their contents, so they have no entry unless the profile timed one."""
    module, costs_us = study.source, {}
    pricer = study.pricing.pricer(module)
    for computation in opcodes.sequences(module):
        for instruction in computation.instructions:
            if not opcodes.sequences_run_by(module, instruction):
                duration = pricer.duration_ns(computation, instruction)
            else:
                duration = pricer.profiled_ns(computation, instruction) or 0
            if duration or pricer.profiled_ns(computation, instruction) == 0:
                costs_us[instruction.name] = duration / 1000
    return format_profile(costs_us)
