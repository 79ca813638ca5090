"""Orders as a trace in Chrome's JSON format, which Perfetto opens. An order is a process, and a stream a thread."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from autoreorder.report.explain.explanation import Explanation
from autoreorder.report.timeline import MAIN_LANE, labels, timeline

PerfettoEvent = dict[str, Any]
_WAITS = "exposed waits"


def format_trace(explanations: Sequence[Explanation]) -> str:
    events = [event | {"pid": process} for process, each in enumerate(explanations, 1) for event in _events(each)]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, separators=(",", ":"))


def _events(explanation: Explanation) -> Iterator[PerfettoEvent]:
    """A loop's first iteration is drawn inside the loop's own slice."""
    drawn = [timeline(explanation, index) for index in range(len(explanation.lowered.step))]
    reasons = {(wait.problem, wait.node): f"{wait.reason}: {wait.detail}" for wait in explanation.waits}
    threads = {MAIN_LANE: 1, _WAITS: 2}
    origins = {len(drawn) - 1: 0}
    for index in reversed(range(len(drawn))):
        if index not in origins:
            continue
        origin, named = origins[index], labels(explanation, index)
        trips = {loop.node: loop.trips for loop in drawn[index].loops}
        for node, lane, begin, end in drawn[index].bars:
            details = {key: value for key, value in named[node]._asdict().items() if value and key != "name"}
            details |= {"iterations": trips[node]} if node in trips else {}
            thread = threads.setdefault(lane, len(threads) + 1)
            yield _slice(named[node].name, thread, origin + begin, end - begin, details)
        for loop in drawn[index].loops:
            begin = loop.begin
            for callee in loop.callees:
                if begin + drawn[callee].time <= loop.end:
                    origins.setdefault(callee, origin + begin)
                begin += drawn[callee].time
        for node, begin, end in drawn[index].pauses:
            details = {"reason": reasons.get((index, node), "")}
            yield _slice(named[node].name, threads[_WAITS], origin + begin, end - begin, details)
    for moment, size in drawn[-1].memory:
        yield {"ph": "C", "name": "temporary memory", "ts": moment / 1000, "args": {"bytes": size}}
    yield {
        "ph": "M",
        "name": "process_name",
        "args": {"name": f"{explanation.label}: {explanation.lowered.module.name}"},
    }
    for name, thread in threads.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": name}}


def _slice(name: str, thread: int, begin_ns: int, length_ns: int, details: dict[str, Any]) -> PerfettoEvent:
    return {"ph": "X", "name": name, "tid": thread, "ts": begin_ns / 1000, "dur": length_ns / 1000, "args": details}
