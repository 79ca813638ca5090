"""Fits a cluster's efficiencies, gaps and waits to traces. `overlap_fits.py` fits its overlap factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from autoreorder.durations.fitting.traced import Traced
from autoreorder.durations.pricer import price
from autoreorder.durations.table import WorkKind
from autoreorder.durations.traces.measurement import Factors
from autoreorder.durations.traces.steps import TraceLane
from cost_models import Cluster

SHORTEST_NS = 20_000  # a shorter kernel's time is mostly its launch
_EFFICIENCIES = {
    "gemm_efficiency": WorkKind.GEMM,
    "attention_efficiency": WorkKind.ATTENTION,
    "hbm_efficiency": WorkKind.STREAMING,
    "host_efficiency": WorkKind.HOST_COPY,
}
_LOWEST_EFFICIENCY = 0.01
_OUTLIER = 4.0  # an instruction that is this many times off has a cause of its own, which no efficiency stands for
_ROUNDS = 3  # a time has parts that no efficiency scales, so one division does not reach the fit
_NORMAL_95 = 1.645  # standard errors to either side of a 90% interval
_MOST_US = 1e6  # as in a cluster file


@dataclass(frozen=True)
class Fit:
    """A key of the cluster as the traces have it, and how much data that rests on."""

    key: str
    value: float
    before: float  # the cluster's
    interval: tuple[float, float] | None  # of 90%, over distinct instructions; None if there are too few
    instructions: int
    samples: int
    time_us: float  # that the samples took in all
    basis: str


def ratio_with_interval(parts: Sequence[tuple[float, float]]) -> tuple[float, tuple[float, float] | None]:
    """The sum of the first numbers over that of the second, with the usual standard error of such a ratio."""
    below, count = sum(each for _, each in parts), len(parts)
    ratio = sum(each for each, _ in parts) / below
    if count < 3:
        return ratio, None
    spread = math.sqrt(sum((top - ratio * bottom) ** 2 for top, bottom in parts) * count / (count - 1))
    return ratio, (ratio - _NORMAL_95 * spread / below, ratio + _NORMAL_95 * spread / below)


def efficiency_fits(runs: Sequence[Traced], cluster: Cluster, factors: Factors) -> list[Fit]:
    """Each makes the modelled time of its kind of work add up to the measured one."""
    chosen = [
        (at, key, run.modelled.works[key].kind, us)
        for at, run in enumerate(runs)
        for key, us in run.alone_us(factors).items()
        if us * 1000 >= SHORTEST_NS and 1 / _OUTLIER < run.modelled.works[key].duration_ns / 1000 / us < _OUTLIER
    ]
    fits: list[Fit] = []
    tables = [run.modelled for run in runs]
    for _ in range(_ROUNDS):
        trial = cluster.with_values({fit.key: fit.value for fit in fits})
        tables = [price(run.module, trial) for run in runs] if fits else tables
        fits = []
        for name, kind in _EFFICIENCIES.items():
            own = [
                (runs[at].runs[key] * len(runs[at].measured.steps), tables[at].works[key].duration_ns / 1000, us)
                for at, key, found, us in chosen
                if found is kind
            ]
            fits += [_efficiency(name, getattr(trial, name), getattr(cluster, name), own)] if own else []
    return fits


def _efficiency(key: str, trial: float, before: float, times: list[tuple[float, float, float]]) -> Fit:
    """`times` has each instruction's count of runs, and one run's time as modelled with `trial`, and measured."""
    ratio, interval = ratio_with_interval([(count * modelled, count * measured) for count, modelled, measured in times])

    def scaled(factor: float) -> float:
        return round(min(max(trial * factor, _LOWEST_EFFICIENCY), 1.0), 3)

    samples, time_us = sum(count for count, _, _ in times), sum(count * measured for count, _, measured in times)
    ends = interval and (scaled(interval[0]), scaled(interval[1]))
    return Fit(key, scaled(ratio), before, ends, len(times), round(samples), time_us, "sum against the cost model's")


def pause_fits(runs: Sequence[Traced], cluster: Cluster) -> list[Fit]:
    """The gap between kernels, and the wait for the last rank. The others' wait for the slowest GPU is its kernels."""
    pauses = {
        "kernel_gap_us": (TraceLane.KERNEL, [ns for run in runs for ns in run.measured.gaps_ns]),
        "rank_wait_us": (TraceLane.COLLECTIVE, [wait.ns for run in runs for wait in run.waits if wait.is_of_slowest]),
    }
    fits = []
    for key, (lane, times_ns) in pauses.items():
        if times_ns:
            names = sum(len({each.name for each in run.measured.samples if each.lane is lane}) for run in runs)
            value, time_us = min(round(fmean(times_ns) / 1000, 1), _MOST_US), sum(times_ns) / 1000
            fits.append(
                Fit(key, value, getattr(cluster, key), None, names, len(times_ns), time_us, "mean on the slowest GPU")
            )
    return fits
