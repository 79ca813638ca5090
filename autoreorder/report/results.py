"""What the library returns: plain data, with a method for each file that can be made of it.

Waits, the peak and all else that explains an order are worked out when they are first asked for.
"""

from __future__ import annotations

import pickle
import zlib
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from autoreorder import files
from autoreorder.figures import Figures, FrontierPoint

if TYPE_CHECKING:
    from autoreorder.allocation.device_memory import DeviceMemory
    from autoreorder.durations.table import Coverage
    from autoreorder.goal import Goal
    from autoreorder.hlo.module import Module
    from autoreorder.report.explain.compute import Compute, Throughput
    from autoreorder.report.explain.explanation import Explanation
    from autoreorder.report.explain.peak import Peak
    from autoreorder.report.explain.robustness import Robustness
    from autoreorder.report.explain.terms import Facet
    from autoreorder.report.explain.waits import Wait
    from autoreorder.rewrites.candidates import Refusal
    from autoreorder.rewrites.records import Rewrite, Round
    from autoreorder.rewrites.stages import Stage
    from autoreorder.search.plans.plan import Plan
    from autoreorder.target import Target


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What an analysis and a result share."""

    source: Module
    lower_bound_us: float  # no order within the memory limit is faster; where there are rewrites, with any of them
    device: DeviceMemory  # what stands beside the temporaries on each GPU
    devices: int
    coverage: Coverage | None  # how much of the input the profile describes, if there is one
    warnings: tuple[str, ...]
    goal: Goal = field(repr=False, compare=False)
    target: Target = field(repr=False, compare=False)
    explanations: tuple[Explanation, ...] = field(repr=False, compare=False)  # of the input, and of the output if any
    tokens_per_step: int | None = None
    model_flops: float | None = None

    def __getstate__(self) -> bytes:
        """Its modules are mostly text."""
        return zlib.compress(pickle.dumps({each.name: getattr(self, each.name) for each in fields(self)}))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(zlib.decompress(state)))

    @property
    def waits(self) -> list[Wait]:
        """Where the main stream stands idle and why, the costliest first. Of a result: in its new order."""
        return self.explanations[-1].waits

    @property
    def peak(self) -> Peak:
        """The buffers that are alive where memory stands highest."""
        return self.explanations[-1].peak

    def exposed_us_by(self, term: Facet) -> dict[str, float]:
        """By `mesh_axis`, `model_pass` or `layer`, the largest first. The empty name has what the dump leaves open."""
        return self.explanations[-1].exposed_us_by(term)

    @property
    def compute(self) -> Compute:
        """The hardware FLOPs, and the kernels' time by kind. Of a result: with what its rewrites recompute."""
        return self.explanations[-1].compute

    def save_trace(self, path: files.PathLike) -> None:
        """Writes the timelines as JSON for Perfetto."""
        from autoreorder.report.perfetto import format_trace

        files.write_bytes(path, format_trace(self.explanations).encode())

    def _throughput_of(self, figures: Figures, compute: Compute) -> Throughput:
        from autoreorder.report.explain.compute import throughput

        return throughput(figures.step_us, compute, self.tokens_per_step, self.model_flops)

    def _gap_of(self, figures: Figures) -> float:
        return figures.step_us / self.lower_bound_us - 1 if self.lower_bound_us else 0.0


@dataclass(frozen=True, kw_only=True)
class Analysis(Findings, Figures):
    """A module in the order that it has."""

    @property
    def gap(self) -> float:
        """How far the step time is above the bound, as a share of the bound."""
        return self._gap_of(self)

    @property
    def throughput(self) -> Throughput:
        return self._throughput_of(self, self.compute)

    def to_json(self) -> str:
        """What `analyze --json` prints."""
        from autoreorder.report.as_json import analysis_json

        return analysis_json(self)

    def save_report(self, path: files.PathLike) -> None:
        """Writes a page with timelines, memory and waits."""
        from autoreorder.report.page import analysis_page

        files.write_bytes(path, analysis_page(self).encode())

    def save_profile(self, path: files.PathLike) -> None:
        """Writes the durations as a PGLE profile."""
        from autoreorder.report.exported_profile import exported_profile

        files.write_bytes(path, exported_profile(self.source, self.target, self.explanations[0].profile).encode())


@dataclass(frozen=True, kw_only=True)
class Result(Findings):
    """A module in a better order."""

    module: Module  # `source` in its new order; it has passed the legality check
    input: Figures
    output: Figures
    unlimited_bound_us: float  # the same as `lower_bound_us`, whatever the memory
    lower_bound_bytes: int | None  # nothing, however slow, needs less; None unless memory was minimized
    memory_limit_bytes: int | None
    interrupted: bool  # the search was stopped early
    frontier: tuple[FrontierPoint, ...] = ()  # from the least memory to the least time, if it was asked for
    rewrites: tuple[Rewrite, ...] = ()
    refusals: tuple[Refusal, ...] = ()  # what was left alone since it could not be proven safe, the largest first
    rounds: tuple[Round, ...] = ()  # of the program that chose the rewrites
    stages: tuple[Stage, ...] = field(default=(), repr=False, compare=False)  # the rewrites, as a plan needs them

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
        return self._throughput_of(self.input, self.explanations[0].compute if self.rewrites else self.compute)

    @cached_property
    def robustness(self) -> Robustness:
        """What is left of the gain when the durations are wrong."""
        from autoreorder.report.explain.robustness import assess

        before, after = self.explanations
        return assess(before, after, self.input.step_us, self.target.cluster)

    @property
    def plan(self) -> Plan:
        from autoreorder.search.plans.plan import plan_of

        before, after = self.explanations
        return plan_of(before.module, self.stages, after.module, self.module, self.target, self.input, self.output)

    def to_json(self) -> str:
        """What `optimize --json` prints."""
        from autoreorder.report.as_json import result_json

        return result_json(self)

    def save_report(self, path: files.PathLike) -> None:
        """Writes a page with timelines, memory and waits, before and after."""
        from autoreorder.report.page import result_page

        files.write_bytes(path, result_page(self).encode())

    def save_plan(self, path: files.PathLike) -> list[str]:
        """Writes a plan that the compiler pass can replay. Returns warnings about where it will not fit."""
        from autoreorder.report.warnings import replay_warnings
        from autoreorder.search.plans.plan import format_plan

        files.write_bytes(path, format_plan(self.plan).encode())
        return [f"{path} {warning}" for warning in replay_warnings(self.source)]

    def save_model(self, path: files.PathLike) -> str:
        """Writes the exact program of the computation that had most to gain, and returns that computation's name."""
        from autoreorder.search.exact_program import exact_program

        before, after = self.explanations
        name, data = exact_program(before.schedule, after.schedule, after.memory_limit, self.goal, Path(path))
        files.write_bytes(path, data)
        return name
