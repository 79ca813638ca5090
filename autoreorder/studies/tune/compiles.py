"""The tasks that need JAX: lowering a step, compiling it as far as the hook, and compiling it in full."""

from __future__ import annotations

import base64
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autoreorder.compiler import stored_results
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.job.compile_facts import Facts
from autoreorder.job.dispatch import OFF_SWITCH
from autoreorder.options import Options, Use, keywords
from autoreorder.studies.sweep.tasks import key_of
from autoreorder.studies.tune.child import IN_FULL, LOWER, TO_THE_HOOK, Reply, Request
from autoreorder.studies.tune.flags import WITHOUT_A_GPU, spelled_flags
from autoreorder.studies.tune.program import JAX_VARIABLES, Build

STABLEHLO = "stablehlo"  # the subject of these tasks; it has no bytes where a function builds the step
_CHILD = "from autoreorder.studies.tune.child import main; main()"
_FATAL = re.compile(r"(?m)^F\d{4} [^\]\n]*\] (.*)")  # as XLA logs the cause of an abort
_LOG_TAIL_BYTES = 1 << 20


@dataclass(frozen=True)
class _ChildOutcome:
    error: str = ""
    is_input_error: bool = False  # no point can succeed
    resident_bytes: int = 0  # the process's peak

    @property
    def is_lasting(self) -> bool:
        """A failure may be the machine's, and is quick to meet again."""
        return not self.error


@dataclass(frozen=True)
class Lowering(_ChildOutcome):
    digest: str = ""
    tokens: int | None = None
    nodes: int = 0
    jax_version: str = ""
    sets_flags: bool = False  # the user's file has changed `XLA_FLAGS`
    has_pool: bool = False  # the environment or the user's file sets the share of the GPU that JAX may use
    mixes_domains: bool = False  # neighbours in its mesh are in different NVLink domains

    @property
    def is_lasting(self) -> bool:
        """Only lowering again can tell whether the user's code, or anything that it imports, has changed."""
        return False


@dataclass(frozen=True)
class Compiled(_ChildOutcome):
    module: str = ""  # the proto at the hook, by zlib and base64
    digest: str = ""  # of its structure and its order
    name: str = ""
    opcodes: tuple[str, ...] = ()
    facts: Facts | None = None

    @property
    def is_lasting(self) -> bool:
        return bool(self.module and self.facts)


@dataclass(frozen=True)
class Confirmation(_ChildOutcome):
    temporary_bytes: int = 0


def unpack_module(packed: bytes) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


@dataclass(frozen=True)
class _ChildTask:
    build: Build
    flags: tuple[tuple[str, str], ...]
    subject = STABLEHLO
    anchor = None

    def _ask(self, stage: str, stablehlo: bytes, options: dict[str, Any]) -> Reply:
        replaced = *JAX_VARIABLES, OFF_SWITCH
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(replaced)}
        flags = spelled_flags({**dict(self.flags), **WITHOUT_A_GPU})
        environment = inherited | dict(self.build.environment) | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
        return _ask_child(Request(stage, self.build, stablehlo, options), environment)


@dataclass(frozen=True)
class Lower(_ChildTask):
    @cached_property
    def key(self) -> str:
        return key_of(LOWER, self.build.nodes, self.build.knobs)

    def run(self, packed: bytes, _warm_start: object) -> Lowering:
        return Lowering(**self._ask(LOWER, packed, {}))


@dataclass(frozen=True)
class Compile(_ChildTask):
    lowering: Lowering

    @cached_property
    def key(self) -> str:
        build = self.build
        devices = build.target, self.lowering.nodes, build.cluster.gpus_per_node, build.cluster.domain_gpus
        return key_of(TO_THE_HOOK, self.lowering.digest, devices, build.environment, sorted(self.flags))

    def run(self, packed: bytes, _warm_start: object) -> Compiled:
        reply = self._ask(TO_THE_HOOK, packed, {})
        if "error" in reply:
            return Compiled(**reply)
        data, facts = reply.pop("module"), reply["facts"]
        if facts.jax_version != self.lowering.jax_version:
            return Compiled(f"workers have JAX {facts.jax_version} and {self.lowering.jax_version}; they need the same")
        module = parse_proto(data, "the module at the hook")
        return replace(
            Compiled(**reply),
            module=base64.b64encode(zlib.compress(data)).decode(),
            digest=stored_results.structure_digest(data, with_names=False),
            name=module.name,
            opcodes=tuple(sorted(frozenset[str]().union(*(each.opcodes for each in module.computations.values())))),
        )


@dataclass(frozen=True)
class Confirm(Compile):
    options: Options

    @cached_property
    def key(self) -> str:
        return key_of(IN_FULL, Compile(self.build, self.flags, self.lowering).key, self.options.digest())

    def run(self, packed: bytes, _warm_start: object) -> Confirmation:  # type: ignore[override]
        options = {name: getattr(self.options, name) for name in keywords(Use.PASS) if name in self.options.stated}
        return Confirmation(**self._ask(IN_FULL, packed, options))


def _ask_child(request: Request, environment: dict[str, str]) -> Reply:
    command, pipe = [sys.executable, "-P", "-c", _CHILD], subprocess.PIPE
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, bufsize=-1, stdin=pipe, stdout=pipe, stderr=log, env=environment) as child:
            assert child.stdin
            assert child.stdout
            with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
                pickle.dump(request, child.stdin)
                child.stdin.flush()
                reply: Reply = pickle.load(child.stdout)
                return reply
            child.wait()
        log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        return {"error": _cause_of_death(child.returncode, log.read().decode(errors="replace"))}


def _cause_of_death(status: int, log: str) -> str:
    if status == -signal.SIGKILL:
        return "the compiler was killed, perhaps for lack of memory; try fewer --workers"
    said = _FATAL.findall(log)[:1] or (log.strip().splitlines()[-1:] if status > 0 else [])
    end = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    return ": ".join((f"the compiler {end}", *(line[:300] for line in said)))
