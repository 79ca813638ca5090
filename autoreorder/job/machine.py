"""The GPUs that a program is for, as one host sees them or as all agree on them. Amounts are for each GPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

RESERVE_PERCENT = 5  # of a GPU's memory: for the CUDA context, NCCL's buffers, kernels and constants


@dataclass(frozen=True, kw_only=True)
class Machine:
    """None stands for what could not be read, as on GPUs that do not exist."""

    gpu: str  # as its driver names it
    is_present: bool
    multiprocessors: int = 0
    gpus_per_node: int = 1
    domain_gpus: int | None = None  # that share NVLink
    kind: str = ""  # the node's make and CPUs: nodes of one kind have one host link

    device_bytes: int
    pool_share: float = 1.0  # of those, as the environment limits JAX's allocator
    pool_bytes: int | None = None  # the most that it really hands out
    resident_bytes: int | None = None  # in that pool, beside the program's own arrays
    host_bytes: int | None = None  # of the node's RAM
    pinned_pool_bytes: int | None = None  # 0: this allocator has no pinned memory

    # Measured, with all of a node's GPUs copying. In GB/s, and the share that is left while both directions copy.
    to_gpu_rate: float | None = None
    to_host_rate: float | None = None
    duplex_share: float | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any] | None) -> Machine | None:
        return cls(**fields) if fields else None

    @property
    def usable_bytes(self) -> int:
        pool_bytes = self.pool_bytes or int(self.device_bytes * self.pool_share)
        return min(pool_bytes, self.device_bytes - self.device_bytes * RESERVE_PERCENT // 100)

    @property
    def free_bytes(self) -> int:
        """For a program's arguments, results and temporaries."""
        return self.usable_bytes - (self.resident_bytes or 0)

    @property
    def link_key(self) -> str:
        """Under which the measured link is kept."""
        return f"the host link of {self.gpus_per_node} x {self.gpu} in {self.kind}"

    def with_memory_of(self, other: Machine) -> Machine:
        names = ("device_bytes", "pool_share", "pool_bytes", "resident_bytes")
        return replace(self, **{name: getattr(other, name) for name in names})

    def with_worst_of(self, readings: Iterable[dict[str, Any]]) -> Machine:
        """What suits this host and those that made the `readings`, each of which holds some of these fields."""
        every = [vars(self), *readings]
        known = {name: [each[name] for each in every if each.get(name) is not None] for name in _WORST}
        return replace(self, **{name: _WORST[name](values) for name, values in known.items() if values})


LINK = ("to_gpu_rate", "to_host_rate", "duplex_share")
_AMOUNTS = ("device_bytes", "pool_share", "pool_bytes", "host_bytes", "pinned_pool_bytes")
_WORST: dict[str, Any] = {**dict.fromkeys((*_AMOUNTS, *LINK), min), "resident_bytes": max}
