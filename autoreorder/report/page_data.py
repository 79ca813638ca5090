"""What the page's script draws. Rows are arrays and texts are numbers in `strings`, which keeps the page small."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from autoreorder.explain.explanation import Explanation
from autoreorder.explain.sources import Sources
from autoreorder.model.problem import UNLIMITED
from autoreorder.report.text import one_line
from autoreorder.report.timeline import labels, lane_names, timelines

_LONGEST_TEXT = 160  # JAX's names for operations reach thousands of characters, and their ends say most


class _Strings(dict[str, int]):
    def numbers(self, texts: Iterable[str]) -> list[int]:
        return [self.setdefault(text, len(self)) for text in texts]

    def listed(self) -> list[str]:
        return [one_line(text if len(text) <= _LONGEST_TEXT else "…" + text[-_LONGEST_TEXT:]) for text in self]


def page_data(explanations: Sequence[Explanation]) -> dict[str, Any]:
    lowered, memory_limit = explanations[-1].lowered, explanations[-1].memory_limit
    strings, sources = _Strings(), Sources(lowered.module)
    regions = [
        {
            "name": one_line(problem.name),
            "runs": problem.runs,
            "lanes": [one_line(name) for name in lane_names(lowered, index)],
            "labels": {node: strings.numbers(label) for node, label in labels(lowered, index, sources).items()},
            "trips": {call.node: call.trips for call in problem.calls},
            "callees": {call.node: call.callees for call in problem.calls},
        }
        for index, problem in enumerate(lowered.step)
    ]
    orders = [_order(explanation, strings) for explanation in explanations]
    limit = None if memory_limit == UNLIMITED else memory_limit
    return {"regions": regions, "orders": orders, "limit": limit, "strings": strings.listed()}


def _order(explanation: Explanation, strings: _Strings) -> dict[str, Any]:
    whole = explanation.schedule
    regions = [
        {
            "time": each.time,
            "bars": [(node, lane, begin, end - begin) for node, lane, begin, end in each.bars],
            "pauses": [(node, begin, end - begin) for node, begin, end in each.pauses],
            "memory": each.memory,
            "bodies": {call.node: [*whole.taken_callees(call)][-1] for call in problem.calls},
        }
        for each, problem in zip(timelines(whole), whole.step, strict=True)
    ]
    waits = [
        (
            w.problem,
            w.node,
            round(w.cost_us * 1000),
            w.runs,
            *strings.numbers((w.reason, w.detail, w.source or w.op_name)),
        )
        for w in explanation.waits
    ]
    return {"label": explanation.label, "regions": regions, "waits": waits}
