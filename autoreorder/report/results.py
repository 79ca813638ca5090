"""What the library returns: findings, with a method for each file that can be made of them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from autoreorder import files
from autoreorder.report.findings import AnalysisData, Findings, ResultData


class _Traceable(Findings):
    def save_trace(self, path: files.PathLike) -> None:
        """Writes the timelines as JSON for Perfetto."""
        from autoreorder.report.perfetto import format_trace

        files.write_bytes(path, format_trace(self.explanations).encode())


@dataclass(frozen=True, kw_only=True)
class Analysis(AnalysisData, _Traceable):
    """A module in the order that it has."""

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

        files.write_bytes(
            path, exported_profile(self.source, self.target, self.explanations[0].lowered.profile).encode()
        )


@dataclass(frozen=True, kw_only=True)
class Result(ResultData, _Traceable):
    """A module in a better order."""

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
        from autoreorder.search.plans.plan import format_plan, plan_of, replay_warnings

        files.write_bytes(path, format_plan(plan_of(self)).encode())
        return [f"{path} {warning}" for warning in replay_warnings(self)]

    def save_model(self, path: files.PathLike) -> str:
        """Writes the exact program of the computation that had most to gain, and returns that computation's name."""
        from autoreorder.model.overlap import scaled
        from autoreorder.model.step import simulate_step
        from autoreorder.solvers.exact.export import export_model

        before, after = (simulate_step(scaled(each.schedule.step), each.schedule.orders) for each in self.explanations)
        is_for_memory = self.goal.minimize == "memory"
        name, data = export_model(after, before, self.explanations[-1].memory_limit, is_for_memory, Path(path))
        files.write_bytes(path, data)
        return name
