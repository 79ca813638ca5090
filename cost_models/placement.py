"""Where the members of a collective sit. Devices are numbered node by node; an NVLink domain counts as one node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cost_models.cluster import Cluster


@dataclass(frozen=True, order=True)
class Placement:
    """The shape of one group. For a permute, `ranks` and `nodes` count all that take part."""

    ranks: int
    nodes: int = 1
    fewest_per_node: int = 1  # these members' NICs are all that the group has on that node
    most_per_node: int = 1
    nodes_per_leaf: int = 1  # of the group's nodes, the fewest that share a leaf switch


def even_placement(cluster: Cluster, nodes: int, per_node: int) -> Placement:
    """A group with equally many members on each of some consecutive nodes."""
    return Placement(nodes * per_node, nodes, per_node, per_node, min(nodes, cluster.nodes_per_leaf))


def group_placements(cluster: Cluster, groups: Sequence[Sequence[int]]) -> list[Placement]:
    """The different shapes among groups that run at once."""
    return sorted({_group_placement(cluster, group) for group in groups if group})


def _group_placement(cluster: Cluster, group: Sequence[int]) -> Placement:
    domain = cluster.domain_gpus
    per_node = Counter(device // domain for device in set(group))
    per_leaf = Counter(node // cluster.nodes_per_leaf for node in per_node)
    members = per_node.values()
    return Placement(sum(members), len(members), min(members), max(members), min(per_leaf.values()))


def pair_placement(cluster: Cluster, pairs: Sequence[Sequence[int]]) -> Placement:
    """The shape of a permute. `nodes_per_leaf` is how many of a leaf's NICs there are to each that uses its uplinks."""
    domain = cluster.domain_gpus
    moving = [(source, target) for source, target in pairs if source != target]
    if not moving:
        return Placement(1)
    crossing = [(source, target) for source, target in moving if source // domain != target // domain]
    if not crossing:
        return Placement(min(domain, len({device for pair in moving for device in pair})))
    devices = {device for pair in moving for device in pair}
    nodes = len({device // domain for device in devices})
    leaf_gpus = domain * cluster.nodes_per_leaf
    leaving = Counter(source // leaf_gpus for source, target in crossing if source // leaf_gpus != target // leaf_gpus)
    spare = leaf_gpus // max(leaving.values()) if leaving else leaf_gpus * nodes
    return Placement(len(devices), nodes, nodes_per_leaf=max(spare, 1))
