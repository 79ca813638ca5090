"""Fits a cluster to measurements: first its few link constants, then a correction for each measured curve."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median

from cost_models.algorithms import NCCL, Tuning
from cost_models.cluster import Cluster, Correction, with_unchecked
from cost_models.collectives import placed_cost
from cost_models.measurement import Measurement
from cost_models.placement import Placement

_EFFICIENCY, _LATENCY_US = (0.01, 1.0), (0.01, 1e4)
FITTED_KEYS = {
    "collective_launch_us": _LATENCY_US,
    "nvlink_efficiency": _EFFICIENCY,
    "nvlink_ll128_efficiency": _EFFICIENCY,
    "nvlink_latency_us": _LATENCY_US,
    "pcie_efficiency": _EFFICIENCY,
    "nic_efficiency": _EFFICIENCY,
    "nic_ring_efficiency": _EFFICIENCY,
    "nic_tree_efficiency": _EFFICIENCY,
    "nic_latency_us": _LATENCY_US,
    "ring_step_us": _LATENCY_US,
}
# These hold a constant near its old value where the rows say little about it. Left free, the efficiency of one
# algorithm would explain away a few slow sizes, and ruin the times of node counts that were not measured.
_PRIOR_WEIGHT = 0.25
_PRIOR_WEIGHTS = {"nic_ring_efficiency": 1.2, "nic_tree_efficiency": 1.2}
_OUTLIER_ERROR = 0.05  # beyond it, a row's pull stops growing
_MOST_ROWS_FITTED = 2000
_IMPOSSIBLE_RATIO, _WIRE_BOUND_BYTES = 0.8, 1 << 26
_SPIKE = 1.1
_SIZES_PER_OCTAVE = 2  # rows closer than this share one point of a correction


def predicted_us(cluster: Cluster, rows: Sequence[Measurement], tuning: Tuning = NCCL) -> list[float]:
    return [placed_cost(cluster, row.op, row.size_bytes, row.placement(cluster), tuning).time_us for row in rows]


def calibrated(cluster: Cluster, rows: Sequence[Measurement]) -> Cluster:
    """The corrections that the cluster had are dropped, since they belong to its old constants."""
    return with_corrections(fit_constants(cluster, rows), rows)


def beats_the_links(cluster: Cluster, rows: Sequence[Measurement]) -> list[bool]:
    """For each row, whether it is much faster than links with no loss and no latency could make it."""
    ideal = with_unchecked(cluster, {key: 1.0 if bounds is _EFFICIENCY else 0.0 for key, bounds in FITTED_KEYS.items()})
    ratios = _ratios(replace(ideal, corrections=()), rows, NCCL)
    return [
        ratio < _IMPOSSIBLE_RATIO and row.size_bytes >= _WIRE_BOUND_BYTES
        for row, ratio in zip(rows, ratios, strict=True)
    ]


def fit_constants(cluster: Cluster, rows: Sequence[Measurement], tuning: Tuning = NCCL) -> Cluster:
    """Robust least squares on the logarithm of time. The result has no corrections."""
    from scipy.optimize import least_squares

    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS_FITTED)]
    cluster = replace(cluster, corrections=())
    before = predicted_us(cluster, rows, tuning)
    bounded = {key: min(max(getattr(cluster, key), low), high) for key, (low, high) in FITTED_KEYS.items()}
    keys = [
        key
        for key in bounded
        if predicted_us(with_unchecked(cluster, {key: bounded[key] / 1.5}), rows, tuning) != before
    ]
    if not keys:
        return cluster
    pulls = [_PRIOR_WEIGHTS.get(key, _PRIOR_WEIGHT) for key in keys]
    start = [math.log(bounded[key]) for key in keys]

    def residuals(logs: Sequence[float]) -> list[float]:
        trial = with_unchecked(cluster, dict(zip(keys, map(math.exp, logs), strict=True)))
        misses = [softened(math.log(ratio), _OUTLIER_ERROR) for ratio in _ratios(trial, rows, tuning)]
        return misses + [pull * (new - old) for pull, new, old in zip(pulls, logs, start, strict=True)]

    bounds = [[math.log(FITTED_KEYS[key][side]) for key in keys] for side in (0, 1)]
    fit = least_squares(residuals, start, bounds=bounds, ftol=1e-4, max_nfev=60)
    return with_unchecked(cluster, {key: _rounded(math.exp(log)) for key, log in zip(keys, fit.x, strict=True)})


def softened(miss: float, outlier: float) -> float:
    """Its square is the soft L1 loss. SciPy's own would soften the pull of the prior too."""
    return miss * math.sqrt(2 / (math.hypot(1, miss / outlier) + 1))


