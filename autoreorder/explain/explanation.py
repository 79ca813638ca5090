"""All that the reports say about one order."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.explain.peak import Peak, find_peak
from autoreorder.explain.waits import Wait, rank_waits
from autoreorder.model.step import Evaluation
from autoreorder.model.step_bounds import Bounds
from autoreorder.pipeline import Study
from autoreorder.results import Analysis, Result


@dataclass(frozen=True, eq=False)
class Explanation:
    label: str
    evaluation: Evaluation
    waits: list[Wait]
    peak: Peak


def explain_analysis(analysis: Analysis) -> Explanation:
    study, bound_ns = analysis._study, round(analysis.lower_bound_us * 1000)
    return _explain("Input", study, study.before, bound_ns, bound_ns)


def explain_result(result: Result) -> list[Explanation]:
    """The order before, and the order after."""
    study = result._study
    assert study.after
    bounds = round(result.lower_bound_us * 1000), Bounds(study.lowered.program).step_time()
    return [_explain("Before", study, study.before, *bounds), _explain("After", study, study.after, *bounds)]


def _explain(label: str, study: Study, evaluation: Evaluation, bound_ns: int, unlimited_bound_ns: int) -> Explanation:
    waits = rank_waits(study, evaluation, bound_ns, unlimited_bound_ns)
    return Explanation(label, evaluation, waits, find_peak(study.lowered, evaluation))
