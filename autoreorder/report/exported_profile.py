"""Our durations as a PGLE profile, under the names of the module as it was read and as XLA's scheduler saw it."""

from __future__ import annotations

from autoreorder.durations.profile import Profile, format_profile
from autoreorder.durations.table import WorkKind
from autoreorder.hlo.module import Module
from autoreorder.lowering.lower import durations_of
from autoreorder.target import Target


def exported_profile(module: Module, target: Target, profile: Profile | None) -> str:
    """Loops and calls are priced by their contents, so they have no entry unless the profile timed one."""
    durations, costs_us = durations_of(module, target, profile), dict[str, float]()
    for (computation, name), work in durations.works.items():
        if work.kind is not WorkKind.CALL or work.profiled_ns is not None:
            costs_us[name] = work.duration_ns / 1000
            costs_us.setdefault(module.computations[computation].by_name[name].scheduling_name, costs_us[name])
    return format_profile(costs_us, are_alone=not durations.holds_contention)
