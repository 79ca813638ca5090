"""A step against the memory of its GPU."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.hlo.module import Module
from autoreorder.target import Target

# For the CUDA context, NCCL's buffers, kernels and constants.
RESERVE_PERCENT = 5
_USABLE_BYTES, _NOMINAL_BYTES = 85_017_493_504, 80 << 30  # an H100 as XLA sees it, and as it is sold


@dataclass(frozen=True)
class DeviceMemory:
    """What stands beside the temporaries on each GPU."""

    capacity_bytes: int
    argument_bytes: int
    result_bytes: int  # those that need room of their own, as no donated argument holds them
    reserve_bytes: int

    @property
    def room_bytes(self) -> int:
        """What is left for temporaries: `--memory-limit device`."""
        return max(self.capacity_bytes - self.reserve_bytes - self.argument_bytes - self.result_bytes, 0)

    def needed_bytes(self, temporary_bytes: int) -> int:
        return self.argument_bytes + self.result_bytes + temporary_bytes

    def fits(self, temporary_bytes: int) -> bool:
        """With the reserve to spare."""
        return self.needed_bytes(temporary_bytes) + self.reserve_bytes <= self.capacity_bytes


def usable_bytes(target: Target) -> int:
    """The driver keeps 1% of a GPU's memory."""
    return target.device_bytes or target.cluster.device_memory_bytes * _USABLE_BYTES // _NOMINAL_BYTES


def device_memory(module: Module, target: Target) -> DeviceMemory:
    """What lies outside JAX's pool is reserve too."""
    capacity_bytes = usable_bytes(target)
    outside_pool = capacity_bytes - (target.pool_bytes or capacity_bytes)
    reserve = max(capacity_bytes * RESERVE_PERCENT // 100, outside_pool) + target.reserve_bytes
    return DeviceMemory(capacity_bytes, *_given_bytes(module, on_host=False), reserve)


def host_state_bytes(module: Module) -> int:
    """The arguments and results in host memory. They share the pinned pool with the temporaries there."""
    return sum(_given_bytes(module, on_host=True))


def _given_bytes(module: Module, on_host: bool) -> tuple[int, int]:
    """Of the arguments, and of the results that no donated argument holds."""
    donated = module.donated
    arguments = [leaf for each in module.entry.parameters for _, leaf in each.shape.leaves() if leaf.on_host == on_host]
    results = [leaf for at, leaf in module.entry.root.shape.leaves() if leaf.on_host == on_host and at not in donated]
    return sum(leaf.size_bytes for leaf in arguments), sum(leaf.size_bytes for leaf in results)
