"""Custom calls that run on the host's CPUs: computations that XLA has offloaded, and Python callbacks."""

from __future__ import annotations

import re

from autoreorder.durations import library_calls
from autoreorder.durations.fusion_work import fusion_work
from autoreorder.durations.library_calls import Estimate, LibraryCall
from autoreorder.durations.table import WorkKind
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation
from autoreorder.hlo.shapes import Shape
from cost_models import Cluster, host_copy_us

_TARGETS = re.compile(r"HostExecute$|xla_\w*python_gpu_callback")


def runs_on_host(target: str) -> bool:
    return _TARGETS.match(target) is not None


def estimate(cluster: Cluster, call: LibraryCall, callees: list[Computation]) -> Estimate:
    """Arrays on the GPU travel to the host and back. A callback has no callees, so its own work is unknown."""
    results = opcodes.result_shape(call.instruction)
    sent, fetched = _bytes_on_device(call.operands), _bytes_on_device([results])
    us = cluster.host_sync_us + host_copy_us(cluster, sent, to_host=True) + host_copy_us(cluster, fetched)
    if not callees:
        return Estimate(us, WorkKind.HOST_WORK, doubt="runs Python on the host, and is priced by its copies alone")
    size_bytes = sum(each.size_bytes for each in (*call.operands, results))
    flops = sum(_flops(cluster, callee) for callee in callees)
    us += max(size_bytes / cluster.cpu_gb_per_s, flops / cluster.cpu_gflops) / 1e3
    return Estimate(us, WorkKind.HOST_WORK, doubt="runs on the host, at the assumed cpu_gb_per_s and cpu_gflops")


def _bytes_on_device(shapes: list[Shape]) -> int:
    return sum(array.size_bytes for shape in shapes for _, array in shape.leaves() if not array.on_host)


def _flops(cluster: Cluster, computation: Computation) -> float:
    """XLA's CPU compiler fuses the computation, so it counts as one fusion and its matrix products."""
    products = 0.0
    for dot in (each for each in computation.instructions if each.opcode == "dot"):
        call = LibraryCall(dot, [each.shape for each in computation.operands_of(dot)], dot.shape, 0)
        products += library_calls.dot(cluster, call).flops
    return products + fusion_work(computation, written_bytes=0).flops
