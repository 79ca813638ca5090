"""Orders as a trace in Chrome's JSON format, which Perfetto opens. An order is a process, and a stream a thread."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from autoreorder.explain.explanation import Explanation
from autoreorder.explain.sources import Sources
from autoreorder.explain.stalls import taken_callees
from autoreorder.pipeline import Study
from autoreorder.report.timeline import MAIN_LANE, Label, labels, lane_names, timelines

Event = dict[str, Any]
_WAITS = "exposed waits"


def format_trace(study: Study, explanations: Sequence[Explanation]) -> str:
    sources = Sources(study.lowered.module)
    named = [labels(study, index, sources) for index in range(len(study.lowered.sequences))]
    events = [
        event | {"pid": process}
        for process, explanation in enumerate(explanations, 1)
        for event in _events(study, explanation, named)
    ]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, separators=(",", ":"))


def _events(study: Study, explanation: Explanation, named: list[dict[int, Label]]) -> Iterator[Event]:
    """A loop's first iteration is drawn inside the loop's own slice."""
    evaluation, drawn = explanation.evaluation, timelines(explanation.evaluation)
    reasons = {(wait.region, wait.node): f"{wait.reason}: {wait.detail}" for wait in explanation.waits}
    threads = {"compute": 1, _WAITS: 2}
    origins = {len(drawn) - 1: 0}
    for index in reversed(range(len(drawn))):
        if index not in origins:
            continue
        origin, lanes = origins[index], lane_names(study, index)
        calls = {call.node: call for call in evaluation.program[index].calls}
        for node, lane, begin, end in drawn[index].bars:
            label, thread = named[index][node], threads.setdefault(lanes[lane], len(threads) + 1)
            details = {key: value for key, value in label._asdict().items() if value and key != "name"}
            if node in calls:
                details["iterations"] = calls[node].trips
                inner = origin + begin
                for callee in taken_callees(evaluation, calls[node]) if lane == MAIN_LANE else ():
                    if inner + drawn[callee].time <= origin + end:
                        origins.setdefault(callee, inner)
                    inner += drawn[callee].time
            yield _slice(label.name, thread, origin + begin, end - begin, details)
        for node, begin, end in drawn[index].pauses:
            details = {"reason": reasons.get((index, node), "")}
            yield _slice(named[index][node].name, threads[_WAITS], origin + begin, end - begin, details)
    for moment, size in drawn[-1].memory:
        yield {"ph": "C", "name": "temporary memory", "ts": moment / 1000, "args": {"bytes": size}}
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{explanation.label}: {study.source.name}"}}
    for name, thread in threads.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": name}}


def _slice(name: str, thread: int, begin_ns: int, length_ns: int, details: dict[str, Any]) -> Event:
    return {"ph": "X", "name": name, "tid": thread, "ts": begin_ns / 1000, "dur": length_ns / 1000, "args": details}
