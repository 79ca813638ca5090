"""All that is known of an analysis or a result, as plain data. Terminals, pages, sweeps and drivers read only this."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from autoreorder.report.explain.compute import Compute, Throughput, find_compute, throughput

if TYPE_CHECKING:
    from autoreorder.allocation.device_memory import DeviceMemory
    from autoreorder.durations.table import Coverage
    from autoreorder.goal import Goal
    from autoreorder.hlo.module import Module
    from autoreorder.report.explain.explanation import Explanation
    from autoreorder.report.explain.peak import Peak
    from autoreorder.report.explain.robustness import Robustness
    from autoreorder.report.explain.terms import Term
    from autoreorder.report.explain.waits import Wait
    from autoreorder.rewrites.candidates import Refusal
    from autoreorder.rewrites.records import Rewrite, Round
    from autoreorder.rewrites.stages import Stage
    from autoreorder.target import Target


@dataclass(frozen=True)
class Figures:
    """One order's simulated cost, for each GPU."""

    step_us: float
    exposed_us: float  # the main stream stands idle, waiting for a transfer
    temporary_bytes: int  # what XLA will allocate, its `temp_size_in_bytes`; arguments and results are extra
    live_bytes: int = field(default=0, kw_only=True)  # the peak of the temporaries that are alive at once
    host_bytes: int = field(default=0, kw_only=True)  # temporaries in host memory
    overlap_us: float = field(default=0.0, kw_only=True)  # that kernels lose, since collectives run beside them

    @property
    def kernels_us(self) -> float:
        """The rest of the step: what the main stream's work takes with nothing beside it."""
        return round(self.step_us - self.exposed_us - self.overlap_us, 3)


@dataclass(frozen=True)
class FrontierPoint(Figures):
    """The fastest order that was found within a memory limit."""

    memory_limit: str  # as `--memory-limit` takes it


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What an analysis and a result share. Waits and the peak are worked out when they are first asked for."""

    source: Module
    lower_bound_us: float  # no order within the memory limit is faster
    device: DeviceMemory  # what stands beside the temporaries on each GPU
    warnings: tuple[str, ...]
    goal: Goal = field(repr=False, compare=False)
    target: Target = field(repr=False, compare=False)
    tokens_per_step: int | None = None
    model_flops: float | None = None
    explanations: tuple[Explanation, ...] = field(repr=False, compare=False)  # of the input, and of the output if any

    @property
    def waits(self) -> list[Wait]:
        """Where the main stream stands idle and why, the costliest first. Of a result: in its new order."""
        return self.explanations[-1].waits

    @property
    def peak(self) -> Peak:
        """The buffers that are alive where memory stands highest."""
        return self.explanations[-1].peak

    def exposed_us_by(self, term: Term) -> dict[str, float]:
        """By `mesh_axis`, `model_pass` or `layer`, the largest first. The empty name has what the dump leaves open."""
        return self.explanations[-1].exposed_us_by(term)

    @property
    def devices(self) -> int:
        return self.explanations[0].lowered.durations.device_count

    @property
    def coverage(self) -> Coverage | None:
        """How much of the input the profile describes, if there is one."""
        return self.explanations[0].lowered.durations.coverage

    @cached_property
    def compute(self) -> Compute:
        """The hardware FLOPs, and the kernels' time by kind. Of a result: with what its rewrites recompute."""
        return find_compute(self.explanations[-1].lowered, self.target.cluster)

    def _throughput_of(self, figures: Figures, compute: Compute) -> Throughput:
        return throughput(figures.step_us, compute, self.tokens_per_step, self.model_flops)

    def _gap_of(self, figures: Figures) -> float:
        return figures.step_us / self.lower_bound_us - 1 if self.lower_bound_us else 0.0


@dataclass(frozen=True, kw_only=True)
class AnalysisData(Findings, Figures):
    @property
    def gap(self) -> float:
        """How far the step time is above the bound, as a share of the bound."""
        return self._gap_of(self)

    @property
    def throughput(self) -> Throughput:
        return self._throughput_of(self, self.compute)


@dataclass(frozen=True, kw_only=True)
class ResultData(Findings):
    module: Module  # `source` in its new order; it has passed the legality check
    input: Figures
    output: Figures
    unlimited_bound_us: float  # no order is faster, whatever its memory
    lower_bound_bytes: int | None  # no order, however slow, needs less; None unless memory was minimized
    memory_limit_bytes: int | None
    interrupted: bool  # the search was stopped early
    frontier: tuple[FrontierPoint, ...] = ()  # from the least memory to the least time, if it was asked for
    rewrites: tuple[Rewrite, ...] = ()  # what was moved, cloned and split
    refusals: tuple[Refusal, ...] = ()  # what was left alone since it could not be proven safe, the largest first
    rounds: tuple[Round, ...] = ()  # of the program that chose the rewrites
    stages: tuple[Stage, ...] = field(default=(), repr=False, compare=False)  # the same, as a plan needs them

    @property
    def gap(self) -> float:
        """How far the new step time is above the bound, as a share of the bound."""
        return self._gap_of(self.output)

    @property
    def throughput(self) -> Throughput:
        """In the new order."""
        return self._throughput_of(self.output, self.compute)

    @property
    def input_throughput(self) -> Throughput:
        compute = find_compute(self.explanations[0].lowered, self.target.cluster) if self.rewrites else self.compute
        return self._throughput_of(self.input, compute)

    @cached_property
    def robustness(self) -> Robustness:
        """What is left of the gain when the durations are wrong."""
        from autoreorder.report.explain.robustness import assess

        before, after = self.explanations
        return assess(before, after, self.input.step_us, self.target.cluster)
