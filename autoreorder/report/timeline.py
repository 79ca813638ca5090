"""One run of a problem as bars on lanes, for the page and the trace. Times are nanoseconds from its beginning."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.explain.sources import Sources
from autoreorder.explain.stalls import Pause, calls_on_main_stream, main_clock, pauses
from autoreorder.hlo import opcodes
from autoreorder.lowering.lower import Lowered
from autoreorder.model.problem import KERNEL, START
from autoreorder.model.step import StepSchedule
from autoreorder.model.step_bounds import rooms
from autoreorder.sizes import format_size

MAIN_LANE = 0  # side stream i is lane i + 1


class Label(NamedTuple):
    name: str
    kind: str
    detail: str
    source: str
    op_name: str


class Bar(NamedTuple):
    node: int
    lane: int
    begin: int
    end: int


class Timeline(NamedTuple):
    time: int
    bars: list[Bar]  # in the order of their begins, on each lane
    pauses: list[Pause]
    memory: list[tuple[int, int]]  # from each moment on, the bytes alive, with the most that callers hold


def lane_names(lowered: Lowered, index: int) -> list[str]:
    return ["compute", *lowered.sources[index].streams]


def labels(lowered: Lowered, index: int, sources: Sources) -> dict[int, Label]:
    """By node, for those that have a bar."""
    source, found = lowered.sources[index], {}
    for number, node in enumerate(lowered.step[index].nodes):
        if node.role not in (KERNEL, START):
            continue
        instruction = source.instruction(number)
        kind, detail = opcodes.kind(lowered.module, instruction), ""
        if node.role == START and (transfer := lowered.durations.transfer(source.computation, instruction)):
            kind = transfer.kind
            detail = f"{format_size(transfer.size_bytes)}, {transfer.group}, limited by {transfer.limiting_link}"
        elif kind == "custom-call":
            detail = opcodes.wrapped(lowered.module, instruction).attribute("custom_call_target")
        found[number] = Label(instruction.name, kind, detail, *sources.of(instruction))
    return found


def timelines(whole: StepSchedule) -> list[Timeline]:
    """By problem."""
    room = rooms(whole, whole.peak)
    return [_timeline(whole, index, whole.peak - each) for index, each in enumerate(room)]


def _timeline(whole: StepSchedule, index: int, held: int) -> Timeline:
    schedule = whole.schedules[index]
    problem, loops = schedule.problem, calls_on_main_stream(schedule.problem)
    begin, end, bars = schedule.begin.tolist(), schedule.end.tolist(), []
    for number in schedule.order.tolist():
        node = problem.nodes[number]
        if node.role in (KERNEL, START):
            lane = MAIN_LANE if node.role == KERNEL or number in loops else node.stream + 1
            bars.append(Bar(number, lane, begin[number], end[number]))
    memory: list[tuple[int, int]] = []
    for moment, size in zip(main_clock(schedule).tolist(), schedule.memory.tolist(), strict=False):
        if not memory or memory[-1][1] != held + size:
            memory.append((moment, held + size))
    return Timeline(schedule.time, bars, pauses(schedule), memory)
