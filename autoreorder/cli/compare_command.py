"""The command that checks predictions against traces."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from cyclopts import Parameter, validators

from autoreorder import files
from autoreorder.cli.console import InputFile, OutputFile, check_writable, complain
from autoreorder.cli.flags import takes_flags
from autoreorder.errors import InputError
from autoreorder.options import Options, Use
from autoreorder.report.text import counted, one_line
from cost_models import format_cluster


@takes_flags(Use.COMPARE)
def compare(
    *runs: InputFile,
    output: Annotated[OutputFile | None, Parameter(name=["--output", "-o"])] = None,
    top: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 5,
    report: OutputFile | None = None,
    json: bool = False,
    **options: Any,
) -> None:
    """Check predictions against traces or trials: did it help, and was the prediction right?

    With no --cluster, a cluster with the trace's GPU is taken.

    Parameters
    ----------
    runs
        One run or two, each as MODULE TRACE. A trace is an .xplane.pb or an nsys-jax archive, or a folder with one
        for each process. One that holds its module needs no MODULE. Or the files that `run --trial --record` wrote.
    output
        Where to write the cluster file that is fitted to the traces.
    top
        How many of the worst misses to print. The JSON has them all.
    report
        Where to write a page with each measured timeline above the simulated one.
    json
        Print one JSON object instead of the tables.
    """
    from autoreorder.studies.compare import comparison, inputs, records
    from autoreorder.studies.compare.output import comparison_json, format_comparison, trials_json

    if any(map(records.holds_records, runs)):
        if output or report or options:
            raise InputError("records take no option but --json; for a fitted cluster, give the job --dump-to")
        trials = records.read_trials(runs)
        print(trials_json(trials) if json else records.format_trials(trials))
        return
    check_writable(output, report, inputs=(*runs, options.get("profile")))
    chosen, pairs = Options.of(Use.COMPARE, options), inputs.read_pairs(runs)
    if "cluster" not in options:
        chosen = replace(chosen, cluster=inputs.cluster_for(pairs[0].trace, chosen.cluster))
    found = comparison.compare(pairs, chosen)
    if output:
        steps = counted(sum(len(run.steps_us) for run in found.runs), "traced step")
        names = {"name": output.name.split(".toml")[0], "description": f"{found.cluster.name}, fitted to {steps}"}
        files.write_bytes(output, format_cluster(found.fitted_cluster.with_values(names)).encode(errors="replace"))
    if report:
        from autoreorder.studies.compare.page import comparison_page

        files.write_bytes(report, comparison_page(found, top).encode())
    for warning in found.warnings:
        complain("warning", warning)
    if json:
        print(comparison_json(found))
    else:
        print(
            format_comparison(found, top), *(one_line(f"Wrote {path}") for path in (output, report) if path), sep="\n"
        )
