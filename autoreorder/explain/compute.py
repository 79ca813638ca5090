"""What the GPUs compute in one step, and how much of their peak rate that is."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autoreorder.lowering.lower import Lowered
    from cost_models import Cluster

_JAX_REMAT_SCOPE = "rematted_computation"  # in the names of what `jax.checkpoint` runs again
_JAX_ATTENTION_SCOPE = "dot_product_attention"
_CLONE = re.compile(r"\.remat\d*(\.|$)")  # the names that XLA's rematerialization and ours give


@dataclass(frozen=True)
class Compute:
    """FLOPs are those of GEMMs, convolutions and attention, on all GPUs together. Times are one GPU's kernels, each
    with nothing beside it. Recomputed GEMMs and attention count as recomputation."""

    hardware_flops: float
    recomputed_flops: float
    peak_flops_per_second: float  # dense bf16, by the data sheet
    gemm_us: float
    attention_us: float
    recomputation_us: float
    other_us: float


@dataclass(frozen=True)
class Throughput:
    """Utilizations are shares of the GPUs' peak rate."""

    tokens_per_second: float | None  # None without `tokens_per_step`
    mfu: float | None  # by the FLOPs that the model needs; None without `model_flops`
    hfu: float  # by the hardware FLOPs


def throughput(step_us: float, compute: Compute, tokens: int | None, model_flops: float | None) -> Throughput:
    steps_per_second = 1e6 / step_us if step_us else 0.0
    share_per_flop = steps_per_second / compute.peak_flops_per_second
    return Throughput(
        tokens_per_second=None if tokens is None else tokens * steps_per_second,
        mfu=None if model_flops is None else model_flops * share_per_flop,
        hfu=compute.hardware_flops * share_per_flop,
    )


def find_compute(lowered: Lowered, cluster: Cluster) -> Compute:
    from autoreorder.durations.table import Kind
    from autoreorder.explain.sources import Sources

    durations, sources = lowered.durations, Sources(lowered.module)
    not_kernels = (Kind.COLLECTIVE, Kind.HOST_COPY, Kind.HOST_WORK, Kind.CALL)
    nanoseconds, flops = Counter[str](), Counter[str]()
    for computation in (source.computation for source in lowered.sources):
        runs = durations.runs.get(computation.name, 0)
        for instruction in computation.instructions:
            work = durations.work(computation, instruction)
            if work is None or work.kind in not_kernels:
                continue
            op_name = sources.of(instruction)[1]
            if _JAX_REMAT_SCOPE in op_name or _CLONE.search(instruction.name):
                part = "recomputation"
            elif work.kind is Kind.ATTENTION or _JAX_ATTENTION_SCOPE in op_name:
                part = "attention"
            else:
                part = "gemm" if work.kind is Kind.GEMM else "other"
            nanoseconds[part] += work.duration_ns * runs
            flops[part] += round(work.flops) * runs * durations.device_count
    return Compute(
        float(flops.total()),
        float(flops["recomputation"]),
        cluster.bf16_tflops * 1e12 * durations.device_count,
        *(nanoseconds[part] / 1000 for part in ("gemm", "attention", "recomputation", "other")),
    )
