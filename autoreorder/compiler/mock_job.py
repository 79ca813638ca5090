"""Runs a job on GPUs that need not exist, and reads what became of its step. `job/mock.py` is the job's side."""

from __future__ import annotations

import fcntl
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autoreorder.compiler.launcher import job_variables
from autoreorder.compiler.mock_devices import topology
from autoreorder.compiler.page import final_analysis
from autoreorder.errors import InputError
from autoreorder.figures import Figures
from autoreorder.job import mock
from autoreorder.job.children import Ended, end_of
from autoreorder.job.dispatch import OFF_SWITCH
from autoreorder.options import Options, Use
from autoreorder.report.explain.compute import Compute
from autoreorder.report.records import xla_alone
from autoreorder.target import Target
from cost_models import Cluster

_WITHOUT_A_GPU = "--xla_gpu_autotune_level=0"
_FATAL = re.compile(r"(?m)^F\d{4} [^\]\n]*\] (.*)")  # as XLA logs the cause of an abort
_NO_STEP = (
    "the job compiled no step for the mock GPUs. It must use JAX in a Python that keeps PYTHONPATH, and --only must "
    "match the step's name"
)


@dataclass(frozen=True)
class MockStep:
    """Amounts are for each GPU. Without `output` or `error`, the step was the one that was known."""

    error: str = ""
    is_input_error: bool = False  # no other point of a tune would escape it
    digest: str = ""  # of the step as it was lowered, and of the job's own flags
    record: dict[str, Any] = field(default_factory=dict)
    input: Figures | None = None  # of XLA alone
    output: Figures | None = None
    lower_bound_us: float | None = None
    compute: Compute | None = None
    warnings: tuple[str, ...] = ()
    allocated_bytes: int = 0  # XLA's own figure for the temporaries
    room_bytes: int = 0  # for them: what the GPU leaves, which may be negative, or a lower limit that was stated
    gpus: int = 0
    tokens: int | None = None  # as a tuned function returned them
    argument_tokens: int | None = None  # as the step's arguments suggest
    opcodes: tuple[str, ...] = ()
    jax_version: str = ""
    replaces_flags: bool = False  # the job has dropped the XLA_FLAGS that it was given
    resident_bytes: int = 0  # of RAM, at the job's peak

    def excess_bytes(self, temporary_bytes: int) -> int:
        return max(temporary_bytes - self.room_bytes, 0)


@dataclass(frozen=True)
class MockJob:
    command: Sequence[str]
    nodes: int
    description: str  # XLA's, of the GPU
    options: dict[str, Any]  # of the pass, with the cluster
    launch: dict[str, Any]  # the other arguments of `job_variables`
    environment: Mapping[str, str]
    flags: str = ""  # that hold over the job's own
    known: str = ""  # the digest of a step that need not be compiled
    folder: str | None = None

    def run(self, scratch: Path, is_quiet: bool = False) -> MockStep:
        """The job deletes `scratch` if we are killed. A quiet one has no terminal, and nothing of it outlives it."""
        target = Options.of(Use.PASS, self.options).target
        with open(scratch / mock.LIFELINE, "w") as lifeline:
            fcntl.lockf(lifeline, fcntl.LOCK_EX)
            ended = self._start(self._environment(target.cluster, str(scratch)), is_quiet)
        try:
            report = json.loads((scratch / mock.REPORT).read_bytes())
        except (OSError, ValueError):
            report = {}
        if ended.status and "error" not in report:
            return MockStep(_cause_of_death(ended))
        if "record" not in report:
            return MockStep(**report or {"error": _NO_STEP})
        return self._read(report, (scratch / mock.MODULE).read_bytes(), target)

    def _environment(self, cluster: Cluster, folder: str) -> dict[str, str]:
        settings = {
            "folder": folder,
            "description": self.description,
            "topology": topology(cluster, self.nodes),
            "domain_gpus": cluster.domain_gpus,
            "given_flags": mock.flags_of(self.environment),
            "flags": f"{self.flags} {_WITHOUT_A_GPU}",
            "known": self.known,
        }
        features = self.launch.get("features", {}) | {"mock": settings}
        variables = job_variables(self.options, **self.launch | {"features": features})
        inherited = {name: value for name, value in self.environment.items() if name != OFF_SWITCH}  # or it would train
        return {**inherited, **variables, "JAX_PLATFORMS": "cpu"}  # no search for real devices

    def _start(self, environment: dict[str, str], is_quiet: bool) -> Ended:
        """The user's job is no `Child`: it has a folder of its own, and may keep the terminal and its signals."""
        with tempfile.TemporaryFile() as log:
            quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "process_group": 0}
            try:
                job = subprocess.Popen(self.command, env=environment, cwd=self.folder, **quiet if is_quiet else {})
            except OSError as error:
                raise InputError(f"{error.filename or self.command[0]}: cannot be run: {error.strerror}") from None
            try:
                job.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL) if is_quiet else job.kill()
                job.wait()
            return Ended(None, job.returncode, end_of(log))

    def _read(self, report: dict[str, Any], final_module: bytes, target: Target) -> MockStep:
        """The pass has priced only a step that was worth a search, and has not counted its FLOPs."""
        record, order, cluster = report["record"], report.pop("devices"), target.cluster
        analysis = final_analysis(final_module, replace(target, jax_version=report["jax_version"]))
        unchanged = Figures(analysis.step_us, analysis.exposed_us, report["allocated_bytes"])
        after, bodies = Figures(**record["output"]) if record["output"] else unchanged, analysis.source.computations
        return MockStep(
            **report,
            input=xla_alone(record) or unchanged,
            output=after,
            lower_bound_us=min(analysis.lower_bound_us, after.step_us),
            compute=analysis.compute,
            warnings=(*record["warnings"], *_warnings_of_mesh(order, self.nodes, cluster)),
            gpus=len(order),
            opcodes=tuple(sorted(set[str]().union(*(each.opcodes for each in bodies.values())))),
        )


def _warnings_of_mesh(order: Sequence[int], nodes: int, cluster: Cluster) -> list[str]:
    """A module numbers its GPUs by their places in the mesh, and the cost model takes neighbours to share NVLink."""
    found, size, shown = [], cluster.domain_gpus, nodes * cluster.gpus_per_node
    if len(order) < shown:
        found.append(f"the step uses only {len(order):,} of the {shown:,} GPUs, and its figures count only those")
    if any(len({each // size for each in order[first : first + size]}) > 1 for first in range(0, len(order), size)):
        found.append(
            "the mesh takes the devices out of their order, but is priced as if it did not, so its times may be far "
            "off. Only reshape the devices, and put the axis that stays on NVLink last"
        )
    return found


def _cause_of_death(ended: Ended) -> str:
    if ended.status == -signal.SIGKILL:
        return "the job was killed, perhaps for lack of memory"
    said = _FATAL.findall(ended.log)[:1] or (ended.log.strip().splitlines()[-1:] if ended.status > 0 else [])
    return ": ".join((f"the job {ended.cause}", *(line[:300] for line in said)))
