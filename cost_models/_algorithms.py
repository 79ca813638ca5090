"""NCCL's algorithms and protocols as formulas. docs/cost-models.md derives them.

Rates here are in bytes per microsecond. Every time falls, or stays, as any bandwidth of the cluster rises.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cost_models._cluster import Cluster
from cost_models._placement import PERMUTE, Placement

_GB_PER_S = 1e3  # in bytes per microsecond
_LL128_SHARE = 120 / 128  # the rest of each line is a flag


@dataclass(frozen=True)
class Tuning:
    """What belongs to NCCL and not to a cluster. `benchmarks/collective_accuracy.py` fits these."""

    ll_share: float = 0.3  # of a link's rate that the LL protocol reaches
    ll128_share: float = 0.8
    ll128_hops: float = 2.0  # the latency of a step, over LL's
    simple_hops: float = 5.0
    ramp_us: float = 4.0  # filling and draining the pipeline costs the geometric mean of this and the wire time
    copy_share: float = 0.25  # of HBM's rate at which a collective's few thread blocks copy the rank's own part
    switch_share: float = 0.71  # of the ring's rate that reduction in the NVSwitch reaches
    switch_us: float = 20.0
    exchange_share: float = 0.9  # of the ring's rate that sends and receives reach on NVLink
    exchange_us: float = 5.0
    pcie_shared: float = 0.65  # of two GPUs' rate that is left when more share the host's bridges
    net_exchange_share: float = 0.85
    net_exchange_hops: float = 3.0
    net_ramp_hops: float = 4.0
    ring_stall_ll128: float = 1.0
    ring_stall_simple: float = 4.0
    tree_share: float = 0.72  # of the NICs' rate that trees of more than two nodes reach
    tree_hops: float = 2.0
    tree_ramp_hops: float = 10.0


NCCL = Tuning()


class Run(NamedTuple):
    time_us: float
    wire_us: float  # the part that the bytes take on the limiting link
    algorithm: str
    link: str


def fastest(cluster: Cluster, op: str, size: float, group: Placement, tuning: Tuning = NCCL) -> Run:
    if group.ranks == 1:
        wire_us = 2 * size / (cluster.hbm_gb_per_s * cluster.hbm_efficiency * _GB_PER_S)
        return Run(cluster.kernel_launch_us + wire_us, wire_us, "local copy", "HBM")
    if op in ("all-to-all", PERMUTE):
        return _exchange(cluster, op, size, group, tuning)
    runs = list(_rings(cluster, op, size, group, tuning))
    if op == "all-reduce":
        runs += _trees(cluster, size, group, tuning)
    return min(runs)


def _local_link(cluster: Cluster, members: int, tuning: Tuning) -> tuple[float, str]:
    pcie = cluster.pcie_gb_per_s * cluster.pcie_efficiency * (tuning.pcie_shared if members > 2 else 1)
    nvlink = cluster.nvlink_gb_per_s * cluster.nvlink_efficiency
    if not cluster.nvlink_switch and cluster.domain_gpus > 1:
        nvlink *= min(1, max(members - 1, 1) / (cluster.domain_gpus - 1))
    return (nvlink * _GB_PER_S, "NVLink") if nvlink > pcie else (pcie * _GB_PER_S, "PCIe")


def _network_link(cluster: Cluster, spine_share: float) -> tuple[float, str]:
    squeeze = max(1.0, cluster.oversubscription * spine_share)
    return (
        cluster.nic_gbit_per_gpu / 8 * cluster.nic_efficiency * _GB_PER_S / squeeze,
        "spine" if squeeze > 1 else "NIC",
    )


def _rings(cluster: Cluster, op: str, size: float, group: Placement, tuning: Tuning) -> Iterator[Run]:
    n = group.ranks
    passes = 2 if op == "all-reduce" else 1
    sent = size if op == "collective-broadcast" else passes * size * (n - 1) / n
    rate, link = _local_link(cluster, group.most_per_node, tuning)
    wire = sent / rate
    if group.nodes > 1:
        nic, nic_link = _network_link(cluster, 1 / group.nodes_per_leaf)
        wire, link = max((wire * (1 - 1 / group.most_per_node), link), (sent / nic / group.fewest_per_node, nic_link))
    steps = passes * ((n - group.nodes) * cluster.nvlink_latency_us + (group.nodes - 1) * cluster.nic_latency_us)
    yield Run(cluster.collective_launch_us + steps + wire + math.sqrt(tuning.ramp_us * wire), wire, "ring", link)


def _trees(cluster: Cluster, size: float, group: Placement, tuning: Tuning) -> Iterator[Run]:
    yield from ()


def _exchange(cluster: Cluster, op: str, size: float, group: Placement, tuning: Tuning) -> Run:
    rate, link = _local_link(cluster, group.ranks, tuning)
    wire = size * (1 if op == PERMUTE else (group.most_per_node - 1) / group.ranks) / rate
    if group.crosses_nodes:
        nic, nic_link = _network_link(cluster, 1)
        wire, link = max(
            (wire, link), (size * (1 if op == PERMUTE else 1 - group.fewest_per_node / group.ranks) / nic, nic_link)
        )
    return Run(cluster.collective_launch_us + tuning.exchange_us + wire, wire, "send/recv", link)
