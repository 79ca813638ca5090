"""How much a kernel and a collective slow each other while both run. docs/benchmarks.md gives the evidence."""

from __future__ import annotations

from typing import NamedTuple

from cost_models.cluster import Cluster
from cost_models.ops import PERMUTE
from cost_models.placement import Placement

NVLINK, NETWORK, HOST = "nvlink", "network", "host"
# NCCL takes thread blocks from compute in proportion to the rate that it has to feed. From this rate between nodes on,
# a collective is taken to need as many as one inside a node. The figure is a guess.
_FULL_INTERFERENCE_GB_PER_S = 100.0


class Overlap(NamedTuple):
    """Time spent side by side, over the time that the same work takes alone."""

    kernel: float = 1.0
    collective: float = 1.0


def link_kind(cluster: Cluster, op: str, group: Placement) -> str:
    """NVLINK if the collective moves its data through NVLink, also on the way to other nodes. Else NETWORK."""
    has_local_peers = group.nodes == 1 if op == PERMUTE else group.most_per_node > 1
    return NVLINK if has_local_peers and cluster.nvlink_gb_per_s else NETWORK


def link_overlap(cluster: Cluster, link: str) -> Overlap:
    """The cluster's pair for a kind of link. Copy engines take no multiprocessors, so host copies slow nothing."""
    if link == HOST:
        return Overlap()
    if link == NVLINK:
        return Overlap(cluster.nvlink_overlap_kernel, cluster.nvlink_overlap_collective)
    return Overlap(cluster.network_overlap_kernel, cluster.network_overlap_collective)


def collective_overlap(cluster: Cluster, op: str, group: Placement) -> Overlap:
    """The pair of its kind of link, but for a collective on NVLink that a slow network holds back.

    That one takes from kernels in proportion to its rate, so a faster network never makes a step slower.
    """
    link = link_kind(cluster, op, group)
    own = link_overlap(cluster, link)
    pooled_gb_per_s = group.fewest_per_node * cluster.nic_gbit_per_gpu / 8
    if link == NETWORK or group.nodes == 1 or pooled_gb_per_s >= _FULL_INTERFERENCE_GB_PER_S:
        return own
    taken_share = (1 - 1 / own.kernel) * pooled_gb_per_s / _FULL_INTERFERENCE_GB_PER_S
    mildest = min(link_overlap(cluster, NETWORK).kernel, own.kernel)
    return Overlap(max(round(1 / (1 - taken_share), 3), mildest), own.collective)
