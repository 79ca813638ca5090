"""What a tune is asked to cover, from the words of its command."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autoreorder.compiler.mock_devices import target_config, topology
from autoreorder.errors import InputError, as_input_error
from autoreorder.job.compile_facts import flags_from_environment
from autoreorder.options.values import parse_tokens
from autoreorder.studies.rows import distinct_names
from autoreorder.studies.sweep.settings import split_axis
from autoreorder.studies.tune.flags import BASE, XlaFlags
from autoreorder.studies.tune.program import UserProgram, knob_value, placeholders
from autoreorder.studies.tune.rows import OWN_COLUMNS
from autoreorder.studies.tune.stablehlo import StableHlo
from autoreorder.studies.tune.worker import JAX_VARIABLES, Setting
from cost_models import Cluster, load_cluster

MAX_POINTS = 10_000  # each is a compile of seconds to minutes


@dataclass(frozen=True)
class Grid:
    program: UserProgram
    settings: list[Setting]
    base: XlaFlags  # what every point has
    flag_sets: list[XlaFlags]  # empty: none was named
    options: dict[str, Any]  # of the pass
    environment: tuple[tuple[str, str], ...]


@as_input_error()
def grid_of(
    program: UserProgram,
    options: dict[str, Any],
    *,
    clusters: Sequence[str],
    nodes: Sequence[str] = (),
    vary: Sequence[str] = (),
    flags: Sequence[str] = (),
    description: str | None = None,
    tokens: str | None = None,
) -> Grid:
    knobs, flag_axes, counts = _knobs(vary, program), _flags(flags), _node_counts(nodes)
    loaded = {word: load_cluster(word) for word in clusters}
    count = len(loaded) * max(len(counts), 1) * math.prod(map(len, (*knobs.values(), *flag_axes.values())))
    if count > MAX_POINTS:
        raise InputError(f"the tune has {count:,} points, more than the limit of {MAX_POINTS:,}")
    if description and len({each.gpu for each in loaded.values()}) > 1:
        raise InputError("--gpu-target-config describes one GPU, but the clusters have several")
    if program.stablehlo and options.get("remat") == "auto":
        raise InputError(f"{program.name}: --remat auto edits the JAX program, so it needs a function or a command")
    settings = []
    for name, (word, cluster) in zip(distinct_names([c.name for c in loaded.values()]), loaded.items(), strict=True):
        described = target_config(cluster, description)
        for each in _nodes_of_file(program, cluster, counts) if program.stablehlo else counts or [1]:
            topology(cluster, each)  # for its message, before any work
            settings += [Setting(name, word, cluster, described, each, values) for values in _combinations(knobs)]
    settings = [replace(each, tokens=_tokens(tokens, each)) for each in settings] if tokens else settings
    own = {name: value for name, value in flags_from_environment().items() if not name.startswith("xla_dump_")}
    flag_sets: list[XlaFlags] = list(map(dict, _combinations(flag_axes))) if flag_axes else []
    return Grid(program, settings, {**BASE, **own}, flag_sets, options, _jax_environment())


def _jax_environment() -> tuple[tuple[str, str], ...]:
    """Without those that would send a compile to a real device, to a cache or to a dump."""
    others = ("JAX_PLATFORM", "JAX_DUMP_", "JAX_COMPILATION_CACHE")
    found = (each for each in os.environ.items() if each[0].startswith(JAX_VARIABLES))
    return tuple(sorted(each for each in found if not each[0].startswith(others)))


def _combinations(axes: Mapping[str, Sequence[str]]) -> Iterator[tuple[tuple[str, str], ...]]:
    return (tuple(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _node_counts(words: Iterable[str]) -> list[int]:
    counts = [each.strip() for word in words for each in word.split(",") if each.strip()]
    if wrong := [each for each in counts if not (each.isdecimal() and len(each) < 10 and int(each))]:
        raise InputError(
            f"--nodes takes whole numbers from 1, not {wrong[0]!r}. Give the step before it, or after two hyphens"
        )
    return list(dict.fromkeys(map(int, counts)))


def _nodes_of_file(program: UserProgram, cluster: Cluster, counts: Sequence[int]) -> list[int]:
    gpus = StableHlo(program.stablehlo, program.name).device_count
    nodes = math.ceil(gpus / cluster.gpus_per_node)
    if set(counts) - {nodes}:
        raise InputError(f"{program.name} was lowered for {gpus} GPUs, so --nodes can only be {nodes}")
    return [nodes]


def _tokens(product: str, setting: Setting) -> int | None:
    if "*" not in product and "{" not in product:
        return parse_tokens(product)
    factors = [knob_value(each.strip()) for each in setting.filled(product).split("*")]
    if wrong := [each for each in factors if isinstance(each, str | bool)]:
        raise InputError(f"--tokens-per-step {product}: {wrong[0]!r} is neither a number nor a knob in braces")
    return parse_tokens(round(math.prod(map(float, factors))))


def _knobs(words: Iterable[str], program: UserProgram) -> dict[str, list[str]]:
    axes = _axes("--vary", words, "remat=full,dots")
    for name in axes:
        if program.stablehlo:
            raise InputError(f"{program.name}: StableHLO has no knobs; --vary needs FILE.py:FUNCTION or a command")
        if name in ("nodes", "cluster"):
            raise InputError(f"--vary {name}: write --nodes 4 8, and --cluster once for each cluster")
        if name.startswith("xla_") or name in OWN_COLUMNS:
            cause = "a flag of XLA goes after --flag" if name.startswith("xla_") else "the results have such a column"
            raise InputError(f"--vary {name}: not a name for a knob: {cause}")
        if program.command and name not in placeholders(program.command[1:]):
            raise InputError(f"--vary {name}: no argument of the command has {{{name}}}, where its value would go")
    return {name: list({repr(knob_value(v)): v for v in values}.values()) for name, values in axes.items()}


def _flags(words: Iterable[str]) -> dict[str, list[str]]:
    """`NAME=` is the empty value."""
    axes = _axes("--flag", (word.strip().lstrip("-") for word in words), "xla_gpu_memory_limit_slop_factor=80,95")
    for name, values in axes.items():
        if not name.startswith("xla_"):
            raise InputError(f"--flag {name}: XLA's flags begin with xla_; a knob of the function goes after --vary")
        if name == "xla_gpu_autotune_level":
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
