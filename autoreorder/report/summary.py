"""A result in brief: as a table for the terminal, and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from autoreorder.pipeline import Study
from autoreorder.report.text import printable
from autoreorder.results import Analysis, Figures, Result
from autoreorder.sizes import format_size

JSON_VERSION = 1
_NEGLIGIBLE_GAP = 0.0005
_NO_ORDER_HELPS = "No order can make this step faster: the input is at the lower bound."


def format_time(us: float) -> str:
    return f"{us / 1000:,.2f} ms" if us >= 1000 else f"{us:.1f} us"


def format_result(result: Result) -> str:
    before, after = _cells(result.input), _cells(result.output)
    rows = [("", "Before", "After", "Change")]
    rows += [
        (label, before[label][1], text, _change(before[label][0], value)) for label, (value, text) in after.items()
    ]
    rows.append(("Lower bound", "", format_time(result.lower_bound_us), f"gap {result.gap:.2%}"))
    return printable("\n".join([_heading(result._study), "", *_aligned(rows), "", _verdict(result)]))


def format_analysis(analysis: Analysis) -> str:
    rows = [(label, text, "") for label, (_, text) in _cells(analysis).items()]
    rows.append(("Lower bound", format_time(analysis.lower_bound_us), f"gap {analysis.gap:.2%}"))
    gain = 1 - analysis.lower_bound_us / analysis.step_us if analysis.step_us else 0.0
    verdict = f"Reordering can gain at most {gain:.1%}." if analysis.gap > _NEGLIGIBLE_GAP else _NO_ORDER_HELPS
    return printable("\n".join([_heading(analysis._study), "", *_aligned(rows), "", verdict]))


def result_json(result: Result) -> dict[str, Any]:
    return _common_json(result, result._study) | {
        "input": asdict(result.input),
        "output": asdict(result.output),
        "memory_limit_bytes": result.memory_limit_bytes,
        "interrupted": result.interrupted,
    }


def analysis_json(analysis: Analysis) -> dict[str, Any]:
    return _common_json(analysis, analysis._study) | asdict(analysis._study.input)


def _common_json(outcome: Result | Analysis, study: Study) -> dict[str, Any]:
    coverage = study.pricer.coverage
    return {
        "version": JSON_VERSION,
        "module": study.source.name,
        "cluster": study.pricing.cluster.name,
        "lower_bound_us": outcome.lower_bound_us,
        "gap": outcome.gap,
        "profile_coverage": coverage and asdict(coverage),
        "warnings": list(outcome.warnings),
    }


def _heading(study: Study) -> str:
    coverage, devices = study.pricer.coverage, study.pricer.device_count
    source = "durations from the cost model"
    if coverage:
        share = f"{coverage.profiled_time_share:.0%} of the time"
        source = f"profile coverage {coverage.profiled:,} of {coverage.priced:,} instructions, {share}"
    return f"{study.source.name}: {devices:,} GPU{'s' * (devices != 1)} of {study.pricing.cluster.name}, simulated; {source}"


def _cells(figures: Figures) -> dict[str, tuple[float, str]]:
    return {
        "Step time": (figures.step_us, format_time(figures.step_us)),
        "Exposed communication": (figures.exposed_us, format_time(figures.exposed_us)),
        "Peak temporary memory": (figures.temporary_bytes, format_size(figures.temporary_bytes)),
    }


def _change(before: float, after: float) -> str:
    return f"{after / before - 1:+.1%}" if before and before != after else ""


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _verdict(result: Result) -> str:
    if result.interrupted:
        return "The search was stopped early; this is the best order so far."
    within = "" if result.memory_limit_bytes is None else " within the memory limit"
    if result.gap > _NEGLIGIBLE_GAP:
        return f"No order{within} is more than {1 - result.lower_bound_us / result.output.step_us:.2%} faster than this one."
    if result.output.step_us == result.input.step_us:
        return _NO_ORDER_HELPS.replace("No order", f"No order{within}")
    return f"This order is optimal{within}" + (f", to {_NEGLIGIBLE_GAP:.2%}." if result.gap else ".")
