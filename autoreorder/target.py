"""Where a step runs: the cluster, the pools, XLA's release and flags, and what the job requires of an order."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cost_models import Cluster


@dataclass(frozen=True, kw_only=True)
class Target:
    """It holds only what all hosts see alike. The defaults are for a final module, read from a file."""

    # The machine.
    cluster: Cluster
    overlap: tuple[float, float] | None = None  # in place of the cluster's factors
    reprice_collectives: bool = False  # by the model, even where they were measured
    profile_cluster: Cluster | None = None  # kernels that were measured there are scaled as the model's times are

    # The memory of each GPU.
    device_bytes: int | None = None  # all that XLA sees; None: by the cluster
    pool_bytes: int | None = None  # the most that JAX's allocator hands out; None: as much as the GPU has
    reserve_bytes: int = 0  # what else lives in that pool while the step runs
    host_pool_bytes: int | None = None  # of pinned host memory, for the step's temporaries; None: any amount
    correction_bytes: int = 0  # by which XLA allocated more than was predicted; a result stays so far under its limit

    # XLA's release and flags.
    jax_version: str = ""  # empty: the newest rules
    temp_buffer_mode: str = ""  # `xla_gpu_experimental_temp_buffer_mode`; empty: the release's default
    multi_streaming: bool = False
    user_buffers: bool = False  # NCCL's user or symmetric buffers are on; a final module shows that in its layouts
    rematerializes: bool = False  # XLA's rematerialization will run on the result
    slop_factor: int = 95  # `xla_gpu_memory_limit_slop_factor`
    device_memory_size: int | None = None  # as the compile's options state it; None: XLA takes it from the GPU

    # The place in a compile.
    passes_follow: bool = False  # the module comes from XLA's scheduler, and XLA's last passes will run on the result
    keeps_forms: bool = False  # calls, streams and synchronous collectives stay as they are
    hosts_must_agree: bool = False  # so nothing may depend on what autotuning chose

    # What the user knows of the job, and requires of an order. Each has the name and the meaning of an option.
    trip_count: tuple[tuple[str, int], ...] = ()
    collective_call: tuple[str, ...] = ()
    pure_call: tuple[str, ...] = ()
    force_sync: tuple[str, ...] = ()
    max_in_flight: int | None = None
    keep_collective_order: bool = False
    ignore_groups: bool = False
    lift_barriers: bool = False
    phases_groups: bool = True  # whether a scheduling group is ordered as starts, compute, dones where that is free

    def digest(self) -> str:
        """Clusters count by their contents, not by their files' names."""
        clusters = {name: each and each.to_json() for name in _CLUSTERS for each in [getattr(self, name)]}
        return hashlib.blake2b(repr(vars(self) | clusters).encode(), digest_size=16).hexdigest()


_CLUSTERS = ("cluster", "profile_cluster")
