"""NCCL's algorithms and protocols as formulas.

`size` is the full buffer: an all-gather's output, a reduce-scatter's input, or all that one GPU sends. An NVLink domain
counts as one node. The channels and their bytes match the steps in XLA's published timings of permutes.

Rates here are in bytes per microsecond. No time rises when a bandwidth of the cluster rises, or when the size falls.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cost_models.cluster import Cluster
from cost_models.ops import PERMUTE
from cost_models.placement import Placement

_GB_PER_S = 1e3  # in bytes per microsecond

# From NCCL's tuner. It picks a protocol by these latencies: at the start, and for each step on NVLink, in us.
_LL_ESTIMATE, _LL128_ESTIMATE, _SIMPLE_ESTIMATE = (6.6, 0.6), (14.0, 1.9), (8.4, 3.4)
_LL128_SHARE = 0.92  # of a link's rate
_LL128_REACH = 18  # LL128 loses this many times less time on each byte than LL, so it stays ahead that much longer
_PAT_SHARE = 0.75  # of the ring's rate
_FEWEST_FOR_SWITCH = 5  # GPUs; measured gains from NVLS begin above four
_EXCHANGE_CHANNELS = 32  # shared out among a communicator's peers
_CHANNEL_BYTES = 16 << 20  # a send takes more than its share of channels only to keep each below this

# From XLA, for its own all-reduce kernels: the largest buffer that takes one pass, and the latency of a barrier.
_ONE_SHOT_BYTES = 256 << 10
_BARRIER_US = 1.5


@dataclass(frozen=True)
class Tuning:
    """What belongs to NCCL and not to a cluster.

    `benchmarks/collective_accuracy.py` fits these, by robust least squares on the logarithm of time.
    """

    # Inside a node, where a hop is `nvlink_latency_us`.
    ll_share: float = 0.41  # of the link's rate
    ll128_hops: float = 1.5  # for each step
    simple_hops: float = 10.6
    handshake_us: float = 3.4  # for all but LL
    fill_us: float = 15.0  # the most that filling the ring's pipeline costs
    copy_share: float = 0.21  # of HBM's rate, at which a collective's few thread blocks copy the rank's own part
    switch_share: float = 0.65  # of the link's rate, for NVLS
    switch_us: float = 46.0
    exchange_share: float = 0.99  # of the link's rate, for sends and receives
    exchange_fill_us: float = 22.0
    channel_gb_per_s: float = 22.0
    pcie_share: float = 0.6  # of two GPUs' rate that is left when more share the host's bridges

    # Across nodes, where a hop is `nic_latency_us`.
    net_ll_share: float = 0.091
    net_local_step_us: float = 2.2  # of an LL ring, or of a tree inside a node
    net_simple_steps: float = 4.2  # a step of the Simple protocol, in steps of LL128
    net_hops: float = 2.2  # for each network step of all but LL, which also forwards one chunk
    net_chunk_kib: float = 140.0
    net_tree_fill: float = 2.6  # the most that filling the tree's pipeline costs, in latencies of the tree
    net_exchange_share: float = 0.84
    net_all_to_all_hops: float = 5.0


NCCL = Tuning()


class AlgorithmTime(NamedTuple):
    time_us: float
    wire_us: float  # the part that the bytes take on the limiting link
    algorithm: str
    link: str


def fastest(cluster: Cluster, op: str, size: float, group: Placement, tuning: Tuning = NCCL) -> AlgorithmTime:
    if group.ranks == 1:
        wire_us = 2 * size / (cluster.hbm_gb_per_s * cluster.hbm_efficiency * _GB_PER_S)
        return AlgorithmTime(cluster.kernel_launch_us + wire_us, wire_us, "local copy", "HBM")
    if op == PERMUTE:
        best = _permute(cluster, size, group, tuning)
    elif op == "all-to-all":
        best = _all_to_all(cluster, size, group, tuning)
    elif group.nodes == 1:
        best = min(_inside_a_node(cluster, op, size, group.ranks, tuning))
    else:
        best = min(_across_nodes(cluster, op, size, group, tuning))
    return AlgorithmTime(cluster.collective_launch_us + best.time_us, *best[1:])


def direct_all_reduce(cluster: Cluster, size: float, ranks: int) -> AlgorithmTime:
    """Each GPU reads its peers' memory: all of each buffer, or in two passes only a share of it."""
    rate, link = _local_link(cluster, ranks, NCCL)
    passes, read = (1, size * (ranks - 1)) if size <= _ONE_SHOT_BYTES else _ring_volume("all-reduce", size, ranks)
    wire_us = read / rate
    time_us = cluster.kernel_launch_us + passes * _BARRIER_US + wire_us + _own_part_us(cluster, size, 1, NCCL)
    return AlgorithmTime(time_us, wire_us, "XLA's one-shot kernel" if passes == 1 else "XLA's two-shot kernel", link)


