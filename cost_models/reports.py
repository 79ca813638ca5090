"""Calibration and prediction from the text of logs and tables, each with an account of its error."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from cost_models.calibration import FITTED_KEYS, beats_the_links, calibrated, held_out_us, predicted_us
from cost_models.cluster import Cluster
from cost_models.cluster_files import format_cluster
from cost_models.measurement import LARGE_BYTES, Measurement, errors
from cost_models.measurement_files import parse_measurements
from cost_models.prediction import predict, recognized, same_hardware
from cost_models.tables import format_table, parse_table

Document = tuple[str, str]  # a text, and what messages call it


class Report(NamedTuple):
    text: str  # of the cluster file or the table
    summary: list[str]
    warnings: list[str]


def calibrate(
    base: Cluster, logs: Iterable[Document], name: str, op: str | None, ranks: int | None, nodes: int | None
) -> Report:
    """A cluster file fitted to logs or tables. `op`, `ranks` and `nodes` are for a log that does not show them."""
    rows: list[Measurement] = []
    summary, warnings = [], []
    for text, source in logs:
        found, doubts = parse_measurements(text, source, base, op, ranks, nodes)
        summary.append(f"{source}: {_contents(found)}")
        rows += found
        warnings += doubts
    fitted = replace(calibrated(base, rows), name=name, description=f"{base.name}, fitted to {len(rows)} measurements")
    changes = ((key, getattr(base, key), getattr(fitted, key)) for key in FITTED_KEYS)
    summary += [f"{key}: {before:g} -> {after:g}" for key, before, after in changes if before != after]
    summary += [
        _error_summary("error before", rows, predicted_us(base, rows)),
        _error_summary("error after", rows, predicted_us(fitted, rows)),
        _error_summary("error after, with each size held out of the corrections", rows, held_out_us(fitted, rows)),
    ]
    if count := sum(beats_the_links(base, rows)):
        warnings.append(
            f"{count} of the rows beat what the links of {base.name} allow; check its gpu and nic_gbit_per_gpu"
        )
    return Report(format_cluster(fitted), summary, warnings)


def predict_table(table: Document, calibrate_on: Document | None) -> Report:
    """The table with a column `predicted_us`. The rows of `calibrate_on` of the same hardware are fitted first."""
    cases = parse_table(*table, needed=["gpu"])
    rows, warnings = recognized(cases)
    known: list[Measurement] = []
    if calibrate_on:
        known, more = recognized(parse_table(*calibrate_on, needed=["gpu", "time_us"]))
        alone = {each for each in {row.hardware for row in rows} if not same_hardware(known, each)}
        warnings += more + sorted(
            f"{calibrate_on[1]}: no row was measured on {f'{each.gpu} {each.nic}'.strip()}; data sheets are used"
            for each in alone
        )
    times_us = predict(rows, known)
    return Report(format_table(cases, times_us), [_error_summary("error of the prediction", rows, times_us)], warnings)


def _contents(rows: Sequence[Measurement]) -> str:
    curves = list(dict.fromkeys(f"{row.op} on {row.nodes} x {row.ranks // row.nodes} GPUs" for row in rows))
    return f"{len(rows)} rows of " + (", ".join(curves) if len(curves) < 4 else f"{len(curves)} collectives and groups")


def _error_summary(title: str, rows: Sequence[Measurement], times_us: Sequence[float]) -> str:
    every, large = errors(rows, times_us), errors(rows, times_us, LARGE_BYTES)
    if not every:
        return f"{title}: unknown, since no row has a time_us"
    return f"{title}: {every}" + (f"; from 1 MiB: {large}" if large and large != every else "")
