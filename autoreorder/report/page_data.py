"""What the page's script draws. Rows are arrays and texts are numbers in `strings`, which keeps the page small."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from autoreorder.explain.explanation import Explanation
from autoreorder.explain.sources import Sources
from autoreorder.explain.stalls import taken_callees
from autoreorder.model.problem import UNLIMITED
from autoreorder.pipeline import Study
from autoreorder.report.text import one_line
from autoreorder.report.timeline import labels, lane_names, timelines

_LONGEST_TEXT = 160  # JAX's names for operations reach thousands of characters, and their ends say most


class _Strings(dict[str, int]):
    def numbers(self, texts: Iterable[str]) -> list[int]:
        return [self.setdefault(text, len(self)) for text in texts]

    def listed(self) -> list[str]:
        return [one_line(text if len(text) <= _LONGEST_TEXT else "…" + text[-_LONGEST_TEXT:]) for text in self]


def page_data(study: Study, explanations: Sequence[Explanation]) -> dict[str, Any]:
    strings, sources = _Strings(), Sources(study.lowered.module)
    regions = [
        {
            "name": one_line(region.name),
            "runs": region.runs,
            "lanes": [one_line(name) for name in lane_names(study, index)],
            "labels": {node: strings.numbers(label) for node, label in labels(study, index, sources).items()},
            "trips": {call.node: call.trips for call in region.calls},
            "callees": {call.node: call.callees for call in region.calls},
        }
        for index, region in enumerate(study.lowered.program)
    ]
    orders = [_order(explanation, strings) for explanation in explanations]
    limit = None if study.memory_limit == UNLIMITED else study.memory_limit
    return {"regions": regions, "orders": orders, "limit": limit, "strings": strings.listed()}


def _order(explanation: Explanation, strings: _Strings) -> dict[str, Any]:
    evaluation = explanation.evaluation
    regions = [
        {
            "time": each.time,
            "bars": [(node, lane, begin, end - begin) for node, lane, begin, end in each.bars],
            "pauses": [(node, begin, end - begin) for node, begin, end in each.pauses],
            "memory": each.memory,
            "bodies": {call.node: taken_callees(evaluation, call)[-1] for call in region.calls},
        }
        for each, region in zip(timelines(evaluation), evaluation.program, strict=True)
    ]
    waits = [
        (
            w.region,
            w.node,
            round(w.cost_us * 1000),
            w.runs,
            *strings.numbers((w.reason, w.detail, w.source or w.op_name)),
        )
        for w in explanation.waits
    ]
    return {"label": explanation.label, "regions": regions, "waits": waits}
