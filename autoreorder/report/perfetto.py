"""Orders as a trace in Chrome's JSON format, which Perfetto opens. An order is a process, and a stream a thread."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from autoreorder.explain.explanation import Explanation
from autoreorder.explain.sources import Sources
from autoreorder.report.timeline import MAIN_LANE, Label, labels, lane_names, timelines

Event = dict[str, Any]
_WAITS = "exposed waits"


def format_trace(explanations: Sequence[Explanation]) -> str:
    lowered = explanations[-1].lowered
    sources = Sources(lowered.module)
    named = [labels(lowered, index, sources) for index in range(len(lowered.step))]
    events = [
        event | {"pid": process}
        for process, explanation in enumerate(explanations, 1)
        for event in _events(explanation, named)
    ]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, separators=(",", ":"))


def _events(explanation: Explanation, named: list[dict[int, Label]]) -> Iterator[Event]:
    """A loop's first iteration is drawn inside the loop's own slice."""
    whole, drawn = explanation.schedule, timelines(explanation.schedule)
    reasons = {(wait.problem, wait.node): f"{wait.reason}: {wait.detail}" for wait in explanation.waits}
    threads = {"compute": 1, _WAITS: 2}
    origins = {len(drawn) - 1: 0}
    for index in reversed(range(len(drawn))):
        if index not in origins:
            continue
        origin, lanes = origins[index], lane_names(explanation.lowered, index)
        calls = {call.node: call for call in whole.step[index].calls}
        for node, lane, begin, end in drawn[index].bars:
            label, thread = named[index][node], threads.setdefault(lanes[lane], len(threads) + 1)
            details = {key: value for key, value in label._asdict().items() if value and key != "name"}
            if node in calls:
                details["iterations"] = calls[node].trips
                inner = origin + begin
                for callee in whole.taken_callees(calls[node]) if lane == MAIN_LANE else ():
                    if inner + drawn[callee].time <= origin + end:
                        origins.setdefault(callee, inner)
                    inner += drawn[callee].time
            yield _slice(label.name, thread, origin + begin, end - begin, details)
        for node, begin, end in drawn[index].pauses:
            details = {"reason": reasons.get((index, node), "")}
            yield _slice(named[index][node].name, threads[_WAITS], origin + begin, end - begin, details)
    for moment, size in drawn[-1].memory:
        yield {"ph": "C", "name": "temporary memory", "ts": moment / 1000, "args": {"bytes": size}}
    yield {
        "ph": "M",
        "name": "process_name",
        "args": {"name": f"{explanation.label}: {explanation.lowered.module.name}"},
    }
    for name, thread in threads.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": name}}


def _slice(name: str, thread: int, begin_ns: int, length_ns: int, details: dict[str, Any]) -> Event:
    return {"ph": "X", "name": name, "tid": thread, "ts": begin_ns / 1000, "dur": length_ns / 1000, "args": details}
