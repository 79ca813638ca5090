"""The commands about one module."""

from __future__ import annotations

import json as json_text
import os
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from autoreorder import api, files
from autoreorder.cli.console import InputFile, complain, progress_bar, stop_on_interrupt
from autoreorder.errors import InputError
from autoreorder.hlo.module import Module
from autoreorder.report.text import printable
from autoreorder.results import Result


def optimize(
    module: InputFile,
    /,
    *,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"])] = None,
    cluster: str = api.DEFAULT_CLUSTER,
    profile: str | None = None,
    memory_limit: Annotated[str, Parameter(allow_leading_hyphen=True)] = "input",
    minimize: Literal["time", "memory"] = "time",
    effort: Literal["low", "normal", "high"] = "normal",
    solver: Literal["auto", "local-search", "cp-sat", "milp"] = "auto",
    time_limit: float | None = None,
    ignore_groups: bool = False,
    keep_collective_order: bool = False,
    max_in_flight: int | None = None,
    force_sync: list[str] | None = None,
    plan: Path | None = None,
    export_model: Path | None = None,
    json: bool = False,
) -> None:
    """Find a better order for a module. Ctrl-C stops the search and keeps the best order so far.

    Parameters
    ----------
    module
        HLO text or a proto, compressed or not; a dump folder; or - for standard input.
    output
        Where to write the reordered module.
    cluster
        A preset (see `autoreorder clusters`) or a cluster file.
    profile
        Measured durations: a PGLE profile or an .xplane.pb trace.
    memory_limit
        The most temporary bytes for each GPU: input, none, or a size such as 40GB. Arguments and results do not count.
    minimize
        With memory: the least peak within the input's step time.
    effort
        How much work the search may do.
    solver
        The default combines local search and CP-SAT.
    time_limit
        Seconds of search. This gives up determinism, so use it offline only.
    ignore_groups
        Drop the scheduling groups, to see what they cost.
    keep_collective_order
        For jobs whose ranks run different modules.
    max_in_flight
        The most collectives that may be queued at once.
    force_sync
        A kind of collective to leave synchronous, such as all-reduce. May be repeated.
    plan
        Where to write a plan that `autoreorder.jax.install` can replay.
    export_model
        Where to write the program for an outside solver: .pbtxt for CP-SAT, .mps or .lp for the MILP.
    json
        Print one JSON object instead of the table.
    """
    _check_writable(output, plan, export_model)
    with stop_on_interrupt() as stop, progress_bar("Optimizing") as progress:
        loaded = api.load(module)
        _check_output_names(loaded, output, export_model)
        result = api.optimize(
            loaded,
            cluster=cluster,
            profile=profile,
            memory_limit=memory_limit,
            minimize=minimize,
            effort=effort,
            solver=solver,
            time_limit=time_limit,
            ignore_groups=ignore_groups,
            keep_collective_order=keep_collective_order,
            max_in_flight=max_in_flight,
            force_sync=force_sync or (),
            progress=progress,
            stop=stop,
        )
        if output:
            api.save(result.module, output)
    if plan:
        from autoreorder.compiler.plans import write_plan

        write_plan(result, plan)
    if export_model:
        _export_model(result, export_model, minimize)
    from autoreorder.report.summary import format_result, result_json

    for warning in result.warnings:
        complain("warning", warning)
    written = f"Wrote {output}" if output else "Add -o FILE to save the reordered module."
    print(json_text.dumps(result_json(result), indent=1) if json else f"{format_result(result)}\n{printable(written)}")


def analyze(
    module: InputFile,
    /,
    *,
    cluster: str = api.DEFAULT_CLUSTER,
    profile: str | None = None,
    ignore_groups: bool = False,
    export_profile: Path | None = None,
    json: bool = False,
) -> None:
    """Price a module in the order that it has, and say what reordering could gain.

    Parameters
    ----------
    module
        HLO text or a proto, compressed or not; a dump folder; or - for standard input.
    cluster
        A preset (see `autoreorder clusters`) or a cluster file.
    profile
        Measured durations: a PGLE profile or an .xplane.pb trace.
    ignore_groups
        Drop the scheduling groups from the bound.
    export_profile
        Where to write our durations as a PGLE profile.
    json
        Print one JSON object instead of the table.
    """
    _check_writable(export_profile)
    analysis = api.analyze(api.load(module), cluster=cluster, profile=profile, ignore_groups=ignore_groups)
    from autoreorder.report.exported_profile import exported_profile
    from autoreorder.report.summary import analysis_json, format_analysis

    if export_profile:
        files.write_bytes(export_profile, exported_profile(analysis._study).encode())
    for warning in analysis.warnings:
        complain("warning", warning)
    print(json_text.dumps(analysis_json(analysis), indent=1) if json else format_analysis(analysis))


def check(
    module: InputFile,
    reordered: InputFile,
    /,
    *,
    ignore_groups: bool = False,
    keep_collective_order: bool = False,
    max_in_flight: int | None = None,
    force_sync: list[str] | None = None,
) -> int:
    """Say whether one module is a legal reordering of another. The exit status is 1 if it is not.

    Parameters
    ----------
    module
        The original.
    reordered
        The same module in another order.
    ignore_groups
        Do not check the scheduling groups.
    keep_collective_order
        Also require the original's order of collectives.
    max_in_flight
        Also require that no more collectives than this are queued at once.
    force_sync
        Also require this kind of collective to be synchronous. May be repeated.
    """
    faults = api.check(
        api.load(module),
        api.load(reordered),
        ignore_groups=ignore_groups,
        keep_collective_order=keep_collective_order,
        max_in_flight=max_in_flight,
        force_sync=force_sync or (),
    )
    verdict = (
        f"{files.display_name(reordered)} is {'not ' * bool(faults)}a legal reordering of {files.display_name(module)}"
    )
    print(printable("\n  ".join([verdict + (":" if faults else "."), *faults])))
    return 1 if faults else 0


def _check_writable(*paths: Path | None) -> None:
    """Before the search, so that a mistyped folder does not cost its result."""
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"{path}: cannot be written: it is a folder")
        if not path.parent.is_dir():
            raise InputError(f"{path}: cannot be written: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"{path}: cannot be written: permission denied")


def _check_output_names(module: Module, output: Path | None, export_model: Path | None) -> None:
    from autoreorder.hlo.writer import check_output_name

    if output:
        check_output_name(module, output)
    if export_model:
        from autoreorder.solvers.export import backend_for

        backend_for(export_model)


def _export_model(result: Result, path: Path, minimize: str) -> None:
    from autoreorder.solvers.export import export_model

    study = result._study
    assert study.after
    name, data = export_model(study.after, study.before, study.memory_limit, minimize == "memory", path)
    files.write_bytes(path, data)
    complain("note", f"{path} holds the program of computation {name}")
