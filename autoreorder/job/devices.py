"""Reads the machine from JAX's devices."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from . import node, pools
from .dispatch import Settings
from .machine import Machine

Argument = tuple[tuple[int, ...], int]  # a global shape, and the bytes of an element

_RESIDENT_STEP = 256 << 20  # so that a batch more or less does not change a result
_POOL_STEP = 16 << 20
_MOST_NODE_GPUS, _RACK_NODE_GPUS = 8, 4  # a larger NVLink domain is a rack, whose nodes have four


def is_present(device: Any) -> bool:
    return type(device.client).__name__ != "CompileOnlyPyClient"


def stated_amounts(settings: Settings) -> dict[str, Any]:
    """Those fields of a `Machine` that a process knows before it has any device."""
    return {
        "device_bytes": settings.device_bytes,
        "pool_share": pools.stated_share(),
        "resident_bytes": settings.reserve_bytes,
        "pinned_pool_bytes": pools.stated_pinned_pool(),
    }


def read_machine(
    devices: Sequence[Any], settings: Settings, known: pools.Pools, arguments: Iterable[Argument]
) -> Machine:
    """A stated cluster's memory counts, but a GPU that exists is never taken for larger than it is."""
    first, stated = devices[0], stated_amounts(settings)
    device_bytes = min(each.device_memory_bytes_limit for each in devices)
    stated["device_bytes"] = settings.device_bytes or device_bytes
    machine = Machine(
        gpu=first.device_kind,
        is_present=is_present(first),
        multiprocessors=getattr(first, "core_count", 0),
        **stated,
    )
    machine = _with_pool(machine, devices, device_bytes, known, arguments)
    if not machine.is_present:  # XLA puts all of these into one NVLink domain, so that tells nothing
        return replace(machine, gpus_per_node=sum(each.process_index == 0 for each in first.client.devices()) or 1)
    gpus_per_node, domain_gpus = _topology(first.client.devices())
    return replace(
        machine,
        gpus_per_node=gpus_per_node,
        domain_gpus=domain_gpus,
        kind=node.kind(),
        device_bytes=min(machine.device_bytes, device_bytes),
        host_bytes=node.ram_for_each_gpu(node.gpu_count() or gpus_per_node, gpus_per_node) or None,
        pinned_pool_bytes=known.pinned_pool_bytes(),
    )


def _with_pool(
    machine: Machine, devices: Sequence[Any], device_bytes: int, known: pools.Pools, arguments: Iterable[Argument]
) -> Machine:
    """The worst of this process's GPUs. Those that do not exist have no statistics, and some allocators keep none."""
    client = devices[0].client
    local = [each for each in devices if each.process_index == client.process_index()] or client.local_devices()
    try:
        stats = [each.memory_stats() for each in local]
    except RuntimeError:
        return machine
    if not (stats and all(stats)):
        return machine
    pool_bytes = min(known.device_pool_bytes(device_bytes, each.get("bytes_limit")) for each in stats)
    machine = replace(machine, pool_bytes=pool_bytes // _POOL_STEP * _POOL_STEP)
    if machine.resident_bytes is not None:
        return machine
    in_use = max(each.get("bytes_in_use", 0) for each in stats)
    resident = max(in_use - _live_argument_bytes(devices, arguments), 0)
    return replace(machine, resident_bytes=-(-resident // _RESIDENT_STEP) * _RESIDENT_STEP)


def node_mates(device: Any, gpus_per_node: int) -> set[int]:
    """The processes that have GPUs on the node of `device`. XLA numbers a node's GPUs in a row."""
    mates = (each for each in device.client.devices() if each.id // gpus_per_node == device.id // gpus_per_node)
    return {each.process_index for each in mates}


def arguments_of(module: Any) -> Iterable[Argument]:
    """Of a StableHLO module. Nothing is read unless they are asked for."""
    from jax._src.lib.mlir import ir

    for each in ir.SymbolTable(module.operation)["main"].type.inputs:
        if found := re.fullmatch(r"tensor<((?:\d+x)*)(complex)?\D*(\d+).*", str(each)):
            shape = tuple(map(int, found[1].split("x")[:-1]))
            yield shape, max(int(found[3]) // 8, 1) * (2 if found[2] else 1)


def _topology(devices: Sequence[Any]) -> tuple[int, int | None]:
    """XLA's partitions are the NVLink domains: a node's GPUs, or those of all nodes on one NVLink fabric."""
    sizes = Counter(getattr(each, "partition_index", each.process_index) for each in devices).values()
    domain = min(sizes)
    in_node = node.gpu_count() or (domain if domain <= _MOST_NODE_GPUS else _RACK_NODE_GPUS)
    return min(in_node, domain), domain


def _live_argument_bytes(devices: Sequence[Any], arguments: Iterable[Argument]) -> int:
    """On each GPU. Ahead of time, an argument may not exist yet, and then takes none of what is in use.

    An array on other devices stays beside the copy that the call makes. Of several that match, the smallest count.
    """
    wanted, own, total = Counter(arguments), set(devices), 0
    arrays = (each for each in (devices[0].client.live_arrays() if wanted else ()) if each.sharding.device_set == own)
    shards = (
        (math.prod(each.sharding.shard_shape(each.shape)), each.shape, each.dtype.itemsize)
        for each in arrays
        if each.sharding.memory_kind in (None, "device")
    )
    for elements, shape, size in sorted(shards):
        if wanted[shape, size]:
            wanted[shape, size] -= 1
            total += elements * size
    return total
