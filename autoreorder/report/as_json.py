"""What `--json` prints. Keys are only ever added, unless the version changes."""

from __future__ import annotations

import json
from dataclasses import asdict, fields
from typing import Any

from autoreorder.figures import Figures
from autoreorder.report.compute import compute_keys
from autoreorder.report.explain.terms import TERMS
from autoreorder.report.results import Analysis, Result

JSON_VERSION = 1
_PLACES_IN_THE_MODEL = ("problem", "node", "position", "first", "last")  # which mean nothing to a user


def result_json(result: Result) -> str:
    own = {
        "input": asdict(result.input),
        "output": asdict(result.output),
        "lower_bound_bytes": result.lower_bound_bytes,
        "memory_limit_bytes": result.memory_limit_bytes,
        "interrupted": result.interrupted,
        "robustness": asdict(result.robustness),
        "frontier": [asdict(point) for point in result.frontier] or None,
        "rewrites": [asdict(each) for each in result.rewrites],
        "refusals": [each._asdict() for each in result.refusals],
        "rounds": [asdict(each) for each in result.rounds],
    }
    return _with_common_keys(result, own)


def analysis_json(analysis: Analysis) -> str:
    from autoreorder.report.explain.waits import time_by_cause
    from autoreorder.report.verdicts import analysis_verdict

    peak = analysis.peak
    own = {
        **{each.name: getattr(analysis, each.name) for each in fields(Figures)},
        "verdict": " ".join(analysis_verdict(analysis)),
        "has_sources": analysis.explanations[0].terms.sources.has_lines,
        "exposed_us_by_reason": time_by_cause(analysis.waits),
        "waits": list(map(_public, analysis.waits)),
        "peak": {
            **_public(peak),
            "buffers": list(map(_public, peak.buffers)),
            **{f"bytes_by_{term}": peak.bytes_by(term) for term in TERMS},
        },
    }
    return _with_common_keys(analysis, own)


def _public(record: object) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if key not in _PLACES_IN_THE_MODEL}


def _with_common_keys(findings: Result | Analysis, own: dict[str, Any]) -> str:
    common = {
        "version": JSON_VERSION,
        "module": findings.source.name,
        "cluster": findings.target.cluster.name,
        "lower_bound_us": findings.lower_bound_us,
        "gap": findings.gap,
        "profile_coverage": findings.coverage and asdict(findings.coverage),
        "device": asdict(findings.device),
        "warnings": list(findings.warnings),
        **{f"exposed_us_by_{term}": findings.exposed_us_by(term) for term in TERMS},
        **compute_keys(findings),
    }
    return json.dumps(common | own, indent=1)