def with_corrections(cluster: Cluster, rows: Sequence[Measurement], tuning: Tuning = NCCL) -> Cluster:
    """A cluster that reproduces the rows, and follows the formulas' shape between their sizes."""
    cluster = replace(cluster, corrections=())
    curves: dict[tuple[str, int, int], dict[int, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    groups = {}
    for row, ratio in zip(rows, _ratios(cluster, rows, tuning), strict=True):
        group = row.placement(cluster)
        groups[row.op, group.nodes, group.ranks] = group
        if row.size_bytes and group.ranks > 1:
            point = round(math.log2(row.size_bytes) * _SIZES_PER_OCTAVE)
            curves[row.op, group.nodes, group.ranks][point].append((row.size_bytes, ratio))
    corrections = []
    for shape, curve in sorted(curves.items()):
        medians = {round(median(s for s, _ in point)): median(ratio for _, ratio in point) for point in curve.values()}
        points = _with_spikes_narrowed(medians)
        if (group := groups[shape]).nodes > 1:
            points = _with_gaps_filled(points, medians.keys(), partial(_formula_us, cluster, shape[0], group, tuning))
        factors = tuple(_rounded(min(max(factor, 1e-6), 1e6)) for factor in points.values())
        corrections.append(Correction(*shape, tuple(points), factors))
    return replace(cluster, corrections=tuple(corrections))


def _formula_us(cluster: Cluster, op: str, group: Placement, tuning: Tuning, size_bytes: int) -> float:
    return placed_cost(cluster, op, size_bytes, group, tuning).time_us


def _with_gaps_filled(
    curve: dict[int, float], measured: Collection[int], formula_us: Callable[[int], float]
) -> dict[int, float]:
    """Adds a point for each doubling between two measured sizes, unless a spike's guard lies between them.

    Across nodes, NCCL changes its algorithm at other sizes than the formulas do. So a time is the geometric mean of two
    guesses: the formulas' shape, and a latency plus a rate through the two measurements.
    """
    filled = dict(curve)
    for low, high in (pair for pair in pairwise(curve) if pair[0] in measured and pair[1] in measured):
        low_us, high_us = curve[low] * formula_us(low), curve[high] * formula_us(high)
        doublings = round(math.log2(high / low))
        for share in (at / doublings for at in range(1, doublings)):
            size = round(low * (high / low) ** share)
            by_shape = curve[low] * (curve[high] / curve[low]) ** share
            by_line = (low_us + (high_us - low_us) * (size - low) / (high - low)) / formula_us(size)
            filled[size] = math.sqrt(by_shape * by_line)
    return dict(sorted(filled.items()))


def _with_spikes_narrowed(curve: dict[int, float]) -> dict[int, float]:
    """A size that is much slower than the formulas and its neighbours suggest says little about twice that size."""
    sizes, narrowed = sorted(curve), dict(curve)
    for at, size in enumerate(sizes):
        neighbours = [each for each in sizes[max(at - 1, 0) : at + 2] if each != size]
        ceiling = _SPIKE * max([1.0, *(curve[each] for each in neighbours)])
        if neighbours and curve[size] > ceiling:
            guards = [each for each in (size // 2, size * 2) if each]
            narrowed |= {
                guard: ceiling for guard in guards if all(abs(math.log2(each / guard)) > 0.5 for each in sizes)
            }
    return dict(sorted(narrowed.items()))


def held_out_us(cluster: Cluster, rows: Sequence[Measurement]) -> list[float]:
    """Each row's time by corrections from every second size, its own not among them."""
    curves = defaultdict(set)
    for row in rows:
        curves[row.op, row.nodes, row.ranks].add(row.size_bytes)
    half = {(*shape, size): at % 2 for shape, sizes in curves.items() for at, size in enumerate(sorted(sizes))}
    halves = [half[row.op, row.nodes, row.ranks, row.size_bytes] for row in rows]
    by_other_half = [
        predicted_us(with_corrections(cluster, [row for row, at in zip(rows, halves, strict=True) if at != side]), rows)
        for side in (0, 1)
    ]
    return [by_other_half[side][number] for number, side in enumerate(halves)]


def _ratios(cluster: Cluster, rows: Sequence[Measurement], tuning: Tuning) -> list[float]:
    modelled = predicted_us(cluster, rows, tuning)
    return [row.time_us / us if row.time_us and us else 1.0 for row, us in zip(rows, modelled, strict=True)]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
