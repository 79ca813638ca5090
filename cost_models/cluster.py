"""A cluster: the figures of its GPU and of its links. Each field is a key of a cluster file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from cost_models.errors import CostModelError
from cost_models.hardware import GPUS, NICS

MAX_DEVICES = 1 << 20
TABLE_KEYS = ("custom_call_us", "custom_call_kinds")  # a file adds its entries to those of its base
_OVERLAP_KEYS = [f"{link}_overlap_{side}" for link in ("nvlink", "network") for side in ("kernel", "collective")]

# The bounds that pydantic checks. They keep every time finite, and catch a figure given in the wrong unit.
_COUNT = {"ge": 1, "le": MAX_DEVICES}
_RATE = {"ge": 0.001, "le": 1e6}
_SHARE = {"ge": 0.001, "le": 1}
_MICROSECONDS = {"ge": 0, "le": 1e6}
_FACTOR = {"ge": 1, "le": 1000}


@dataclass(frozen=True)
class Correction:
    """Measured time over modelled time, at some sizes, for one collective on one shape of group."""

    op: str
    nodes: int = field(metadata=_COUNT)
    ranks: int = field(metadata=_COUNT)
    size_bytes: tuple[int, ...]
    factors: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Get one from `load_cluster` and change it with `with_values`, both of which validate.

    It has as many nodes as a program needs. Bandwidths are for one GPU in one direction.
    """

    name: str
    description: str = ""
    price_per_gpu_hour: float = field(default=0.0, metadata={"ge": 0, "le": 1e9})  # in any currency; 0: unknown

    gpu: str
    memory_gib: float = field(metadata=_RATE)
    hbm_gb_per_s: float = field(metadata=_RATE)
    multiprocessors: int = field(metadata=_COUNT)
    bf16_tflops: float = field(metadata=_RATE)
    fp8_tflops: float = field(metadata=_RATE)
    tf32_tflops: float = field(metadata=_RATE)
    fp32_tflops: float = field(metadata=_RATE)
    fp64_tflops: float = field(metadata=_RATE)
    host_gb_per_s: float = field(metadata=_RATE)
    gemm_efficiency: float = field(metadata=_SHARE)
    attention_efficiency: float = field(metadata=_SHARE)
    hbm_efficiency: float = field(default=0.92, metadata=_SHARE)
    host_efficiency: float = field(default=0.8, metadata=_SHARE)
    kernel_launch_us: float = field(default=1.5, metadata=_MICROSECONDS)
    kernel_gap_us: float = field(default=1.5, metadata=_MICROSECONDS)  # idle, between one kernel and the next
    host_sync_us: float = field(default=20.0, metadata=_MICROSECONDS)  # idle, while the host reads a predicate back
    to_host_gb_per_s: float = field(default=0.0, metadata=_RATE | {"ge": 0})  # 0: as host_gb_per_s
    host_shared_efficiency: float = field(default=1.0, metadata=_SHARE)  # left when all of a node's GPUs copy at once
    host_duplex_efficiency: float = field(metadata=_SHARE)  # of each direction's rate, left while both copy
    host_memory_gib: float = field(default=0.0, metadata=_RATE | {"ge": 0})  # a node's RAM; 0: unknown

    # One GPU's share of the host's CPUs, for computations that XLA offloads. Both are assumed.
    cpu_gb_per_s: float = field(default=25.0, metadata=_RATE)
    cpu_gflops: float = field(default=500.0, metadata=_RATE)

    gpus_per_node: int = field(default=8, metadata=_COUNT)
    nvlink_domain_gpus: int = field(default=0, metadata=_COUNT | {"ge": 0})  # 0: a node
    nvlink_gb_per_s: float = field(metadata=_RATE | {"ge": 0})  # 0: no NVLink
    nvlink_switch: bool
    nvlink_reduction: bool
    nvlink_efficiency: float = field(metadata=_SHARE)
    nvlink_ll128_efficiency: float = field(metadata=_SHARE)
    nvlink_latency_us: float = field(metadata=_MICROSECONDS)
    pcie_gb_per_s: float = field(metadata=_RATE)
    pcie_efficiency: float = field(default=0.62, metadata=_SHARE)
    protocol_switch_kib: float = field(metadata=_RATE)
    collective_launch_us: float = field(metadata=_MICROSECONDS)

    nic: str
    nic_gbit_per_gpu: float = field(default=400.0, metadata=_RATE)
    nic_efficiency: float = field(metadata=_SHARE)
    nic_ring_efficiency: float = field(metadata=_SHARE)
    nic_tree_efficiency: float = field(default=0.73, metadata=_SHARE)
    nic_latency_us: float = field(metadata=_MICROSECONDS)
    ring_step_us: float = field(metadata=_MICROSECONDS)
    network_reduction: bool = False
    oversubscription: float = field(default=1.0, metadata=_FACTOR)
    nodes_per_leaf: int = field(default=1, metadata=_COUNT)

    rank_wait_us: float = field(default=18.0, metadata=_MICROSECONDS)  # of each collective, for the last rank
    nvlink_overlap_kernel: float = field(default=1.7, metadata=_FACTOR)
    nvlink_overlap_collective: float = field(default=1.1, metadata=_FACTOR)
    network_overlap_kernel: float = field(default=1.1, metadata=_FACTOR)
    network_overlap_collective: float = field(default=1.1, metadata=_FACTOR)
    custom_call_us: tuple[tuple[str, float], ...] = ()  # by target, sorted
    custom_call_kinds: tuple[tuple[str, str], ...] = ()  # by target or by JAX's name for the operation, sorted
    corrections: tuple[Correction, ...] = ()

    def __repr__(self) -> str:
        return f"<Cluster {self.name}>"

    @property
    def device_memory_bytes(self) -> int:
        return round(self.memory_gib * 2**30)

    @property
    def domain_gpus(self) -> int:
        """How many consecutive devices reach each other without a NIC."""
        return self.nvlink_domain_gpus or self.gpus_per_node

    def host_copy_gb_per_s(self, *, to_host: bool, all_gpus: bool) -> float:
        """What one GPU's copies reach in one direction, alone or while `all_gpus` of its node copy too."""
        nominal = (self.to_host_gb_per_s if to_host else 0) or self.host_gb_per_s
        return nominal * self.host_efficiency * (self.host_shared_efficiency if all_gpus else 1)

    def with_values(self, values: Mapping[str, object]) -> Cluster:
        """A copy with these keys of a cluster file set. Numbers may be given as strings. Raises CostModelError."""
        return Cluster(**overlaid(values_of(self), cluster_values(values, self.name)))

    def to_json(self) -> str:
        """Every figure, with sorted keys: equal clusters give equal text."""
        return json.dumps(asdict(self) | {key: dict(getattr(self, key)) for key in TABLE_KEYS}, sort_keys=True)


