"""What the GPUs compute in one step, and how much of their peak rate that is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from autoreorder.durations.table import Work, WorkKind
from autoreorder.hlo import loops
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.sources import Sources
from autoreorder.report.text import format_time
from autoreorder.sizes import format_size

if TYPE_CHECKING:
    from autoreorder.lowering.lower import Lowered
    from cost_models import Cluster

_GEMM, _ATTENTION, _RECOMPUTATION, _OTHER = "GEMM", "attention", "recomputation", "other"
_NOT_KERNELS = (WorkKind.COLLECTIVE, WorkKind.HOST_COPY, WorkKind.HOST_WORK, WorkKind.CALL)
_JAX_REMAT_SCOPE = "rematted_computation"  # in the names of what `jax.checkpoint` runs again
_EINSUM = re.compile(r"(?<![a-zA-Z])([a-zA-Z]++),([a-zA-Z]++)->([a-zA-Z]++)")
_CLONE = re.compile(r"\.remat\d*(\.|$)")  # the names that XLA's rematerialization and ours give
_STACK_PASSES = 4  # times that a stored value's bytes pass through the GPU's memory
_WORTH_A_HINT = 0.02  # of the step


class _Offer(NamedTuple):
    """A result of a recomputed kernel, in all iterations of its own loop."""

    size: int
    once_ns: int  # to compute those
    gain_ns: float  # in a step, if they are stored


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
    is_recomputation_known: bool = True  # not in a module without JAX's scopes, where it counts as the other parts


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
    for part, work, computation, _ in _kernels(lowered):
        runs = durations.runs.get(computation.name, 0)
        nanoseconds[part] += work.duration_ns * runs
        flops[part] += round(work.flops) * runs * durations.device_count
    return Compute(
        float(flops.total()),
        float(flops[_RECOMPUTATION]),
        cluster.bf16_tflops * 1e12 * durations.device_count,
        gemm_us=nanoseconds[_GEMM] / 1000,
        attention_us=nanoseconds[_ATTENTION] / 1000,
        recomputation_us=nanoseconds[_RECOMPUTATION] / 1000,
        other_us=nanoseconds[_OTHER] / 1000,
        is_recomputation_known=_has_scopes(lowered),
    )


def remat_hint(lowered: Lowered, cluster: Cluster, free_bytes: int, step_us: float) -> str:
    """About what `--remat auto` would gain, if that is worth telling.

    The GEMMs and attention that a checkpoint runs again are stored, those that save the most for a byte first, in the
    free memory and in what the host link moves while they run. That is about as long as the forward pass.
    """
    module, sources, offers = lowered.module, Sources(lowered.module), []
    callers = ((source.computation, each) for source in lowered.sources for each in source.computation.callers)
    trips = {body.name: runs for caller in callers for body, runs in loops.callee_runs(module, *caller)}
    ns_per_byte = _STACK_PASSES / (cluster.hbm_gb_per_s * cluster.hbm_efficiency)
    for _, work, computation, each in _kernels(lowered):
        if work.kind in (WorkKind.GEMM, WorkKind.ATTENTION) and _JAX_REMAT_SCOPE in sources.op_name(
            _gemm_in(module, each)
        ):
            size = next((leaf.size_bytes for _, leaf in each.shape.leaves()), 0)  # the others are mostly workspace
            count, runs = trips.get(computation.name, 1), lowered.durations.runs.get(computation.name, 0)
            offers.append(
                _Offer(size * count, work.duration_ns * count, (work.duration_ns - size * ns_per_byte) * runs)
            )
    moved = sum(each.once_ns for each in offers) * cluster.host_copy_gb_per_s(to_host=True, all_gpus=True)
    room, gain_us = max(free_bytes, 0) + moved, 0.0
    for offer in sorted((each for each in offers if each.size and each.gain_ns > 0), key=lambda o: -o.gain_ns / o.size):
        gain_us += offer.gain_ns / 1000 * min(max(room / offer.size, 0), 1)
        room -= offer.size
    if free_bytes < 0 or gain_us <= _WORTH_A_HINT * step_us:
        return ""
    redone = format_time(find_compute(lowered, cluster).recomputation_us)
    return (
        f"{format_size(free_bytes)} are free, and {redone} are recomputation: `run --remat auto` would save about "
        f"{gain_us / step_us:.0%} of the step (estimated)."
    )


def _has_scopes(lowered: Lowered) -> bool:
    sources = Sources(lowered.module)
    everything = (each for source in lowered.sources for each in source.computation.instructions)
    return any("/" in each.attribute_text and "/" in sources.op_name(each) for each in everything)


def _kernels(lowered: Lowered) -> Iterator[tuple[str, Work, Computation, Instruction]]:
    """Each with its part of the split."""
    module, durations, sources = lowered.module, lowered.durations, Sources(lowered.module)
    for computation in (source.computation for source in lowered.sources):
        works = {each: work for each in computation.instructions if (work := durations.work(computation, each))}
        gemms = {each: (each.operands[:2], work.flops) for each, work in works.items() if work.kind is WorkKind.GEMM}
        unfused = {factors for each, factors in gemms.items() if each.opcode != "fusion"}
        for each, work in works.items():
            if work.kind in _NOT_KERNELS:
                continue
            # To write a GEMM's result straight into a stack, XLA runs it once more, in a fusion.
            is_repeat = each.opcode == "fusion" and gemms.get(each) in unfused
            op_name = sources.op_name(_gemm_in(module, each) if each in gemms else each)
            part = _RECOMPUTATION if is_repeat or _CLONE.search(each.name) else _part(work.kind, op_name)
            yield part, work, computation, each


def _gemm_in(module: Module, kernel: Instruction) -> Instruction:
    inside = module.callees(kernel)[0].instructions if kernel.opcode == "fusion" else ()
    return next((each for each in inside if each.opcode in ("custom-call", "dot")), kernel)


def _part(kind: WorkKind, op_name: str) -> str:
    """Unfused attention is told by its einsums, which have two batch axes: the sequences and the heads."""
    if _JAX_REMAT_SCOPE in op_name:
        return _RECOMPUTATION
    einsum = _EINSUM.search(op_name) if "->" in op_name else None
    if kind is WorkKind.ATTENTION or (einsum and len(set(einsum[1]) & set(einsum[2]) & set(einsum[3])) >= 2):
        return _ATTENTION
    return _GEMM if kind is WorkKind.GEMM else _OTHER
