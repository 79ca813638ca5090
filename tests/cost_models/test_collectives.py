import random

import pytest

from cost_models import CostModelError, collective_cost, load_cluster
from cost_models.cluster_files import preset_names
from cost_models.ops import OPS

HUGE = 1e12  # bytes, at which latency is nothing
# Lossless links of round rates: 400 GB/s of NVLink and 10 GB/s a NIC.
IDEAL = load_cluster().with_values({
    "nvlink_gb_per_s": 400, "nvlink_efficiency": 1, "nvlink_reduction": False, "nic_gbit_per_gpu": 80,
    "nic_efficiency": 1, "hbm_gb_per_s": 1e6,
})  # fmt: skip
STRIDED = [range(gpu, 32, 8) for gpu in range(8)]


def rate(cluster, op, groups):
    cost = collective_cost(cluster, op, HUGE, groups)
    return pytest.approx(cost.bus_gb_per_s, rel=0.01), cost.algorithm, cost.limiting_link


@pytest.mark.parametrize(
    ("op", "groups", "expected"),
    [
        ("all-gather", 8, (400, "ring, Simple", "NVLink")),
        ("all-reduce", [[0, 1, 2, 3], [4, 5, 6, 7]], (400, "ring, Simple", "NVLink")),
        ("reduce-scatter", 32, (80, "ring, Simple", "NIC")),  # eight NICs pooled
        ("all-gather", [[0, 1, 8, 9], [2, 3, 10, 11]], (20, "ring, Simple", "NIC")),
        ("all-gather", STRIDED, (10, "ring, Simple", "NIC")),
        ("all-gather", [range(9)], (10, "ring, Simple", "NIC")),  # the lone GPU's NIC carries everything
        ("all-gather", [[0, 1], [7, 8]], (10, "ring, Simple", "NIC")),  # the slowest group
        ("all-reduce", 16, (80 * 30 / 16, "tree", "NIC")),  # two nodes exchange the buffer once
        ("broadcast", 32, (80, "ring, Simple", "NIC")),
        ("all-to-all", 16, (10 * 0.84 * 15 / 8, "send/recv", "NIC")),  # 8 of a GPU's 15 peers are remote
        ("collective-permute", 16, (10 * 0.84, "send/recv", "NIC")),
        ("send", [(0, 1), (8, 9)], (400 * 0.99, "send/recv", "NVLink")),
    ],
)
def test_large_messages_run_at_the_limiting_link(op, groups, expected):
    assert rate(IDEAL, op, groups) == expected


def test_switches_that_reduce():
    assert rate(IDEAL.with_values({"nvlink_reduction": True}), "all-reduce", 8) == (
        400 * 0.65 * 14 / 8,
        "NVLS",
        "NVLink",
    )
    assert rate(IDEAL.with_values({"network_reduction": True}), "all-reduce", 64) == (
        80 * 0.73 * 126 / 64,
        "SHARP",
        "NIC",
    )


def test_an_nvlink_domain_is_one_node():
    assert rate(IDEAL.with_values({"nvlink_domain_gpus": 32}), "all-gather", 32) == (400, "ring, Simple", "NVLink")


def test_without_a_switch_a_pair_has_one_link_of_three():
    mesh = IDEAL.with_values({"nvlink_switch": False, "gpus_per_node": 4})
    assert rate(mesh, "all-gather", 2)[0] == 400 / 3


def test_pcie():
    box = IDEAL.with_values({"nvlink_gb_per_s": 0, "pcie_gb_per_s": 50, "pcie_efficiency": 1})
    assert [rate(box, "all-gather", ranks) for ranks in (2, 8)] == [(each, "ring, Simple", "PCIe") for each in (50, 30)]


def test_oversubscription_slows_only_what_leaves_a_leaf():
    thin = IDEAL.with_values({"oversubscription": 4, "nodes_per_leaf": 2})
    assert rate(thin, "all-gather", 16) == (80, "ring, Simple", "NIC")
    assert rate(thin, "all-gather", 32) == (40, "ring, Simple", "spine")  # one of a leaf's two nodes sends out
    assert rate(thin, "collective-permute", 32)[2] == "NIC"  # one GPU of sixteen does
    assert rate(thin, "send", [(gpu, gpu + 16) for gpu in range(16)]) == (10 * 0.84 / 4, "send/recv", "spine")


def test_small_messages_take_the_algorithms_of_low_latency():
    cases = [("all-reduce", 8), ("all-reduce", 512), ("all-gather", [range(0, 2048, 8)])]
    costs = [collective_cost(load_cluster(), op, 1024, groups) for op, groups in cases]
    assert [cost.algorithm for cost in costs] == ["ring, LL", "tree, LL", "PAT"]
    assert {cost.limiting_link for cost in costs} == {"latency"}
    assert costs[0].time_us == pytest.approx(6.1 + 14 * 0.56, abs=0.05)


def test_corrections_are_interpolated_between_sizes_and_node_counts():
    curves = [
        {"op": "all-gather", "nodes": nodes, "ranks": 8 * nodes, "size_bytes": [1000, 4000], "factors": factors}
        for nodes, factors in ((2, [2, 8]), (8, [8, 8]))
    ]
    corrected = IDEAL.with_values({"corrections": curves})

    def factor(*case):
        return collective_cost(corrected, *case).time_us / collective_cost(IDEAL, *case).time_us

    assert [factor("all-gather", size, 16) for size in (10, 2000, 1e9)] == pytest.approx([2, 4, 8])
    assert factor("all-gather", 1000, 32) == pytest.approx(4)
    assert factor("reduce-scatter", 1000, 16) == pytest.approx(2)
    assert factor("all-reduce", 1000, 16) == factor("all-gather", 1000, 8) == factor("all-gather", 1000, 128) == 1


def test_time_never_rises_with_bandwidth_nor_falls_with_size():
    chance = random.Random(0)
    for _ in range(1500):
        cluster, op = load_cluster(chance.choice(preset_names())), chance.choice(OPS)
        stride, size = chance.choice([1, 1, 2, 8]), 2 ** chance.uniform(0, 34)
        devices = range(0, stride * chance.choice([1, 2, 4, 8, 12, 64, 256]), stride)
        groups = [(each, each + stride) for each in devices] if op == "collective-permute" else [devices]
        key = chance.choice(["nic_gbit_per_gpu", "nvlink_gb_per_s", "pcie_gb_per_s", "hbm_gb_per_s"])
        faster = cluster.with_values({key: (getattr(cluster, key) or 10) * chance.uniform(1, 4)})
        time_us = collective_cost(cluster, op, size, groups).time_us
        assert 0 < collective_cost(faster, op, size, groups).time_us <= time_us
        assert collective_cost(cluster, op, size * chance.uniform(1, 2), groups).time_us >= time_us


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("gather", 1, 8), "not one of the collectives"),
        (("all-reduce", float("nan"), 8), "size_bytes"),
        (("all-reduce", 1, 0), "devices"),
        (("send", 1, [[0, 1, 2]]), "pairs"),
    ],
)
def test_bad_arguments(case, message):
    with pytest.raises(CostModelError, match=message):
        collective_cost(IDEAL, *case)
