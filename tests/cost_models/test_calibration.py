from dataclasses import replace

import pytest

from cost_models import load_cluster
from cost_models.calibration import calibrated, fit_constants, predicted_us, with_corrections
from cost_models.measurement import Errors, Measurement, errors

DGX = load_cluster()


def timed_on(cluster, powers):
    rows = [
        Measurement(op, nodes, 8 * nodes, 1 << power, None)
        for op in ("all-gather", "all-reduce", "all-to-all")
        for nodes in (2, 8)
        for power in powers
    ]
    return [replace(row, time_us=us) for row, us in zip(rows, predicted_us(cluster, rows), strict=True)]


def test_the_fit_finds_the_constants_that_made_the_timings_despite_an_outlier():
    rows = timed_on(DGX.with_values({"nic_efficiency": 0.6, "nic_latency_us": 20}), range(10, 34, 2))
    rows[11] = replace(rows[11], time_us=10 * rows[11].time_us)
    fitted = fit_constants(DGX, rows)
    assert (fitted.nic_efficiency, fitted.nic_latency_us) == pytest.approx((0.6, 20), rel=0.03)
    assert fitted.pcie_efficiency == DGX.pcie_efficiency


def test_sizes_that_were_not_measured_are_predicted():
    slow = DGX.with_values({"nic_gbit_per_gpu": 200, "oversubscription": 1.5})
    unseen = timed_on(slow, range(21, 33, 3))
    assert errors(unseen, predicted_us(calibrated(DGX, timed_on(slow, range(19, 35, 3))), unseen)).median < 0.02


def test_a_spike_is_reproduced_but_does_not_spread():
    rows = timed_on(DGX, (20, 23, 26))[:3]
    rows[1] = replace(rows[1], time_us=4 * rows[1].time_us)
    (correction,) = with_corrections(DGX, rows).corrections
    assert correction.size_bytes == tuple(1 << power for power in (20, 22, 23, 24, 26))
    assert correction.factors == (1, 1.1, 4, 1.1, 1)


def test_between_measured_sizes_a_network_follows_both_the_formulas_and_a_straight_line():
    rows = [Measurement("all-reduce", 2, 16, size << 20, 100 + 5 * size) for size in (4, 8, 16)]
    low_us, middle_us, high_us = predicted_us(DGX, rows)
    by_shape = middle_us * (120 / low_us * 180 / high_us) ** 0.5
    expected = [120, (by_shape * 140) ** 0.5, 180]
    assert predicted_us(with_corrections(DGX, rows[::2]), rows) == pytest.approx(expected, rel=1e-3)


def test_errors_are_relative_to_the_measurement():
    rows = [Measurement("all-reduce", 1, 8, size, 128) for size in (1, 2, 3)]
    assert errors(rows, [128, 96, 224]) == Errors(3, 0.25, pytest.approx(0.65))
    assert errors(rows, [128, 96, 224], from_bytes=4) is None