def _inside_a_node(cluster: Cluster, op: str, size: float, ranks: int, tuning: Tuning) -> Iterator[AlgorithmTime]:
    """NCCL leaves a protocol by its own estimate, even where that is too early, so curves have steps."""
    rate, link = _local_link(cluster, ranks, tuning)
    passes, sent = _ring_volume(op, size, ranks)
    steps = passes * (ranks - 1)
    hops_us, copy_us = steps * cluster.nvlink_latency_us, _own_part_us(cluster, size, ranks, tuning)
    ll, ll128, simple = (start + steps * step for start, step in (_LL_ESTIMATE, _LL128_ESTIMATE, _SIMPLE_ESTIMATE))
    bytes_per_us_saved = cluster.protocol_switch_kib * 1024
    if sent <= bytes_per_us_saved * (min(ll128, simple) - ll):
        wire_us = sent / (rate * tuning.ll_share)
        yield AlgorithmTime(hops_us + wire_us + copy_us, wire_us, "ring, LL", link)
    if cluster.nvlink_gb_per_s and sent <= bytes_per_us_saved * _LL128_REACH * (simple - ll128):
        wire_us = sent / (rate * cluster.nvlink_ll128_efficiency)
        latency_us = tuning.handshake_us + tuning.ll128_hops * hops_us + _fill(wire_us, tuning.fill_us)
        yield AlgorithmTime(latency_us + wire_us + copy_us, wire_us, "ring, LL128", link)
    wire_us = sent / rate
    latency_us = tuning.handshake_us + _fill(wire_us, tuning.fill_us)
    yield AlgorithmTime(
        latency_us + _pipelined(tuning.simple_hops * hops_us, wire_us) + copy_us, wire_us, "ring, Simple", link
    )
    if op == "all-reduce" and (switch_rate := _switch_rate(cluster, ranks, tuning)):
        wire_us = size / switch_rate
        yield AlgorithmTime(tuning.switch_us + _fill(wire_us, tuning.fill_us) + wire_us, wire_us, "NVLS", "NVLink")


def _across_nodes(cluster: Cluster, op: str, size: float, group: Placement, tuning: Tuning) -> Iterator[AlgorithmTime]:
    yield from _network_rings(cluster, op, size, group, tuning)
    if op == "all-reduce":
        yield from _trees(cluster, size, group, tuning)
    elif op != "collective-broadcast" and group.most_per_node == 1:
        rate, link = _network_link(cluster, _scattered_share(group))
        wire_us = _ring_volume(op, size, group.ranks)[1] / (rate * _PAT_SHARE)
        step_us = _hop_us(cluster, rate, tuning) + tuning.net_simple_steps * cluster.ring_step_us
        yield AlgorithmTime(math.log2(group.nodes) * step_us + wire_us, wire_us, "PAT", link)


