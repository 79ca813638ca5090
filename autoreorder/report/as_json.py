"""What `--json` prints. Keys are only ever added, unless the version changes."""

from __future__ import annotations

import json
from dataclasses import asdict, fields
from typing import Any

from autoreorder.findings import AnalysisData, Figures, ResultData

JSON_VERSION = 1
_PRIVATE_TO_A_WAIT = ("problem", "node")


def result_json(result: ResultData) -> str:
    own = {
        "input": asdict(result.input),
        "output": asdict(result.output),
        "lower_bound_bytes": result.lower_bound_bytes,
        "memory_limit_bytes": result.memory_limit_bytes,
        "interrupted": result.interrupted,
        "robustness": asdict(result.robustness),
        "frontier": [asdict(point) for point in result.frontier] or None,
    }
    return _with_common_keys(result, own)


def analysis_json(analysis: AnalysisData) -> str:
    from autoreorder.explain.waits import time_by_cause
    from autoreorder.report.summary import analysis_verdict

    waits = analysis.waits
    own = {
        **{each.name: getattr(analysis, each.name) for each in fields(Figures)},
        "verdict": " ".join(analysis_verdict(analysis)),
        "exposed_us_by_reason": time_by_cause(waits),
        "waits": [{key: v for key, v in vars(wait).items() if key not in _PRIVATE_TO_A_WAIT} for wait in waits],
        "peak": asdict(analysis.peak),
    }
    return _with_common_keys(analysis, own)


def _with_common_keys(findings: ResultData | AnalysisData, own: dict[str, Any]) -> str:
    common = {
        "version": JSON_VERSION,
        "module": findings.source.name,
        "cluster": findings.options.cluster.name,
        "lower_bound_us": findings.lower_bound_us,
        "gap": findings.gap,
        "profile_coverage": findings.coverage and asdict(findings.coverage),
        "device": asdict(findings.device),
        "warnings": list(findings.warnings),
    }
    return json.dumps(common | own, indent=1)
