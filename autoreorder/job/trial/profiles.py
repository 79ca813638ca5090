"""Traces a few runs of a trial, for the durations of the step's own kernels and collectives."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..dispatch import Fields
from ..program import Program
from .peers import Peers

if TYPE_CHECKING:
    from ..job import Job

_TRACED_RUNS = 3  # the first may be left out, as the profiler slows it


def can_be_priced(program: Program) -> bool:
    """Our durations are those of GPUs."""
    return bool(program.backend.platform == "gpu")


def measured(job: Job, program: Program, traced: Program, run: Callable[[], None], peers: Peers) -> Fields | None:
    """The `changes` with which `program` is searched again. The first process traces, and its figures hold for all."""
    session = _session() if peers.is_first else None
    try:
        for _ in range(_TRACED_RUNS):
            run()
    finally:
        trace = session.stop() if session else b""
    output = program.answer.output
    if peers.gather(bool(output and output["host_bytes"]))[0]:
        job.measure_link(program.devices)
    found: Fields = {"failure": "another profiler is running"}
    if trace:
        module = traced.executable.hlo_modules()[0].as_serialized_hlo_module_proto()
        fields = {"situation": job.situation(program.devices, program.options), "module_bytes": len(module)}
        found = job.ask("trial", fields | {"name": program.name, "folder": job.settings.dump_to}, module + trace)[0]
    shared: Fields = peers.gather(found if peers.is_first else None)[0]
    if "failure" not in shared:
        return shared
    job.log(logging.WARNING, f"{program.name}: the trial has no profile to search with: {shared['failure']}")
    return None


def _session() -> Any:
    """None under Nsight Systems, or while the job traces."""
    from jax._src.lib import _profiler

    options = _profiler.ProfileOptions()
    options.python_tracer_level, options.raise_error_on_start_failure = 0, True
    with suppress(RuntimeError):
        return _profiler.ProfilerSession(options)
    return None
