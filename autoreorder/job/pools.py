"""JAX's two pools of memory, on each GPU and pinned on its host. Both are sized when the backend starts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import node
from .compile_facts import flags_from_environment, has_user_buffers

PINNED_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # in GiB, for each GPU (`GetGpuHostAllocator`)
PINNED_GIB, _PREALLOCATED_GIB = 64, 16  # its defaults
_PINNED_SHARE = 0.75  # of the RAM: the most that may be pinned
_TEMPORARIES_SHARE = 0.8  # of the pinned pool; JAX stages its transfers in the rest
_MEMORY_FRACTION = 0.9  # for a pool that cannot grow, in place of JAX's 0.75. NCCL and CUDA need the rest.
_USUAL_GPUS = 8  # in a node
_POLICY, _FRACTION = "memory_fraction_policy", "memory_fraction"


class Pools:
    """What the GPU backend was started with. If it was started without us, the environment has to tell."""

    def __init__(self) -> None:
        self.at_start: dict[str, Any] = {}  # the fields of a `Machine` that were settled then
        self._options: dict[str, Any] | None = None
        self._pinned_gib: int | None = None

    @contextmanager
    def enlarged(self, options: dict[str, Any], host_limit: int) -> Iterator[dict[str, Any]]:
        """Around the backend's start: the plugin's options, with what the user has left open set for a tight fit."""
        is_open = _FRACTION not in options and not _stated_policy()
        # Collectives may have a pool of their own, in what the fraction leaves.
        is_needed = "collective_memory_size" in options or has_user_buffers(flags_from_environment())
        if is_open and not is_needed and not _growth(options):
            options = {name: value for name, value in options.items() if name != _POLICY}
            options[_FRACTION] = _MEMORY_FRACTION
        gpus = node.gpu_count() or _USUAL_GPUS
        is_ours = not os.environ.get(PINNED_VARIABLE) and not _preallocates_pinned()
        if is_ours:
            os.environ[PINNED_VARIABLE] = str(pinned_pool_for(node.ram_for_each_gpu(gpus, gpus), host_limit) >> 30)
        try:
            self._options, self._pinned_gib = options, _pinned_gib_from_environment()
            yield options
        finally:
            if is_ours:  # or a child of the job would take it for the user's
                del os.environ[PINNED_VARIABLE]

    def device_pool_bytes(self, device_bytes: int, reported: int | None) -> int:
        """`reported` is the allocator's `bytes_limit`, which a pool that can grow may give as its first size."""
        options = self._options or _plugin_options()
        if reported is None:  # it takes each array from the driver
            return device_bytes
        growth = _growth(options)
        if growth and abs(reported - growth[0] * device_bytes) < device_bytes / 100:
            return int(growth[1] * device_bytes)
        return reported

    def pinned_pool_bytes(self) -> int:
        if (self._options or _plugin_options()).get("allocator") == "vmm":  # it has none
            return 0
        return (self._pinned_gib or _pinned_gib_from_environment()) << 30


def stated_share() -> float:
    """Of a GPU that does not exist: what the environment would let JAX's pool take."""
    options = _plugin_options()
    if policy := _stated_policy():
        return min(_range_of(policy)[1], 1.0)
    return min(float(options.get(_FRACTION, 1.0)), 1.0) if options.get("allocator") in ("default", "bfc") else 1.0


def stated_pinned_pool() -> int | None:
    return _pinned_gib_from_environment() << 30 if os.environ.get(PINNED_VARIABLE) else None


def pinned_pool_for(host_bytes: int, host_limit: int = 0) -> int:
    """The size that we give it. Never below XLA's own, which the job's arrays may need; a size alone pins nothing."""
    wanted = max(host_bytes * _PINNED_SHARE, host_limit / _TEMPORARIES_SHARE + (1 << 30) * bool(host_limit))
    return max(int(wanted) >> 30, PINNED_GIB) << 30


def most_offloaded_bytes(pool_bytes: int, host_bytes: int | None) -> int:
    """The most that a step may keep on the host, if what XLA then pins is to stay within its share of the RAM."""
    most = int(pool_bytes * _TEMPORARIES_SHARE)
    if host_bytes is None or pool_bytes <= host_bytes * _PINNED_SHARE:
        return most
    return min(most, 1 << int(host_bytes * _PINNED_SHARE).bit_length() >> 1)


def pinned_bytes(host_temporary_bytes: int, pool_bytes: int) -> int:
    """`BFCAllocator::Extend` rounds a region up to a power of two, as far as the pool allows."""
    return max(min(1 << (host_temporary_bytes - 1).bit_length(), pool_bytes), host_temporary_bytes)


def _plugin_options() -> dict[str, Any]:
    from jaxlib import xla_client

    return dict(xla_client.generate_pjrt_gpu_plugin_options())


def _stated_policy() -> str:
    return flags_from_environment().get(f"xla_gpu_{_POLICY}", "")


def _growth(options: dict[str, Any]) -> tuple[float, float] | None:
    """The shares at which the pool starts and may end. Only a preallocated BFC pool grows, from JAX 0.12 on."""
    policy = _stated_policy() or options.get(_POLICY)
    can_grow = options.get("preallocate", True) and options.get("allocator", "default") in ("default", "bfc")
    return _range_of(policy) if policy and can_grow else None


def _range_of(policy: str) -> tuple[float, float]:
    """`0.75`, `0.75+` or `0.75-0.85`."""
    shares = [float(each) for each in re.findall(r"\d*\.?\d+", policy)] or [1.0]
    return shares[0], 1.0 if policy.endswith("+") else shares[-1]


def _preallocates_pinned() -> bool:
    return os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "").lower() in ("1", "true")


def _pinned_gib_from_environment() -> int:
    stated = os.environ.get(PINNED_VARIABLE, "").strip()
    return int(stated) if stated.isdecimal() else _PREALLOCATED_GIB if _preallocates_pinned() else PINNED_GIB
