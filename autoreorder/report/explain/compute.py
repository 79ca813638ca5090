"""What the GPUs compute in one step, and how much of their peak rate that is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autoreorder.durations.table import Kind, Work
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.sources import Sources

if TYPE_CHECKING:
    from autoreorder.lowering.lower import Lowered
    from cost_models import Cluster

_GEMM, _ATTENTION, _RECOMPUTATION, _OTHER = "GEMM", "attention", "recomputation", "other"
_NOT_KERNELS = (Kind.COLLECTIVE, Kind.HOST_COPY, Kind.HOST_WORK, Kind.CALL)
_JAX_REMAT_SCOPE = "rematted_computation"  # in the names of what `jax.checkpoint` runs again
_EINSUM = re.compile(r"(?<![a-zA-Z])([a-zA-Z]++),([a-zA-Z]++)->([a-zA-Z]++)")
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
    durations, nanoseconds, flops = lowered.durations, Counter[str](), Counter[str]()
    for part, work, runs in _kernels(lowered):
        nanoseconds[part] += work.duration_ns * runs
        flops[part] += round(work.flops) * runs * durations.device_count
    return Compute(
        float(flops.total()),
        float(flops[_RECOMPUTATION]),
        cluster.bf16_tflops * 1e12 * durations.device_count,
        *(nanoseconds[part] / 1000 for part in (_GEMM, _ATTENTION, _RECOMPUTATION, _OTHER)),
    )


def _kernels(lowered: Lowered) -> Iterator[tuple[str, Work, int]]:
    """Each with its part of the split, and how often it runs in a step."""
    module, durations, sources = lowered.module, lowered.durations, Sources(lowered.module)
    for computation in (source.computation for source in lowered.sources):
        works = {each: work for each in computation.instructions if (work := durations.work(computation, each))}
        gemms = {each: (each.operands[:2], work.flops) for each, work in works.items() if work.kind is Kind.GEMM}
        unfused = {factors for each, factors in gemms.items() if each.opcode != "fusion"}
        for each, work in works.items():
            if work.kind in _NOT_KERNELS:
                continue
            # To write a GEMM's result straight into a stack, XLA runs it once more, in a fusion.
            is_repeat = each.opcode == "fusion" and gemms.get(each) in unfused
            op_name = sources.op_name(_gemm_in(module, each) if each in gemms else each)
            part = _RECOMPUTATION if is_repeat or _CLONE.search(each.name) else _part(work.kind, op_name)
            yield part, work, durations.runs.get(computation.name, 0)


def _gemm_in(module: Module, kernel: Instruction) -> Instruction:
    inside = module.callees(kernel)[0].instructions if kernel.opcode == "fusion" else ()
    return next((each for each in inside if each.opcode in ("custom-call", "dot")), kernel)


def _part(kind: Kind, op_name: str) -> str:
    """Unfused attention is told by its einsums, which have two batch axes: the sequences and the heads."""
    if _JAX_REMAT_SCOPE in op_name:
        return _RECOMPUTATION
    einsum = _EINSUM.search(op_name)
    if kind is Kind.ATTENTION or (einsum and len(set(einsum[1]) & set(einsum[2]) & set(einsum[3])) >= 2):
        return _ATTENTION
    return _GEMM if kind is Kind.GEMM else _OTHER
