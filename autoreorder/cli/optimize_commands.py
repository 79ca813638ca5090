"""The commands about one module."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from autoreorder import api, files
from autoreorder.cli.console import (
    FILE_OR_STREAM,
    InputFile,
    OutputFile,
    check_writable,
    complain,
    progress_bar,
    stop_on_interrupt,
)
from autoreorder.cli.flags import takes_flags
from autoreorder.errors import InputError
from autoreorder.hlo.module import Module
from autoreorder.hlo.writer import check_output_name, output_warnings
from autoreorder.options import Use
from autoreorder.report.text import printable


@takes_flags(Use.OPTIMIZE)
def optimize(
    module: InputFile,
    /,
    *,
    output: Annotated[str | None, FILE_OR_STREAM, Parameter(name=["--output", "-o"])] = None,
    frontier: bool = False,
    report: OutputFile | None = None,
    trace: OutputFile | None = None,
    plan: OutputFile | None = None,
    export_model: OutputFile | None = None,
    json: bool = False,
    **options: Any,
) -> None:
    """Find a faster order for a module, or one that needs less memory.

    With --rewrite, it also offloads, recomputes and splits. Ctrl-C stops the search and keeps the best order so far.

    Parameters
    ----------
    module
        HLO text or a proto, compressed or not; a dump folder; or - for standard input.
    output
        Where to write the reordered module. With -, it goes to standard output and the table to standard error.
    frontier
        Also search at other memory limits, for the curve of step time against memory.
    report
        Where to write a page with timelines, memory and waits.
    trace
        Where to write the timelines as JSON for Perfetto.
    plan
        Where to write a plan that the compiler pass can replay.
    export_model
        Where to write the program for an outside solver: .pbtxt for CP-SAT, .mps or .lp for the MILP.
    json
        Print one JSON object instead of the table.
    """
    is_piped = output is not None and files.standard_stream(output) == 1
    if is_piped and json:
        raise InputError("-o - and --json both need standard output; give -o a file")
    saved = None if output is None or is_piped else output
    check_writable(
        saved, plan, export_model, report, trace, inputs=(*filter(os.path.isdir, [module]), *_option_files(options))
    )
    check_writable(plan, export_model, report, trace, inputs=(module,))  # only the module may replace itself
    with stop_on_interrupt() as stop, progress_bar("Optimizing") as progress:
        loaded = api.load(module)
        _check_output_names(loaded, saved, export_model)
        result = api.optimize(loaded, frontier=frontier, progress=progress, stop=stop, **options)
        if output:
            api.save(result.module, output)
    plan_warnings = result.save_plan(plan) if plan else []
    if report:
        result.save_report(report)
    if trace:
        result.save_trace(trace)
    unwritten = [] if output else output_warnings(loaded)
    for warning in (each for each in (*result.warnings, *plan_warnings) if each not in unwritten):
        complain("warning", warning)
    if json:
        print(result.to_json())
    else:
        from autoreorder.report.terminal import format_result

        print(format_result(result), file=sys.stderr if is_piped else sys.stdout)
    if not (json or is_piped):
        written = [f"Wrote {path}" for path in (output, plan, report, trace) if path]
        print(
            printable("\n".join(written if output or plan else [*written, "Add -o FILE to save the reordered module."]))
        )
    if export_model:  # last, because the model may turn out too large
        complain("note", f"{export_model} holds the program of computation {result.save_model(export_model)}")


@takes_flags(Use.ANALYZE)
def analyze(
    module: InputFile,
    /,
    *,
    top: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 5,
    report: OutputFile | None = None,
    trace: OutputFile | None = None,
    export_profile: OutputFile | None = None,
    json: bool = False,
    **options: Any,
) -> None:
    """Say where a module waits in the order that it has, why, and what reordering could gain.

    Parameters
    ----------
    module
        HLO text or a proto, compressed or not; a dump folder; or - for standard input.
    top
        How many rows of each list to print: waits, buffers and sums. The JSON has them all.
    report
        Where to write a page with timelines, memory and waits.
    trace
        Where to write the timelines as JSON for Perfetto.
    export_profile
        Where to write our durations as a PGLE profile.
    json
        Print one JSON object instead of the table.
    """
    check_writable(export_profile, report, trace, inputs=(module, *_option_files(options)))
    analysis = api.analyze(api.load(module), **options)
    if export_profile:
        analysis.save_profile(export_profile)
    if report:
        analysis.save_report(report)
    if trace:
        analysis.save_trace(trace)
    for warning in analysis.warnings:
        complain("warning", warning)
    from autoreorder.report.terminal import format_analysis

    print(analysis.to_json() if json else format_analysis(analysis, top))


@takes_flags(Use.CHECK)
def check(module: InputFile, reordered: InputFile, /, **options: Any) -> int:
    """Say whether one module is a legal reordering of another. The exit status is 1 if it is not.

    Parameters
    ----------
    module
        The original.
    reordered
        The same module in another order, rewritten, or as XLA left it after the pass.
    """
    if module == reordered == "-":
        raise InputError("only one of the two modules can come from standard input")
    faults = api.check(api.load(module), api.load(reordered), **options)
    relation = f"a legal reordering of {files.display_name(module)}"
    verdict = f"is not {relation}:" if faults else f"is {relation}."
    print(printable("\n  ".join([f"{files.display_name(reordered)} {verdict}", *faults])))
    return 1 if faults else 0


def _option_files(options: dict[str, Any]) -> list[str]:
    return [path for key in ("profile", "cluster") if (path := options.get(key)) and os.path.exists(path)]


def _check_output_names(module: Module, output: str | None, export_model: Path | None) -> None:
    if output:
        check_output_name(module, output)
    if export_model:
        from autoreorder.solvers.exact.export import backend_for

        backend_for(export_model)
