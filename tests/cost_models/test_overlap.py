import pytest

from cost_models import host_copy_us, load_cluster
from cost_models.overlap import collective_overlap
from cost_models.placement import Placement, even_placement


def factors(nodes, per_node, op="all-gather", preset="dgx-h100", **keys):
    cluster = load_cluster(preset).with_values(keys)
    return collective_overlap(cluster, op, even_placement(cluster, nodes, per_node))


def test_factors_follow_the_kind_of_link():
    assert factors(1, 8) == factors(4, 8) == (1.7, 1.1)
    assert factors(4, 1) == factors(1, 8, preset="pcie-box") == (1.1, 1.1)
    assert collective_overlap(load_cluster(), "collective-permute", Placement(16, nodes=2)) == (1.1, 1.1)


def test_a_slow_network_leaves_kernels_more_of_the_gpu():
    half_rate = factors(4, 8, nic_gbit_per_gpu=50)  # 50 GB/s, so half of the share 1 - 1 / 1.7 is taken
    assert half_rate.kernel == pytest.approx(1 / (1 - 0.7 / 1.7 / 2), abs=1e-3)
    assert factors(4, 8, nic_gbit_per_gpu=1) == (1.1, 1.1)


def test_a_stated_slowdown_stands_for_every_factor():
    assert factors(1, 8, overlap_slowdown=1.3) == factors(4, 1, overlap_slowdown=1.3) == (1.3, 1.3)
    assert factors(4, 8, overlap_slowdown=1.3, nic_gbit_per_gpu=1) == (1.3, 1.3)
    assert factors(1, 8, overlap_slowdown=1.0) == (1.7, 1.1)


def test_a_host_copy_follows_its_direction_and_its_neighbours():
    keys = {"host_gb_per_s": 50, "to_host_gb_per_s": 25, "host_efficiency": 1, "host_shared_efficiency": 0.5}
    cluster = load_cluster().with_values(keys)
    assert host_copy_us(cluster, 50e6) == 5 + 1000
    assert host_copy_us(cluster, 50e6, to_host=True) == 5 + 2000
    assert host_copy_us(cluster, 50e6, to_host=True, all_gpus=True) == 5 + 4000


@pytest.mark.parametrize(
    ("preset", "to_gpu", "to_host", "both_ways"),
    [
        ("aws-p5", 14.2, 14.2, None),
        ("dgx-h100", 55, 45, 33 + 24),
        ("gb200-nvl72", 169, 182, 83 + 82),
        ("gb300-nvl72", 178, 184, 91 + 91),
        ("gh200-slingshot", 416, 170, None),
    ],
)
def test_presets_have_the_host_links_that_were_measured(preset, to_gpu, to_host, both_ways):
    cluster = load_cluster(preset)
    rates = [cluster.host_copy_gb_per_s(to_host=each, all_gpus=True) for each in (False, True)]
    assert rates == pytest.approx([to_gpu, to_host], rel=0.07)
    if both_ways:
        assert sum(rates) * cluster.host_duplex_efficiency == pytest.approx(both_ways, rel=0.07)


def test_a_stated_host_rate_holds_both_ways_unless_the_other_was_stated():
    stated = load_cluster("gh200-slingshot").with_values({"host_gb_per_s": 100})
    assert stated.host_copy_gb_per_s(to_host=True, all_gpus=True) == 80
    uneven = stated.with_values({"to_host_gb_per_s": 50}).with_values({"host_gb_per_s": 200})
    assert uneven.host_copy_gb_per_s(to_host=True, all_gpus=True) == 40
