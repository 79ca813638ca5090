"""Our durations as a PGLE profile, under the names of the module as it was read."""

from __future__ import annotations

from autoreorder.durations.profile import format_profile
from autoreorder.durations.table import Kind
from autoreorder.hlo.module import Module
from autoreorder.lowering.lower import durations_of
from autoreorder.options import Options


def exported_profile(module: Module, options: Options) -> str:
    """Loops and calls are priced by their contents, so they have no entry unless the profile timed one."""
    costs_us = {
        name: work.duration_ns / 1000
        for (_, name), work in durations_of(module, options).works.items()
        if work.kind is not Kind.CALL or work.profiled_ns is not None
    }
    return format_profile(costs_us)
