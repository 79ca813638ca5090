"""What a user has to know before running a rewritten module."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from autoreorder.allocation.device_memory import host_state_bytes
from autoreorder.rewrites.kinds import KINDS
from autoreorder.sizes import format_size

if TYPE_CHECKING:
    from autoreorder.report.findings import ResultData

# XLA's `GetGpuHostAllocator` gives each GPU a pool of so many GiB, unless this variable says otherwise.
PINNED_VARIABLE, PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_GIB = 1 << 30


def rewrite_warnings(result: ResultData) -> Iterator[str]:
    kinds, name = {each.kind for stage in result.stages for each in stage.candidates}, result.source.source
    yield from (f"{name}: {kind.warning}" for key, kind in KINDS.items() if key in kinds and kind.warning)
    pinned = result.output.host_bytes + host_state_bytes(result.source)
    if result.output.host_bytes > result.input.host_bytes and pinned > PINNED_GIB * _GIB:
        yield (
            f"{name}: the step needs {format_size(pinned)} of pinned host memory for each GPU, and JAX allows "
            f"{PINNED_GIB} GiB unless told otherwise: set {PINNED_VARIABLE}={pinned // _GIB + 1} or more before JAX "
            "starts, or set a host memory limit"
        )
