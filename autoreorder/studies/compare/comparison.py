"""Sets one run or two beside their predictions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median, variance

from autoreorder.durations.fitting.cluster import fitted_cluster
from autoreorder.durations.fitting.fits import Fit
from autoreorder.durations.fitting.traced import Traced, traced
from autoreorder.durations.traces.measurement import Factors
from autoreorder.durations.traces.timeline import MeasuredTimeline, measured_timeline
from autoreorder.errors import InputError
from autoreorder.hlo.loops import with_trip_counts
from autoreorder.hlo.module import Module
from autoreorder.options import Options
from autoreorder.report.describe import describe_input
from autoreorder.report.results import Analysis
from autoreorder.search.baseline import Baseline, prepare
from autoreorder.studies.compare.inputs import RunFiles
from autoreorder.studies.compare.misses import KindError, Miss, by_kind, misses
from cost_models import Cluster
from cost_models.hardware import gpu_named

_WELL_COVERED = 0.9  # of the second module's time, by the first run's trace
_STANDARD_ERRORS = 2  # to either side of a measured gain


@dataclass(frozen=True)
class TracedRun:
    """One module and its trace. Measured figures are medians over the steady steps."""

    module: str
    trace: str
    gpus: int  # in the trace
    devices: int  # of the module
    steps_us: tuple[float, ...]
    skipped_steps: int
    measured_step_us: float
    measured_exposed_us: float
    measured_idle_us: float
    measured_wait_us: float | None  # of a mean GPU for the last one, in a step; None with one GPU
    predicted_step_us: float
    predicted_exposed_us: float
    fitted_step_us: float  # predicted with the fitted cluster
    fitted_exposed_us: float
    replayed_step_us: float  # predicted with this trace as the profile
    replayed_exposed_us: float
    matched_share: float
    errors_by_kind: list[KindError]
    misses: list[Miss]
    timeline: MeasuredTimeline = field(repr=False)
    prediction: Analysis = field(repr=False)


@dataclass(frozen=True)
class Gain:
    """Shares of the first run's step that the second saves. They are negative for a loss."""

    measured: float
    uncertainty: float | None  # to either side, from the spread of the steps; None unless both runs have several
    predicted: float
    predicted_from_trace: float | None  # with the first run's trace as the profile of both, if it fits both


@dataclass(frozen=True)
class Comparison:
    runs: list[TracedRun]
    gain: Gain | None
    fits: list[Fit]
    cluster: Cluster
    fitted_cluster: Cluster
    warnings: list[str]


def compare(pairs: Sequence[RunFiles], options: Options) -> Comparison:
    cluster = options.cluster
    traces = [traced(*pair, cluster, dict(options.trip_count)) for pair in pairs]
    _refuse_unknown_loops(traces, options)
    options = replace(options, trip_count=())
    fitted, fits, factors = fitted_cluster(traces, cluster)
    warnings = [warning for each in traces for warning in (*each.warnings, *_gpu_warnings(each, cluster))]
    runs = [_run(each, options, fitted, factors, warnings) for each in traces]
    gain = _gain(runs, traces, options) if len(runs) == 2 else None
    return Comparison(runs, gain, fits, cluster, fitted, list(dict.fromkeys(warnings)))


def _refuse_unknown_loops(traces: Sequence[Traced], options: Options) -> None:
    """The two modules may name a loop differently, so each count need only fit one of them."""
    for name, count in options.trip_count:
        try:
            with_trip_counts(traces[0].module, {name: count})
        except InputError:
            with_trip_counts(traces[-1].module, {name: count})


def _gpu_warnings(run: Traced, cluster: Cluster) -> list[str]:
    if not run.trace.gpu or gpu_named(run.trace.gpu) == cluster.gpu:
        return []
    return [f"{run.trace.source}: it was recorded on an {run.trace.gpu}, but {cluster.name} has the {cluster.gpu}"]


def _run(run: Traced, options: Options, fitted: Cluster, factors: Factors, warnings: list[str]) -> TracedRun:
    prediction = describe_input(_predicted(run.module, options), options.goal)
    refitted = _predicted(run.module, replace(options, cluster=fitted, overlap=None)).figures
    replay = _predicted(run.module, replace(options, profile=run.trace))
    warnings += [*prediction.warnings, *replay.warnings]
    measured, all_misses = run.measured, misses(run, factors)
    steps_us = tuple(step.time_ns / 1000 for step in measured.steps)
    wait_us = sum(wait.ns for wait in run.waits) / 1000 / measured.rank_count / len(steps_us)
    return TracedRun(
        module=run.module.name,
        trace=run.trace.source,
        gpus=measured.rank_count,
        devices=measured.device_count,
        steps_us=steps_us,
        skipped_steps=measured.skipped_steps,
        measured_step_us=median(steps_us),
        measured_exposed_us=run.exposed_us,
        measured_idle_us=run.idle_us,
        measured_wait_us=wait_us if run.waits else None,
        predicted_step_us=prediction.step_us,
        predicted_exposed_us=prediction.exposed_us,
        fitted_step_us=refitted.step_us,
        fitted_exposed_us=refitted.exposed_us,
        replayed_step_us=replay.figures.step_us,
        replayed_exposed_us=replay.figures.exposed_us,
        matched_share=run.matched_share,
        errors_by_kind=by_kind(all_misses),
        misses=all_misses,
        timeline=measured_timeline(measured),
        prediction=prediction,
    )


def _predicted(module: Module, options: Options) -> Baseline:
    return prepare(module, options.target, options.profile, as_written=True)


def _gain(runs: list[TracedRun], traces: list[Traced], options: Options) -> Gain:
    before, after = runs
    uncertainty = None
    if all(len(run.steps_us) > 1 for run in runs):
        error_us = math.sqrt(sum(variance(run.steps_us) / len(run.steps_us) for run in runs))
        uncertainty = _STANDARD_ERRORS * error_us / before.measured_step_us
    moved = _predicted(traces[1].module, replace(options, profile=traces[0].trace))
    coverage = moved.lowered.durations.coverage
    is_covered = coverage is not None and coverage.profiled_time_share >= _WELL_COVERED
    return Gain(
        _saved(before.measured_step_us, after.measured_step_us),
        uncertainty,
        _saved(before.predicted_step_us, after.predicted_step_us),
        _saved(before.replayed_step_us, moved.figures.step_us) if is_covered else None,
    )


def _saved(before: float, after: float) -> float:
    return 1 - after / before if before else 0.0
