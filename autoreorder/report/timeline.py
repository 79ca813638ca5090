"""One run of a problem as bars on lanes, for the page and the trace. Times are nanoseconds from its beginning."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.model.calls import Call
from autoreorder.model.problem import KERNEL, NONE, START
from autoreorder.model.step import StepSchedule
from autoreorder.report.explain.explanation import Explanation
from autoreorder.report.explain.layers import joined
from autoreorder.report.explain.stalls import Pause, calls_on_main_stream, main_clock, pauses
from autoreorder.report.wording import route
from autoreorder.sizes import format_size

MAIN_LANE = "compute"


class Label(NamedTuple):
    name: str
    kind: str
    detail: str = ""
    source: str = ""
    op_name: str = ""
    mesh_axis: str = ""
    model_pass: str = ""
    layer: str = ""
    done: str = ""  # the name of a start's done


class Bar(NamedTuple):
    node: int
    lane: str
    begin: int
    end: int


class CallBar(NamedTuple):
    """A loop, call or conditional on the main stream."""

    node: int
    begin: int
    end: int
    trips: int
    callees: list[int]  # what each trip runs, in turn
    held: int  # the bytes that its caller has alive meanwhile


class Picture(NamedTuple):
    time: int
    bars: list[Bar]  # in the order of their begins, on each lane
    pauses: list[Pause]
    loops: list[CallBar]
    clock: list[int]  # when the main stream reaches each position, and when it leaves the last
    memory: list[tuple[int, int]]  # from each moment on, the bytes alive, with those of its callees


def labels(explanation: Explanation, index: int) -> dict[int, Label]:
    """By node, for those that have a bar."""
    lowered, terms, found = explanation.lowered, explanation.terms, {}
    source = lowered.sources[index]
    for number, node in enumerate(lowered.step[index].nodes):
        if node.role not in (KERNEL, START):
            continue
        place = _, instruction = source.computation, source.instruction(number)
        kind, detail, axis, layers = opcodes.kind(lowered.module, instruction), "", "", None
        if node.role == START and (transfer := lowered.durations.transfer(*place)):
            kind, axis, layers = transfer.kind, terms.mesh_axis(*place), terms.layers.of(*place)
            detail = f"{format_size(transfer.size_bytes)}, {route(transfer.group, transfer.limiting_link)}"
        elif kind == "custom-call":
            detail = opcodes.wrapped(lowered.module, instruction).attribute("custom_call_target")
        line, op_name = terms.sources.of(instruction)
        layer = joined(layers or dict.fromkeys(terms.layers.scopes(instruction)))
        done = "" if node.partner == NONE else source.instruction(node.partner).name
        jax_name = op_name if "/" in op_name else ""  # any other is only an earlier name of the instruction
        found[number] = Label(
            instruction.name, kind, detail, line, jax_name, axis, terms.passes.of(*place), layer, done
        )
    return found


def timeline(explanation: Explanation, index: int) -> Picture:
    schedule, streams = explanation.schedule.schedules[index], explanation.lowered.sources[index].streams
    problem, on_main_stream = schedule.problem, calls_on_main_stream(schedule.problem)
    order, begin, end, bars = schedule.order.tolist(), schedule.begin.tolist(), schedule.end.tolist(), []
    for number in order:
        node = problem.nodes[number]
        if node.role in (KERNEL, START):
            lane = MAIN_LANE if node.role == KERNEL or number in on_main_stream else streams[node.stream]
            bars.append(Bar(number, lane, begin[number], end[number]))
    clock, alive, memory = main_clock(schedule).tolist(), schedule.memory.tolist(), list[tuple[int, int]]()
    for moment, size in zip(clock, alive, strict=False):
        if not memory or memory[-1][1] != size:
            memory.append((moment, size))
    loops = []
    for call in (each for each in problem.calls if each.node in on_main_stream):
        held = alive[order.index(call.node)] - problem.buffers[call.buffer].size
        loops.append(CallBar(call.node, begin[call.node], end[call.node], *_trips(explanation.schedule, call), held))
    return Picture(schedule.time, bars, pauses(schedule), sorted(loops, key=lambda each: each.begin), clock, memory)


def _trips(step: StepSchedule, call: Call) -> tuple[int, list[int]]:
    taken = step.taken_callees(call)
    return [*taken.values()][-1], [callee for callee, runs in taken.items() if runs]