def _network_rings(cluster: Cluster, op: str, size: float, group: Placement, tuning: Tuning) -> Iterator[AlgorithmTime]:
    """Parallel rings leave a node by different NICs, so the members on a node pool theirs."""
    passes, sent = _ring_volume(op, size, group.ranks)
    nic_rate, nic = _network_link(cluster, _chained_share(group))
    local_rate, local = _local_link(cluster, group.most_per_node, tuning)
    pooled_rate = nic_rate * max(group.fewest_per_node * cluster.nic_ring_efficiency, 1)
    wire_us, link = max((sent / pooled_rate, nic), (sent * (1 - 1 / group.most_per_node) / local_rate, local))
    steps, network_steps = passes * (group.ranks - 1), passes * (group.nodes - 1)

    ll_us = wire_us / tuning.net_ll_share
    yield AlgorithmTime(
        network_steps * cluster.nic_latency_us + steps * tuning.net_local_step_us + ll_us, ll_us, "ring, LL", link
    )
    hops_us, steps_us = network_steps * _hop_us(cluster, nic_rate, tuning), steps * cluster.ring_step_us
    yield AlgorithmTime(hops_us + steps_us + wire_us / _LL128_SHARE, wire_us / _LL128_SHARE, "ring, LL128", link)
    yield AlgorithmTime(
        hops_us + _pipelined(tuning.net_simple_steps * steps_us, wire_us), wire_us, "ring, Simple", link
    )


def _trees(cluster: Cluster, size: float, group: Placement, tuning: Tuning) -> Iterator[AlgorithmTime]:
    """Up and down a chain or the NVSwitch in each node, and two binary trees or the network's switches between them."""
    members = group.most_per_node
    local_rate, local = _local_link(cluster, members, tuning)
    local_us, algorithm = 2 * size / local_rate if members > 1 else 0.0, "tree"
    if (switch_rate := _switch_rate(cluster, members, tuning)) and size / switch_rate < local_us:
        local_us, algorithm, local = size / switch_rate, "NVLS tree", "NVLink"
    nic_rate, nic = _network_link(cluster, _chained_share(group))
    once_us = size / (nic_rate * group.fewest_per_node)
    chain_us, levels = 2 * (members - 1) * tuning.net_local_step_us, math.log2(group.nodes)
    tree_us = once_us if group.nodes == 2 else 2 * once_us / cluster.nic_tree_efficiency

    wire_us, link = max((tree_us, nic), (local_us, local))
    ll_us = wire_us / tuning.net_ll_share
    yield AlgorithmTime(chain_us + 2 * levels * cluster.nic_latency_us + ll_us, ll_us, "tree, LL", link)
    ways = [(algorithm, levels, tree_us)]
    if cluster.network_reduction:
        ways.append(("SHARP", 1, once_us / cluster.nic_tree_efficiency))
    for algorithm, levels, network_us in ways:
        wire_us, link = max((network_us, nic), (local_us, local))
        latency_us = chain_us + 2 * levels * _hop_us(cluster, nic_rate, tuning)
        yield AlgorithmTime(
            latency_us + _fill(2 * wire_us, tuning.net_tree_fill * latency_us) + wire_us, wire_us, algorithm, link
        )


def _all_to_all(cluster: Cluster, size: float, group: Placement, tuning: Tuning) -> AlgorithmTime:
    """NICs are not pooled: each GPU sends through its own."""
    rate, link = _local_link(cluster, group.most_per_node, tuning)
    wire_us = size * (group.most_per_node - 1) / group.ranks / (rate * tuning.exchange_share)
    latency_us = tuning.handshake_us + (group.ranks - 1) * cluster.nvlink_latency_us
    if group.nodes > 1:
        nic_rate, nic = _network_link(cluster, _scattered_share(group))
        network_us = size * (1 - group.fewest_per_node / group.ranks) / (nic_rate * tuning.net_exchange_share)
        wire_us, link = max((wire_us, link), (network_us, nic))
        latency_us += tuning.net_all_to_all_hops * cluster.nic_latency_us
    latency_us += _fill(wire_us, tuning.exchange_fill_us)
    return AlgorithmTime(
        latency_us + wire_us + _own_part_us(cluster, size, group.ranks, tuning), wire_us, "send/recv", link
    )


