"""The time of a collective: that of the fastest of NCCL's algorithms, corrected by measurements if there are any."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from cost_models.algorithms import NCCL, AlgorithmTime, Tuning, direct_all_reduce, fastest
from cost_models.cluster import MAX_DEVICES, Cluster, Correction
from cost_models.errors import CostModelError
from cost_models.ops import OPS, PERMUTE
from cost_models.placement import Placement, group_placements, pair_placement

_SAME_AS = {
    "broadcast": "collective-broadcast",
    "collective-reduce": "collective-broadcast",  # the same chain, run backwards
    "ragged-all-to-all": "all-to-all",
    "recv": PERMUTE,
    "send": PERMUTE,
}
_MIRRORED = {"all-gather": "reduce-scatter", "reduce-scatter": "all-gather"}


@dataclass(frozen=True)
class CollectiveCost:
    """How long a collective takes, and why."""

    time_us: float
    algorithm: str  # with NCCL's protocol, such as "ring, LL128"
    limiting_link: str  # such as "NVLink" or "NIC"; "latency" if the bytes take less than half the time
    bus_gb_per_s: float  # as nccl-tests reports it


def collective_cost(
    cluster: Cluster, op: str, size_bytes: float, groups: int | Sequence[Sequence[int]]
) -> CollectiveCost:
    """The cost of the slowest of the groups, which run at once.

    `op` is an HLO opcode. `size_bytes` is the full buffer: an all-gather's output, a reduce-scatter's input, or all
    that one device sends in an all-to-all. `groups` lists device numbers; for a permute, send or recv it lists (source,
    target) pairs. A number n stands for devices 0 to n - 1, each sending to the next in a permute.
    """
    op = canonical_op(op)
    if not 0 <= size_bytes < 2**63:
        raise CostModelError(f"size_bytes must be from 0 to 2**63, not {size_bytes}")
    if isinstance(groups, int):
        if not 1 <= groups <= MAX_DEVICES:
            raise CostModelError(f"a group must have 1 to {MAX_DEVICES:,} devices, not {groups}")
        groups = [(each, (each + 1) % groups) for each in range(groups)] if op == PERMUTE else [range(groups)]
    elif op == PERMUTE and any(len(pair) != 2 for pair in groups):
        raise CostModelError("a permute, send or recv takes (source, target) pairs")
    return slowest_cost(cluster, op, size_bytes, placements(cluster, op, groups))


def canonical_op(op: str) -> str:
    if op not in OPS and op not in _SAME_AS:
        raise CostModelError(f"{op} is not one of the collectives {', '.join(sorted([*OPS, *_SAME_AS]))}")
    return _SAME_AS.get(op, op)


def placements(cluster: Cluster, op: str, groups: Sequence[Sequence[int]]) -> list[Placement]:
    return [pair_placement(cluster, groups)] if op == PERMUTE else group_placements(cluster, groups) or [Placement(1)]


def slowest_cost(cluster: Cluster, op: str, size_bytes: float, shapes: Sequence[Placement]) -> CollectiveCost:
    return max((placed_cost(cluster, op, size_bytes, shape) for shape in shapes), key=lambda cost: cost.time_us)


def placed_cost(
    cluster: Cluster, op: str, size_bytes: float, group: Placement, tuning: Tuning = NCCL
) -> CollectiveCost:
    is_corrected = cluster.corrections and group.ranks > 1
    correction = _correction_factor(cluster.corrections, op, size_bytes, group) if is_corrected else 1.0
    return _cost(fastest(cluster, op, size_bytes, group, tuning), op, size_bytes, group.ranks, correction)


def direct_all_reduce_cost(cluster: Cluster, size_bytes: float, ranks: int) -> CollectiveCost:
    """Of XLA's own kernel for small all-reduces inside an NVLink domain. NCCL's corrections do not apply to it."""
    return _cost(direct_all_reduce(cluster, size_bytes, ranks), "all-reduce", size_bytes, ranks)


def _cost(run: AlgorithmTime, op: str, size_bytes: float, ranks: int, correction: float = 1.0) -> CollectiveCost:
    time_us = run.time_us * correction
    bus_gb_per_s = size_bytes * bus_factor(op, ranks) / time_us / 1e3 if time_us else 0.0
    return CollectiveCost(
        time_us, run.algorithm, run.link if 2 * run.wire_us >= run.time_us else "latency", bus_gb_per_s
    )


def bus_factor(op: str, ranks: int) -> float:
    """Bus bandwidth over size / time, as nccl-tests defines it."""
    if op in (PERMUTE, "collective-broadcast"):
        return 1.0
    return (2 if op == "all-reduce" else 1) * (ranks - 1) / ranks


def _correction_factor(corrections: Sequence[Correction], op: str, size_bytes: float, group: Placement) -> float:
    """From the same collective on the same shape; else from the shapes that differ only in their count of nodes."""
    for kind in (op, _MIRRORED.get(op)):
        alike = [
            each
            for each in corrections
            if each.op == kind
            and (each.nodes > 1) == (group.nodes > 1)
            and each.ranks * group.nodes == group.ranks * each.nodes
        ]
        below = max((each for each in alike if each.nodes <= group.nodes), key=lambda each: each.nodes, default=None)
        above = min((each for each in alike if each.nodes >= group.nodes), key=lambda each: each.nodes, default=None)
        if below and above:
            nodes = (below.nodes, above.nodes)
            factors = [_interpolated(each.size_bytes, each.factors, size_bytes) for each in (below, above)]
            return _interpolated(nodes, factors, group.nodes)
    return 1.0


def _interpolated(points: Sequence[int], factors: Sequence[float], at: float) -> float:
    """Linear on log-log axes, and level beyond the ends."""
    right = bisect_left(points, at)
    if right in (0, len(points)):
        return factors[min(right, len(points) - 1)]
    part = math.log(at / points[right - 1]) / math.log(points[right] / points[right - 1])
    return factors[right - 1] * math.pow(factors[right] / factors[right - 1], part)
