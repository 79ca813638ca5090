"""The commands about one module."""

from __future__ import annotations

import json as json_text
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from autoreorder import api, files
from autoreorder.cli.console import FILE_OR_STREAM, InputFile, check_writable, complain, progress_bar, stop_on_interrupt
from autoreorder.errors import InputError
from autoreorder.hlo.module import Module
from autoreorder.report.text import printable
from autoreorder.results import Figures, Result
from autoreorder.solvers.options import SearchOptions

if TYPE_CHECKING:
    from autoreorder.explain.explanation import Explanation
    from autoreorder.pipeline import Study


def optimize(
    module: InputFile,
    /,
    *,
    output: Annotated[str | None, FILE_OR_STREAM, Parameter(name=["--output", "-o"])] = None,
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
    frontier: bool = False,
    report: Path | None = None,
    trace: Path | None = None,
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
        Where to write the reordered module. With -, it goes to standard output and the table to standard error.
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
    frontier
        Also search at other memory limits, for the curve of step time against memory.
    report
        Where to write a page with timelines, memory and waits.
    trace
        Where to write the timelines as JSON for Perfetto.
    plan
        Where to write a plan that `autoreorder.jax.install` can replay.
    export_model
        Where to write the program for an outside solver: .pbtxt for CP-SAT, .mps or .lp for the MILP.
    json
        Print one JSON object instead of the table.
    """
    is_piped = output == "-"
    if is_piped and json:
        raise InputError("-o - and --json both need standard output; give -o a file")
    saved = None if output is None or is_piped else Path(output)
    check_writable(saved, plan, export_model, report, trace, inputs=(profile, _if_file(cluster)))
    check_writable(plan, export_model, report, trace, inputs=(module,))  # only the module may replace itself
    with stop_on_interrupt() as stop, progress_bar("Optimizing") as progress:
        loaded = api.load(module)
        _check_output_names(loaded, saved, export_model)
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
        _write_plan(result, plan)
    curve = _frontier(result, SearchOptions(minimize, effort, solver, time_limit)) if frontier else {}
    from autoreorder.explain.robustness import assess
    from autoreorder.report.as_json import result_json
    from autoreorder.report.terminal import format_result

    robustness = assess(result._study)
    if report or trace:
        from autoreorder.explain.explanation import explain_result
        from autoreorder.report.page import result_page

        explanations = explain_result(result)
        _write_trace(trace, result._study, explanations)
        if report:
            files.write_bytes(report, result_page(result, explanations, robustness, curve).encode())
    for warning in result.warnings:
        complain("warning", warning)
    if json:
        print(json_text.dumps(result_json(result, robustness, curve), indent=1))
    else:
        print(format_result(result, robustness, curve), file=sys.stderr if is_piped else sys.stdout)
    if not (json or is_piped):
        print(printable(f"Wrote {output}" if output else "Add -o FILE to save the reordered module."))
    if export_model:  # last, because the model may turn out too large
        _export_model(result, export_model, minimize)


def analyze(
    module: InputFile,
    /,
    *,
    cluster: str = api.DEFAULT_CLUSTER,
    profile: str | None = None,
    memory_limit: Annotated[str, Parameter(allow_leading_hyphen=True)] = "input",
    ignore_groups: bool = False,
    top: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 5,
    report: Path | None = None,
    trace: Path | None = None,
    export_profile: Path | None = None,
    json: bool = False,
) -> None:
    """Say where a module waits in the order that it has, why, and what reordering could gain.

    Parameters
    ----------
    module
        HLO text or a proto, compressed or not; a dump folder; or - for standard input.
    cluster
        A preset (see `autoreorder clusters`) or a cluster file.
    profile
        Measured durations: a PGLE profile or an .xplane.pb trace.
    memory_limit
        The limit that a wait may be blamed on: input, none, or a size such as 40GB.
    ignore_groups
        Drop the scheduling groups from the bound and the reasons.
    top
        How many waits and buffers to print. The JSON has them all.
    report
        Where to write a page with timelines, memory and waits.
    trace
        Where to write the timelines as JSON for Perfetto.
    export_profile
        Where to write our durations as a PGLE profile.
    json
        Print one JSON object instead of the table.
    """
    check_writable(export_profile, report, trace, inputs=(module, profile, _if_file(cluster)))
    analysis = api.analyze(api.load(module), cluster=cluster, profile=profile, ignore_groups=ignore_groups)
    from autoreorder.explain.explanation import explain_analysis
    from autoreorder.pipeline import resolve_memory_limit
    from autoreorder.report.as_json import analysis_json
    from autoreorder.report.exported_profile import exported_profile
    from autoreorder.report.page import analysis_page
    from autoreorder.report.terminal import format_analysis

    study = replace(analysis._study, memory_limit=resolve_memory_limit(memory_limit, analysis._study))
    analysis = replace(analysis, _study=study)
    explanation = explain_analysis(analysis)
    if export_profile:
        files.write_bytes(export_profile, exported_profile(study).encode())
    if report:
        files.write_bytes(report, analysis_page(analysis, explanation).encode())
    _write_trace(trace, study, [explanation])
    for warning in analysis.warnings:
        complain("warning", warning)
    if json:
        print(json_text.dumps(analysis_json(analysis, explanation), indent=1))
    else:
        print(format_analysis(analysis, explanation, top))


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
    if module == reordered == "-":
        raise InputError("only one of the two modules can come from standard input")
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


def _if_file(cluster: str) -> str | None:
    return cluster if os.path.isfile(cluster) else None


def _frontier(result: Result, options: SearchOptions) -> dict[str, Figures]:
    from autoreorder.frontier import trace_frontier

    if result.interrupted:
        return {}
    with stop_on_interrupt() as stop, progress_bar("Tracing the frontier") as progress:
        return trace_frontier(result, options, progress, stop)


def _write_plan(result: Result, path: Path) -> None:
    from autoreorder.compiler.plans import write_plan
    from autoreorder.rewrites.inlining import inline_calls

    write_plan(result, path)
    if inline_calls(result.source) is not result.source:
        complain("warning", f"{path} has the module's calls inlined, so it will not fit a compile that keeps them")


def _write_trace(path: Path | None, study: Study, explanations: list[Explanation]) -> None:
    from autoreorder.report.perfetto import format_trace

    if path:
        files.write_bytes(path, format_trace(study, explanations).encode())


def _check_output_names(module: Module, output: Path | None, export_model: Path | None) -> None:
    from autoreorder.hlo.writer import check_output_name

    if output:
        check_output_name(module, output)
    if export_model:
        from autoreorder.solvers.exact.export import backend_for

        backend_for(export_model)


def _export_model(result: Result, path: Path, minimize: str) -> None:
    from autoreorder.solvers.exact.export import export_model

    study = result._study
    assert study.after
    name, data = export_model(study.after, study.before, study.memory_limit, minimize == "memory", path)
    files.write_bytes(path, data)
    complain("note", f"{path} holds the program of computation {name}")