def _permute(cluster: Cluster, size: float, group: Placement, tuning: Tuning) -> AlgorithmTime:
    rate, link = _local_link(cluster, min(group.ranks, cluster.domain_gpus), tuning, peers=1)
    local_us = size / (rate * tuning.exchange_share)
    if group.nodes > 1:
        nic_rate, nic = _network_link(cluster, 1 / group.nodes_per_leaf)
        wire_us, link = max((local_us, link), (size / (nic_rate * tuning.net_exchange_share), nic))
        return AlgorithmTime(tuning.handshake_us + cluster.nic_latency_us + wire_us, wire_us, "send/recv", link)
    per_channel = min(size / max(_EXCHANGE_CHANNELS // group.ranks, 1), _CHANNEL_BYTES)
    wire_us, link = max((local_us, link), (per_channel / (tuning.channel_gb_per_s * _GB_PER_S), "NCCL channels"))
    return AlgorithmTime(tuning.handshake_us + wire_us, wire_us, "send/recv", link)


def _local_link(cluster: Cluster, members: int, tuning: Tuning, peers: int | None = None) -> tuple[float, str]:
    """One GPU's rate to the other members on its node, or to `peers` of them."""
    pcie = cluster.pcie_gb_per_s * cluster.pcie_efficiency * (tuning.pcie_share if members > 2 else 1)
    nvlink = cluster.nvlink_gb_per_s * cluster.nvlink_efficiency
    if not cluster.nvlink_switch and cluster.domain_gpus > 1:  # the links to the other GPUs stay idle
        nvlink *= min((peers or max(members - 1, 1)) / (cluster.domain_gpus - 1), 1)
    return (nvlink * _GB_PER_S, "NVLink") if nvlink > pcie else (pcie * _GB_PER_S, "PCIe")


def _switch_rate(cluster: Cluster, members: int, tuning: Tuning) -> float:
    """Zero where NVLS is not used."""
    is_used = cluster.nvlink_reduction and cluster.nvlink_switch and members >= _FEWEST_FOR_SWITCH
    return cluster.nvlink_gb_per_s * cluster.nvlink_efficiency * tuning.switch_share * _GB_PER_S if is_used else 0.0


def _network_link(cluster: Cluster, spine_share: float) -> tuple[float, str]:
    """One GPU's rate, if `spine_share` of what a leaf switch's GPUs send leaves that switch."""
    squeeze = max(1.0, cluster.oversubscription * spine_share)
    rate = cluster.nic_gbit_per_gpu / 8 * cluster.nic_efficiency * _GB_PER_S
    return rate / squeeze, "spine" if squeeze > 1 else "NIC"


def _chained_share(group: Placement) -> float:
    """In a ring or a tree, about one node of a leaf talks to other leaves."""
    return 0.0 if group.nodes_per_leaf == group.nodes else 1 / group.nodes_per_leaf


def _scattered_share(group: Placement) -> float:
    """Where every node talks to every other."""
    return (group.nodes - group.nodes_per_leaf) / (group.nodes - 1)


def _hop_us(cluster: Cluster, nic_rate: float, tuning: Tuning) -> float:
    return tuning.net_hops * cluster.nic_latency_us + tuning.net_chunk_kib * 1024 / nic_rate


def _ring_volume(op: str, size: float, ranks: int) -> tuple[int, float]:
    """The passes around the ring, and the bytes that each rank sends."""
    passes = 2 if op == "all-reduce" else 1
    return passes, size if op == "collective-broadcast" else passes * size * (ranks - 1) / ranks


def _own_part_us(cluster: Cluster, size: float, ranks: int, tuning: Tuning) -> float:
    return size / ranks / (cluster.hbm_gb_per_s * tuning.copy_share * _GB_PER_S)


def _pipelined(steps_us: float, wire_us: float) -> float:
    """Once a step has several chunks, their transfers hide each other's latency."""
    return math.hypot(steps_us, wire_us)


def _fill(wire_us: float, most_us: float) -> float:
    """Chunks grow with the message up to a fixed size, and so does the time to fill a pipeline with them."""
    return wire_us * most_us / (wire_us + most_us) if wire_us else 0.0
