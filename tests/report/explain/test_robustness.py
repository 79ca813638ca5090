"""The input runs `move` (10 us), `side` (10) and `join` (1) in turn. The new order runs the first two together."""

import pytest

from cost_models import load_cluster
from tests import tiny
from tests.report.explain import samples


def assessed(sample, **options):
    return tiny.optimize(tiny.module(sample.entry, sample.others), sample.costs, **options).robustness


def test_durations_that_are_off_by_15_percent():
    found = assessed(samples.POOR_ORDER)
    # At worst the two part to 11.5 and 8.5 and `join` is slow; at best both are slow and `join` is quick.
    assert found.least_gain == pytest.approx(8.5 / 21.15, abs=1e-6)
    assert found.most_gain == pytest.approx(11.5 / 23.85, abs=1e-6)
    assert found.least_gain <= found.median_gain <= found.most_gain
    assert found == assessed(samples.POOR_ORDER)


@pytest.mark.parametrize(("stated", "used", "step_us"), [(1, 1.6, 17), (1.2, 1.2, 13), (3, 3, 31)])
def test_overlap_slows_both_sides_by_the_clusters_factor(stated, used, step_us):
    found = assessed(samples.POOR_ORDER, cluster=load_cluster().with_values({"overlap_slowdown": stated}))
    assert (found.overlap_slowdown, found.overlap_slowdown_is_assumed) == (used, stated == 1)
    assert found.gain_with_overlap_slowdown == pytest.approx(1 - step_us / 21, abs=1e-6)


def test_the_slowdown_counts_once_for_each_trip():
    # A trip overlaps for 4 us, which take 6.4; then come 2 of `side` and 1 of `join`. The rest of the step takes 12.
    assert assessed(samples.LOOP).gain_with_overlap_slowdown == pytest.approx(1 - (5 * 9.4 + 12) / 67, abs=1e-6)


def test_an_unchanged_order_neither_gains_nor_loses():
    found = assessed(samples.CHAIN)
    assert (found.least_gain, found.most_gain, found.gain_with_overlap_slowdown) == (0, 0, 0)
