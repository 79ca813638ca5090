"""One point, as a worker runs it: the program is a job under `run --mock-nodes`."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autoreorder.compiler.mock_job import MockJob, MockStep
from autoreorder.job.mock import POOL_VARIABLES
from autoreorder.studies.rows import Cell, Priced
from autoreorder.studies.runner import key_of
from autoreorder.studies.tune.flags import XlaFlags, spelled_flags
from autoreorder.studies.tune.program import UserProgram, filled, knob_value
from cost_models import Cluster, format_cluster

JAX_VARIABLES = "JAX_", "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PJRT_", *POOL_VARIABLES  # beginnings


@dataclass(frozen=True, eq=False)
class Setting:
    """A cluster and a count of its nodes, with a value for each knob."""

    cluster_name: str  # no other cluster of the tune has it
    cluster_word: str  # as `--cluster` takes it
    cluster: Cluster
    description: str = field(repr=False)  # XLA's, of the GPU
    nodes: int
    knobs: tuple[tuple[str, str], ...]  # as they were typed
    tokens: int | None = None  # as the user stated them

    @property
    def coordinates(self) -> dict[str, Cell]:
        return {"cluster": self.cluster_name, "nodes": self.nodes, **{k: knob_value(v) for k, v in self.knobs}}

    def filled(self, word: str) -> str:
        sizes = {"nodes": str(self.nodes), "gpus": str(self.nodes * self.cluster.gpus_per_node)}
        return filled(word, sizes | dict(self.knobs))


@dataclass(frozen=True)
class CompiledPoint(Priced):
    step: MockStep = field(default_factory=MockStep)

    @property
    def is_lasting(self) -> bool:
        """A failure may be the machine's."""
        return self.output is not None


@dataclass(frozen=True)
class Compile:
    program: UserProgram  # without its StableHLO, which travels as the subject
    setting: Setting
    base: XlaFlags
    flags: XlaFlags
    options: dict[str, Any]  # of the pass, as the user gave them
    environment: tuple[tuple[str, str], ...]  # JAX's variables, so that every worker has the command's own
    known: str = ""  # the digest of a step that need not be compiled again
    subject = "stablehlo"

    @cached_property
    def key(self) -> str:
        """The user's code is not in it: only lowering the step again can tell whether that has changed."""
        program, setting = self.program, self.setting
        machine = setting.cluster.to_json(), setting.description, setting.nodes
        step = program.command or os.path.basename(program.path), program.function, setting.knobs
        return key_of(step, machine, {**self.base}, {**self.flags}, self.options, self.environment)

    def run(self, packed: bytes) -> CompiledPoint:
        setting = self.setting
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(JAX_VARIABLES)}
        environment = inherited | dict(self.environment) | {"XLA_FLAGS": spelled_flags(self.base)}
        with tempfile.TemporaryDirectory() as scratch:
            stablehlo, cluster = Path(scratch, "step.mlir"), Path(scratch, "cluster.toml")
            stablehlo.write_bytes(packed)
            cluster.write_text(format_cluster(setting.cluster), encoding="utf-8")
            options = self.options | {"cluster": str(cluster)}
            launch, command = {"only": options.pop("only", None)}, self._command(str(stablehlo))
            job = MockJob(command, setting.nodes, setting.description, options, launch, environment)
            job = replace(job, flags=spelled_flags(self.flags), known=self.known, folder=self.program.folder)
            step = job.run(Path(scratch), is_quiet=True)
        return CompiledPoint(
            step.input, step.output, step.lower_bound_us, step.error, step.warnings, step.compute, step
        )

    def _command(self, stablehlo: str) -> list[str]:
        program = self.program
        if program.command:
            return [program.path, *map(self.setting.filled, program.command[1:])]
        knobs = json.dumps({name: knob_value(word) for name, word in self.setting.knobs})
        path = program.path if program.function else stablehlo
        return [sys.executable, "-P", "-m", "autoreorder.studies.tune.child", path, program.function, knobs]
