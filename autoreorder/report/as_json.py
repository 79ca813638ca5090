"""What `--json` prints. Keys are only ever added, unless the version changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from autoreorder.explain.explanation import Explanation
from autoreorder.explain.robustness import Robustness
from autoreorder.explain.waits import time_by_cause
from autoreorder.report.summary import analysis_verdict
from autoreorder.results import Analysis, Figures, Result

JSON_VERSION = 1
_PRIVATE_TO_A_WAIT = ("region", "node")


def result_json(result: Result, robustness: Robustness, frontier: Mapping[str, Figures]) -> dict[str, Any]:
    points = [{"memory_limit": limit} | asdict(figures) for limit, figures in frontier.items()]
    return _common_json(result) | {
        "input": asdict(result.input),
        "output": asdict(result.output),
        "lower_bound_bytes": result.lower_bound_bytes,
        "memory_limit_bytes": result.memory_limit_bytes,
        "interrupted": result.interrupted,
        "robustness": asdict(robustness),
        "frontier": points or None,
    }


def analysis_json(analysis: Analysis, explanation: Explanation) -> dict[str, Any]:
    waits = explanation.waits
    return {
        **_common_json(analysis),
        **asdict(analysis._study.input),
        "verdict": " ".join(analysis_verdict(analysis, waits)),
        "exposed_us_by_reason": time_by_cause(waits),
        "waits": [{key: v for key, v in vars(wait).items() if key not in _PRIVATE_TO_A_WAIT} for wait in waits],
        "peak": asdict(explanation.peak),
    }


def _common_json(outcome: Result | Analysis) -> dict[str, Any]:
    study = outcome._study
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
