"""One timing of a collective, and how far a model is from many of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cost_models.cluster import MAX_DEVICES, Cluster
from cost_models.ops import PERMUTE
from cost_models.placement import Placement, even_placement

LARGE_BYTES = 1 << 20  # below it, a time is mostly the launch's, and varies with the harness
MAX_SIZE_BYTES = 1 << 50
MAX_TIME_US = 1e12

_OPS = {
    "allgather": "all-gather", "allreduce": "all-reduce", "alltoall": "all-to-all", "raggedalltoall": "all-to-all",
    "reducescatter": "reduce-scatter", "broadcast": "collective-broadcast",
    "collectivebroadcast": "collective-broadcast", "collectivepermute": PERMUTE, "permute": PERMUTE,
    "sendrecv": PERMUTE, "send": PERMUTE, "recv": PERMUTE,
}  # fmt: skip


@dataclass(frozen=True)
class Hardware:
    """Empty and zero where the source does not say, or there is no network."""

    gpu: str = ""
    nic: str = ""
    nic_gbit_per_gpu: float = 0.0


@dataclass(frozen=True)
class Measurement:
    op: str
    nodes: int
    ranks: int
    size_bytes: int
    time_us: float | None  # None in a table of cases to predict
    layout: str = ""  # the table's `group_layout`
    hardware: Hardware = Hardware()

    def placement(self, cluster: Cluster) -> Placement:
        per_node = self.ranks // self.nodes
        if self.op != PERMUTE:
            return even_placement(cluster, self.nodes, per_node)
        if self.nodes == 1 or (self.layout == "pairs" and per_node % 2 == 0):
            return Placement(per_node)
        # In a shift, one GPU of a leaf sends to the next leaf; from one half to the other, all do.
        spare = 1 if self.layout == "one-way" else per_node * cluster.nodes_per_leaf
        return Placement(self.ranks, self.nodes, nodes_per_leaf=spare)


def op_named(spelling: str) -> str:
    """The opcode for a name such as `AllReduce` or `all_reduce_perf`. Raises ValueError."""
    letters = "".join(filter(str.isalpha, spelling.lower())).removeprefix("nccl").removesuffix("mpi")
    if letters.removesuffix("perf") not in _OPS:
        raise ValueError(f"{spelling[:40]!r} is not one of {', '.join(sorted(set(_OPS.values())))}")
    return _OPS[letters.removesuffix("perf")]


def check_shape(nodes: int, ranks: int) -> None:
    """Raises ValueError."""
    if not 1 <= ranks <= MAX_DEVICES:
        raise ValueError(f"{ranks:,} ranks, where 1 to the limit of {MAX_DEVICES:,} are allowed")
    if nodes < 1 or ranks % nodes:
        raise ValueError(f"{ranks} ranks do not divide evenly over {nodes} nodes")


def check_time(time_us: float) -> None:
    """Raises ValueError."""
    if not 0 < time_us <= MAX_TIME_US:
        cause = "NaN" if time_us != time_us else "negative" if time_us < 0 else f"not within 0 to {MAX_TIME_US:g} us"
        raise ValueError(f"the time {time_us:g} is {cause}")


@dataclass(frozen=True)
class Errors:
    """Of |predicted - measured| / measured."""

    rows: int
    median: float
    ninetieth_percentile: float

    def __str__(self) -> str:
        return f"median {self.median:.1%}, 90th percentile {self.ninetieth_percentile:.1%} ({self.rows:,} rows)"


def errors(rows: Sequence[Measurement], predicted_us: Sequence[float], from_bytes: int = 0) -> Errors | None:
    """None if no row of that size has a time."""
    pairs = zip(rows, predicted_us, strict=True)
    found = sorted(abs(us / row.time_us - 1) for row, us in pairs if row.time_us and row.size_bytes >= from_bytes)
    return Errors(len(found), _quantile(found, 0.5), _quantile(found, 0.9)) if found else None


def _quantile(ordered: list[float], share: float) -> float:
    below, part = divmod(share * (len(ordered) - 1), 1)
    return ordered[int(below)] * (1 - part) + ordered[min(int(below) + 1, len(ordered) - 1)] * part
