"""The step to tune, as the command line names it, and the knobs of a function that builds it."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from autoreorder import files
from autoreorder.errors import InputError

if TYPE_CHECKING:
    from cost_models import Cluster

Knob = str | int | float | bool
MLIR_BYTECODE = b"ML\xefR"
POOL_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
JAX_VARIABLES = "JAX_", "XLA_PYTHON_CLIENT_ALLOCATOR", *POOL_VARIABLES  # how their names begin


@dataclass(frozen=True)
class Program:
    """A function in a Python file, or StableHLO."""

    path: str  # absolute
    function: str  # empty for StableHLO
    folder: str  # in which the command was given, and the function runs

    @property
    def name(self) -> str:
        return ":".join(filter(None, (os.path.basename(self.path), self.function)))


@dataclass(frozen=True)
class Build:
    """All that a process needs to lower the step once, but for the bytes of StableHLO."""

    program: Program
    cluster: Cluster
    target: str = field(repr=False)  # XLA's description of the GPU
    environment: tuple[tuple[str, str], ...]  # JAX's variables, so that every worker has the command's own
    nodes: int | None = None  # None: as many as the StableHLO was lowered for
    knobs: tuple[tuple[str, Knob], ...] = ()


def read_program(given: str) -> tuple[Program, bytes]:
    """With the StableHLO, if that is what was given."""
    path, _, function = given.rpartition(":")
    if given.endswith(".py"):
        raise InputError(f"{given}: name the function that builds the step, as in {given}:build")
    if path.endswith(".py"):
        files.read_bytes(path)  # for its message, if the file cannot be read
        if not function.isidentifier():
            raise InputError(f"{given}: {function!r} is not the name of a function")
        return Program(os.path.abspath(path), function, os.getcwd()), b""
    if os.path.isdir(given):
        largest = max(Path(given).glob("*.mlir*"), key=lambda each: each.stat().st_size, default=None)
        raise InputError(f"{given}: a folder; name the step's own file" + (f", such as {largest}" if largest else ""))
    data = files.read_bytes(given)
    if not data.startswith(MLIR_BYTECODE):
        data = files.decode(data, given).encode()
        if b"func.func" not in data:
            raise InputError(
                f"{given}: not StableHLO. JAX writes that to the folder that JAX_DUMP_IR_TO names. HLO that XLA has "
                "dumped is past the flags: give it to `autoreorder optimize` or `sweep`"
            )
    return Program(os.path.abspath(given), "", os.getcwd()), data


def jax_environment() -> tuple[tuple[str, str], ...]:
    """Without those that would send a compile to a real device, to a cache or to a dump."""
    others = ("JAX_PLATFORM", "JAX_DUMP_", "JAX_COMPILATION_CACHE")
    found = (each for each in os.environ.items() if each[0].startswith(JAX_VARIABLES))
    return tuple(sorted(each for each in found if not each[0].startswith(others)))


def knob_value(word: str) -> Knob:
    word = word.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with suppress(ValueError):
        return int(word)
    with suppress(ValueError):
        if math.isfinite(float(word)):
            return float(word)
    return word


def parse_nodes(words: Iterable[str]) -> list[int]:
    counts = [each.strip() for word in words for each in word.split(",") if each.strip()]
    if wrong := [each for each in counts if not (each.isdecimal() and len(each) < 10 and int(each))]:
        raise InputError(f"--nodes takes whole numbers from 1, not {wrong[0]!r}. Give the step before it")
    return list(dict.fromkeys(map(int, counts)))


def combinations(axes: Mapping[str, Sequence[Knob]]) -> list[tuple[tuple[str, Knob], ...]]:
    return [tuple(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
