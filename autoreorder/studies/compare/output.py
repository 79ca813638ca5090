"""A comparison as the terminal's text, and as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict

from autoreorder.durations.fitting.fits import Fit
from autoreorder.report.text import Table, aligned, counted, format_change, format_time, one_line
from autoreorder.studies.compare.comparison import Comparison, Gain, TracedRun

JSON_VERSION = 1
_NOT_IN_JSON = ("timeline", "prediction")

Passage = Table | str


def comparison_json(comparison: Comparison) -> str:
    """Keys are only ever added, unless the version changes."""
    document = {
        "version": JSON_VERSION,
        "cluster": comparison.cluster.name,
        "runs": [
            {key: value for key, value in vars(run).items() if key not in _NOT_IN_JSON} for run in comparison.runs
        ],
        "gain": comparison.gain,
        "overlap": _overlap(comparison.fits),
        "fits": comparison.fits,
        "warnings": comparison.warnings,
    }
    return json.dumps(document, indent=1, default=asdict)


def trials_json(records: list[dict[str, object]]) -> str:
    return json.dumps({"version": JSON_VERSION, "trials": records}, indent=1)


def _overlap(fits: list[Fit]) -> dict[str, object]:
    """The pair of the link that has the most data. A factor that no data shows is null."""
    own = sorted((fit for fit in fits if "_overlap_" in fit.key), key=lambda fit: fit.time_us)
    link = own[-1].key.partition("_")[0] if own else None
    values = {fit.key: fit.value for fit in own}
    return {side: values.get(f"{link}_overlap_{side}") for side in ("kernel", "collective")} | {"link": link}


def format_comparison(comparison: Comparison, top: int) -> str:
    blocks: list[Passage] = []
    for run in comparison.runs:
        blocks += [run_title(run), *run_blocks(run, comparison.cluster.name, top)]
    blocks += [*fit_blocks(comparison.fits), *gain_blocks(comparison.gain)]
    return "\n\n".join("\n".join(aligned(each)) if isinstance(each, Table) else one_line(each) for each in blocks)


def run_title(run: TracedRun) -> str:
    skipped = f", and {run.skipped_steps} left out as warm-up or stalled" if run.skipped_steps else ""
    gpus = counted(run.gpus, "GPU") if run.gpus >= run.devices else f"{run.gpus:,} of {run.devices:,} GPUs"
    return f"{run.module} in {run.trace}: {counted(len(run.steps_us), 'step')} on {gpus}{skipped}"


def run_blocks(run: TracedRun, cluster: str, top: int) -> list[Passage]:
    return [_steps(run, cluster), _remarks(run), _kinds(run), *([_misses(run, top)] if top else [])]


def _steps(run: TracedRun, cluster: str) -> Table:
    predictions = {
        f"Predicted for {cluster}": (run.predicted_step_us, run.predicted_exposed_us),
        "Predicted with the fitted cluster": (run.fitted_step_us, run.fitted_exposed_us),
        "Predicted with the trace as profile": (run.replayed_step_us, run.replayed_exposed_us),
    }
    rows = [("Measured", format_time(run.measured_step_us), "", format_time(run.measured_exposed_us))]
    for label, (step_us, exposed_us) in predictions.items():
        rows.append(
            (label, format_time(step_us), format_change(run.measured_step_us, step_us), format_time(exposed_us))
        )
    return Table(("", "Step time", "Error", "Exposed communication"), "<>>>", rows)


def _remarks(run: TracedRun) -> str:
    remarks = []
    if len(run.steps_us) > 1:
        remarks.append(f"The steps took {format_time(min(run.steps_us))} to {format_time(max(run.steps_us))}.")
    remarks.append(f"For {format_time(run.measured_idle_us)} of a step, nothing ran.")
    if run.measured_wait_us is not None:
        remarks.append(f"A GPU waited {format_time(run.measured_wait_us)} for the slowest, on average.")
    return " ".join(remarks)


def _kinds(run: TracedRun) -> Table:
    rows = [
        (
            each.kind,
            f"{each.instructions:,}",
            format_time(each.measured_us),
            format_time(each.modelled_us),
            format_change(each.measured_us, each.modelled_us),
            f"{each.absolute_error_us / each.measured_us:.1%}" if each.measured_us else "",
        )
        for each in run.errors_by_kind
    ]
    return Table(
        ("Kind of work", "Instructions", "Measured alone", "Modelled", "Error", "Absolute error"), "<>>>>>", rows
    )


def _misses(run: TracedRun, top: int) -> Table:
    rows = [
        (
            each.name,
            each.kind,
            f"{each.runs:,.4g}",
            format_time(each.measured_us),
            format_time(each.modelled_us),
            ("-" if each.error_us < 0 else "+") + format_time(abs(each.error_us)),
            each.source,
        )
        for each in run.misses[:top]
    ]
    header = ("The worst misses", "Kind", "Runs", "Measured", "Modelled", "Each step", "Source")
    return Table(header, "<<>>>><", rows)


def fit_blocks(fits: list[Fit]) -> list[Passage]:
    rows = [
        (
            fit.key,
            f"{fit.before:g}",
            f"{fit.value:g}",
            f"{fit.interval[0]:g} to {fit.interval[1]:g}" if fit.interval else "",
            f"{counted(fit.samples, 'run')} of {counted(fit.instructions, 'instruction')}, {format_time(fit.time_us)}",
            fit.basis,
        )
        for fit in fits
    ]
    blocks: list[Passage] = [Table(("Cluster key", "Was", "Fitted", "90% interval", "Data", "Method"), "<>>><<", rows)]
    if not any("_overlap_" in fit.key for fit in fits):
        blocks.append("No kernel ran long enough beside a collective, so the overlap factors stay as they were.")
    return blocks


def gain_blocks(gain: Gain | None) -> list[Passage]:
    if gain is None:
        return []
    spread = "" if gain.uncertainty is None else f"give or take {gain.uncertainty:.1%}"
    rows = [("Measured gain", f"{gain.measured:.1%}", spread), ("Predicted gain", f"{gain.predicted:.1%}", "")]
    if gain.predicted_from_trace is not None:
        rows.append(("Predicted from the first trace", f"{gain.predicted_from_trace:.1%}", ""))
    return [Table((), "<><", rows), _verdict(gain)]


def _verdict(gain: Gain) -> str:
    if abs(gain.measured) <= (gain.uncertainty or 0):
        return "The runs differ by no more than their steps vary; trace more steps to tell them apart."
    unsure = " A run has only one step, so the noise is unknown." if gain.uncertainty is None else ""
    return f"The second run's step is {abs(gain.measured):.1%} {'shorter' if gain.measured > 0 else 'longer'}.{unsure}"
