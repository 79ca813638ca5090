"""The library's entry points. Heavy parts are imported only when one is called."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autoreorder.figures import FrontierPoint
from autoreorder.hlo.module import Module
from autoreorder.options import Options, Use, takes_options

if TYPE_CHECKING:
    import threading
    from collections.abc import Callable

    from autoreorder.hlo.reader import Source
    from autoreorder.report.results import Analysis, Result

Path = str | os.PathLike[str]


def load(source: Source) -> Module:
    """Reads HLO text or a proto, compressed or not, from a file, a dump folder or `-` for standard input.

    It also takes the bytes of such a file, HLO text itself, or a compiled JAX function.
    """
    from autoreorder.hlo.reader import read_module

    return read_module(source)


def save(module: Module, path: Path) -> None:
    """Writes a module in its input's form. A file is replaced whole or not at all; `-` is standard output."""
    from autoreorder.hlo.writer import write_module

    _require_modules(module)
    write_module(module, path)


@takes_options(Use.OPTIMIZE)
def optimize(
    module: Module,
    *,
    frontier: bool = False,
    progress: Callable[[float], None] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Result:
    """Finds a better legal order. The options are those of `autoreorder optimize`.

    `memory_limit` is `"input"`, `"none"` or None, bytes, or a size such as `"40GB"`. With `frontier`, it also searches
    at other memory limits. `progress` is called with the share of the budget that is spent. Setting `stop` ends the
    search with the best order so far.

    Raises `InputError` for a bad file or option, and `NoLegalOrderError` if no order meets the limits.
    """
    from autoreorder import search
    from autoreorder.report.describe import describe
    from autoreorder.search.baseline import prepare
    from autoreorder.search.frontier import with_frontier

    _require_modules(module)
    chosen, points = Options.of(Use.OPTIMIZE, options), tuple[FrontierPoint, ...]()
    if frontier:
        outcome, points = with_frontier(prepare(module, chosen.target, chosen.profile), chosen.goal, progress, stop)
    else:
        outcome = search.run(module, chosen.goal, chosen.target, chosen.profile, progress=progress, stop=stop)
    result = describe(outcome, hints=True, stop=stop)
    return replace(result, frontier=points, tokens_per_step=chosen.tokens_per_step, model_flops=chosen.model_flops)


@takes_options(Use.ANALYZE)
def analyze(module: Module, **options: Any) -> Analysis:
    """Prices a module in the order that it has, and bounds what any other order could reach."""
    from autoreorder.report.describe import describe_input
    from autoreorder.search.baseline import prepare

    _require_modules(module)
    chosen = Options.of(Use.ANALYZE, options)
    found = describe_input(prepare(module, chosen.target, chosen.profile, as_written=True), chosen.goal)
    return replace(found, tokens_per_step=chosen.tokens_per_step, model_flops=chosen.model_flops)


@takes_options(Use.CHECK)
def check(module: Module, reordered: Module, **options: Any) -> list[str]:
    """Each reason why `reordered` may not run in place of `module`, as a sentence. Empty if it may."""
    from autoreorder import verify

    _require_modules(module, reordered)
    chosen = Options.of(Use.CHECK, options)
    return verify.find_faults(module, reordered, verify.Rules.of(chosen.target, chosen.rewrite))


def _require_modules(*modules: object) -> None:
    for each in modules:
        if not isinstance(each, Module):
            raise TypeError(
                f"expected a module from autoreorder.load, or a result's .module, not {type(each).__name__}"
            )
