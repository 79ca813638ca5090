"""What a tune is asked to cover, from the words of its command."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autoreorder.compiler.mock_devices import target_config, topology
from autoreorder.errors import InputError
from autoreorder.job.compile_facts import flags_from_environment
from autoreorder.studies.sweep.settings import split_axis
from autoreorder.studies.tune.flags import BASE, WITHOUT_A_GPU, Flags
from autoreorder.studies.tune.program import (
    Build,
    Knob,
    combinations,
    jax_environment,
    knob_value,
    parse_nodes,
    read_program,
)
from autoreorder.studies.tune.rows import OWN_COLUMNS
from cost_models import Cluster

MAX_POINTS = 10_000  # each is a compile of seconds to minutes


class Grid(NamedTuple):
    builds: list[Build]
    base: Flags  # what every point has
    flag_sets: list[Flags]  # empty: search the shipped set
    stablehlo: bytes


def grid_of(
    step: str, cluster: Cluster, target: str | None, nodes: Sequence[str], vary: Sequence[str], flags: Sequence[str]
) -> Grid:
    program, stablehlo = read_program(step)
    knobs, flag_axes, counts = _knobs(vary), _flags(flags), parse_nodes(nodes)
    if knobs and not program.function:
        raise InputError(f"{step}: StableHLO has no knobs, so only --flag varies; --vary needs FILE.py:FUNCTION")
    count = max(len(counts), 1) * math.prod(map(len, knobs.values())) * math.prod(map(len, flag_axes.values()))
    if count > MAX_POINTS:
        raise InputError(f"the tune has {count:,} points, more than the limit of {MAX_POINTS:,}")
    for each in counts:
        topology(cluster, each)  # for its message, before any work
    described, environment = target_config(cluster, target), jax_environment()
    by_default: list[int | None] = [1 if program.function else None]
    builds = [
        Build(program, cluster, described, environment, each, values)
        for each in counts or by_default
        for values in combinations(knobs)
    ]
    own = {name: value for name, value in flags_from_environment().items() if not name.startswith("xla_dump_")}
    flag_sets: list[Flags] = [{name: str(value) for name, value in each} for each in combinations(flag_axes)]
    return Grid(builds, {**BASE, **own}, flag_sets if flag_axes else [], stablehlo)


def _knobs(words: Iterable[str]) -> dict[str, list[Knob]]:
    axes = _axes("--vary", words, "remat=full,dots")
    for name in axes:
        if name == "nodes":
            raise InputError("--vary nodes: write --nodes 4 8; the function gets the devices")
        if name.startswith("xla_") or name in OWN_COLUMNS:
            cause = "a flag of XLA goes after --flag" if name.startswith("xla_") else "the results have such a column"
            raise InputError(f"--vary {name}: not a name for a knob: {cause}")
    return {name: list({repr(v): v for v in map(knob_value, values)}.values()) for name, values in axes.items()}


def _flags(words: Iterable[str]) -> dict[str, list[str]]:
    """`NAME=` is the empty value."""
    axes = _axes("--flag", (word.strip().lstrip("-") for word in words), "xla_gpu_memory_limit_slop_factor=80,95")
    for name, values in axes.items():
        if not name.startswith("xla_"):
            raise InputError(f"--flag {name}: XLA's flags begin with xla_; a knob of the function goes after --vary")
        if name in WITHOUT_A_GPU:
            raise InputError(f"--flag {name}: autotuning needs a GPU, so it is always off here")
        if wrong := [each for each in values if re.search(r"""["'\s]""", each)]:
            raise InputError(f"--flag {name}: {wrong[0]!r} has a blank or a quote; give each flag its own --flag")
    return {name: list(dict.fromkeys(map(_flag_value, values))) or [""] for name, values in axes.items()}


def _flag_value(word: str) -> str:
    return word.lower() if word.lower() in ("true", "false") else word


def _axes(option: str, words: Iterable[str], example: str) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for word in words:
        spelling, values = split_axis(option, word, example)
        name = spelling.strip().replace("-", "_")
        if not name.isidentifier() or not (values or option == "--flag"):
            raise InputError(f"{option} {word}: write NAME=V1,V2, such as {example}")
        if any(len(re.findall(r"[(\[{]", each)) != len(re.findall(r"[)\]}]", each)) for each in values):
            raise InputError(f"{option} {word}: commas part the values, so write no brackets: 1,2 or 4x8,8x4")
        if name in axes:
            raise InputError(f"{option}: {name} is varied twice")
        axes[name] = [each.strip() for each in values]
    return axes