def cluster_values(values: Mapping[str, object], place: str) -> dict[str, Any]:
    """Keys of a cluster, spelled as its fields and with typed values. `place` begins a CostModelError's message."""
    from cost_models.cluster_validation import file_model

    checked = file_model(Cluster).checked(values, lambda _: place)
    for key in checked.model_fields_set - checked.changes().keys():
        raise CostModelError(f"{place}: {key}: only a cluster file can set it")
    return checked.changes()


def values_of(cluster: Cluster) -> dict[str, Any]:
    return {each.name: getattr(cluster, each.name) for each in fields(cluster)}


def with_unchecked(cluster: Cluster, values: Mapping[str, Any]) -> Cluster:
    """For a fit's inner loop, whose values are within bounds."""
    return replace(cluster, **values)


def overlaid(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Another `gpu` or `nic` brings its own figures, and voids the corrections that were measured on the old one."""
    values, changes = dict(base), _migrated(changes)
    if (gpu := changes.get("gpu") or base["gpu"]) != base.get("gpu"):
        values |= {**GPUS[gpu], "corrections": ()}
    if changes.get("nic", base.get("nic")) != base.get("nic"):
        inside_a_node = tuple(each for each in values.get("corrections", ()) if each.nodes == 1)
        values |= {**NICS[changes["nic"]], "corrections": inside_a_node}
    if "host_gb_per_s" in changes and values["to_host_gb_per_s"] == GPUS[gpu]["to_host_gb_per_s"]:
        values["to_host_gb_per_s"] = 0.0  # a stated rate holds both ways, unless the other way was stated too
    tables = {key: dict(base.get(key, ())) | dict(changes.get(key, ())) for key in TABLE_KEYS}
    return {**values, **changes, **{key: tuple(sorted(table.items())) for key, table in tables.items()}}


def _migrated(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Stored files may have `overlap_slowdown`. Above 1, it stands for all four factors."""
    current = dict(changes)
    slowdown = current.pop("overlap_slowdown", 1)
    return current | dict.fromkeys(_OVERLAP_KEYS, slowdown) if slowdown > 1 else current
