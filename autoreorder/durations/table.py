"""The work of each instruction of one module, as plain data that never changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from autoreorder.hlo.module import Computation, Instruction
from cost_models.overlap import HOST, Overlap


class WorkKind(StrEnum):
    """Kinds of work that the cost model prices alike."""

    GEMM = "GEMM"  # with convolutions
    ATTENTION = "attention"
    STREAMING = "memory-bound kernel"
    SCATTER = "scatter"  # one that adds floating-point numbers atomically
    OTHER = "other kernel"
    COLLECTIVE = "collective"
    HOST_COPY = "host copy"
    HOST_WORK = "work on the host"
    CALL = "call"  # a loop, conditional or call, whose callees hold its work


@dataclass(frozen=True)
class Transfer:
    """The model's account of a transfer."""

    kind: str  # an HLO opcode, "copy to host" or "copy from host"
    size_bytes: int  # the full buffer, as nccl-tests counts it
    group: str
    algorithm: str
    limiting_link: str
    bus_gb_per_s: float
    link: str = HOST  # the kind whose overlap factors apply: "nvlink", "network" or "host"
    overlap: Overlap = field(default_factory=Overlap)  # how it and a kernel beside it slow each other


class Work(NamedTuple):
    """One run of a kernel, or of the transfer or work that an async start begins, with nothing beside it."""

    duration_ns: int
    kind: WorkKind
    flops: float = 0.0  # the useful ones of GEMMs, convolutions and attention
    profiled_ns: int | None = None
    transfer: Transfer | None = None


@dataclass(frozen=True)
class Coverage:
    """How much of a module a profile describes."""

    priced: int  # instructions that launch something
    profiled: int  # those of them that the profile has
    unused_entries: int
    profiled_time_share: float  # of the durations' sum, with loop bodies counted once for each iteration


@dataclass(frozen=True, eq=False, repr=False)
class Durations:
    """Get one from `pricer.price`. An instruction that launches nothing has no entry."""

    works: Mapping[tuple[str, str], Work]  # by the names of computation and instruction
    runs: Mapping[str, int]  # of each computation in one step
    device_count: int
    coverage: Coverage | None = None  # None without a profile
    # Whether the times were recorded on several GPUs, and still hold the slowdown by overlap and the waits for ranks.
    # The machine must then add neither.
    holds_contention: bool = False
    kernel_gap_us: float | None = None  # a trace's own mean, which goes with its kernels' times
    warnings: tuple[str, ...] = ()

    def work(self, computation: Computation, instruction: Instruction) -> Work | None:
        return self.works.get((computation.name, instruction.name))

    def duration_ns(self, computation: Computation, instruction: Instruction) -> int:
        """For a loop, conditional or call, only what a profile or an annotation states of the whole."""
        work = self.work(computation, instruction)
        return work.duration_ns if work else 0

    def profiled_ns(self, computation: Computation, instruction: Instruction) -> int | None:
        work = self.work(computation, instruction)
        return work.profiled_ns if work else None

    def transfer(self, computation: Computation, instruction: Instruction) -> Transfer | None:
        """What the model makes of a collective, send, recv or host copy."""
        work = self.work(computation, instruction)
        return work.transfer if work else None

    @property
    def flops(self) -> dict[WorkKind, float]:
        """What one GPU computes on its tensor cores in one step, recomputation included."""
        totals = Counter[WorkKind]()
        for (computation, _), work in self.works.items():
            totals[work.kind] += round(work.flops) * self.runs.get(computation, 0)
        return {kind: float(total) for kind, total in totals.items() if total}
