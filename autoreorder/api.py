"""The library's entry points. Heavy parts are imported only when one is called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from autoreorder.errors import as_input_error
from autoreorder.hlo.module import Module

if TYPE_CHECKING:
    import threading
    from collections.abc import Callable, Iterable

    from autoreorder.lowering.rules import Rules
    from autoreorder.pipeline import Pricing
    from autoreorder.results import Analysis, Result
    from cost_models import Cluster

Path = str | os.PathLike[str]
DEFAULT_CLUSTER = "dgx-h100"


def load(path: Path) -> Module:
    """Reads HLO text or a proto, compressed or not, from a file, a dump folder or `-` for standard input."""
    from autoreorder.hlo.reader import read_module

    return read_module(path)


def save(module: Module, path: Path) -> None:
    """Writes a module in its input's form. A file is replaced whole or not at all; `-` is standard output."""
    from autoreorder.hlo.writer import write_module

    _require_modules(module)
    write_module(module, path)


def optimize(
    module: Module,
    *,
    cluster: Path | Cluster = DEFAULT_CLUSTER,
    profile: Path | None = None,
    memory_limit: str | float | None = "input",
    minimize: str = "time",
    effort: str = "normal",
    solver: str = "auto",
    time_limit: float | None = None,
    ignore_groups: bool = False,
    keep_collective_order: bool = False,
    max_in_flight: int | None = None,
    force_sync: Iterable[str] = (),
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Finds a better legal order. The options are those of `autoreorder optimize`.

    `memory_limit` is `"input"`, `"none"` or None, bytes, or a size such as `"40GB"`. `progress` is called with the
    share of the search's budget that is spent. Setting `stop` ends the search with the best order so far.

    Raises `InputError` for a bad file or option, and `NoLegalOrderError` if no order meets the limits.
    """
    from autoreorder import pipeline
    from autoreorder.solvers.options import SearchOptions

    _require_modules(module)
    options = SearchOptions(minimize, effort, solver, time_limit)
    pipeline.parse_memory_limit(memory_limit)  # a typo should not wait for the lowering
    rules = make_rules(ignore_groups, keep_collective_order, max_in_flight, force_sync)
    study = pipeline.prepare(module, make_pricing(cluster, profile), rules)
    return pipeline.optimize_study(study, memory_limit, options, progress, stop)


def analyze(
    module: Module,
    *,
    cluster: Path | Cluster = DEFAULT_CLUSTER,
    profile: Path | None = None,
    ignore_groups: bool = False,
) -> Analysis:
    """Prices a module in the order that it has, and bounds what any other order could reach."""
    from autoreorder import pipeline

    _require_modules(module)
    return pipeline.analyze_module(module, make_pricing(cluster, profile), make_rules(ignore_groups))


def check(
    module: Module,
    reordered: Module,
    *,
    ignore_groups: bool = False,
    keep_collective_order: bool = False,
    max_in_flight: int | None = None,
    force_sync: Iterable[str] = (),
) -> list[str]:
    """Each reason why `reordered` is not a legal reordering of `module`, as a sentence. Empty if it is one."""
    from autoreorder.lowering.checker import find_faults

    _require_modules(module, reordered)
    return find_faults(module, reordered, make_rules(ignore_groups, keep_collective_order, max_in_flight, force_sync))


def _require_modules(*modules: object) -> None:
    for each in modules:
        if not isinstance(each, Module):
            raise TypeError(
                f"expected a module from autoreorder.load, or a result's .module, not {type(each).__name__}"
            )


def make_rules(
    ignore_groups: bool = False,
    keep_collective_order: bool = False,
    max_in_flight: int | None = None,
    force_sync: Iterable[str] = (),
) -> Rules:
    from autoreorder.lowering.rules import Rules

    listed = [force_sync] if isinstance(force_sync, str) else force_sync
    kinds = frozenset(kind.strip().lower().replace("_", "-") for each in listed for kind in each.split(","))
    return Rules(ignore_groups, keep_collective_order, max_in_flight, kinds)


def make_pricing(cluster: Path | Cluster, profile: Path | None) -> Pricing:
    from autoreorder.durations.profile import read_profile
    from autoreorder.pipeline import Pricing
    from cost_models import load_cluster

    with as_input_error():
        loaded = load_cluster(cluster)
    return Pricing(loaded, None if profile is None else read_profile(profile))
