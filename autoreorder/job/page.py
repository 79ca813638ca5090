"""`run --report`: the first host has the page of its slowest step written, and again after a trial."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .job import Job
    from .program import Program


def attach(job: Job, path: str) -> None:
    shown: dict[str, Any] = {"module": "", "step_us": 0.0}

    def write(program: Program) -> None:
        is_wanted = program.is_step or "mock" in job.settings.features
        step_us = (program.record["output"] or {}).get("step_us", 0.0)
        if job.process or not is_wanted or program.backend.platform != "gpu":
            return
        if program.name != shown["module"] and step_us < shown["step_us"]:
            return
        shown.update(module=program.name, step_us=step_us)
        fields = {"path": path, "record": program.record, "facts": job.situation(program.devices, program.options)}
        try:
            job.ask("page", fields, program.final_module)
        except job.error as error:  # no page is worth a job
            job.log(logging.WARNING, f"{path} was not written: {str(error).splitlines()[-1]}")

    def amend(inner: Any, program: Program, **fields: Any) -> None:
        inner(program, **fields)
        write(program)

    job.listeners.append(write)
    job.wrap(job, "amend", amend)
