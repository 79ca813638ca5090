"""The buffers that are alive when memory stands highest."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.explain.sources import Sources
from autoreorder.lowering.lower import Lowered
from autoreorder.model.problem import positions
from autoreorder.model.step import StepSchedule


@dataclass(frozen=True)
class LiveBuffer:
    name: str  # of the instruction that makes it
    computation: str
    size_bytes: int
    shape: str
    last_user: str
    source: str
    op_name: str


@dataclass(frozen=True)
class Peak:
    instruction: str  # the one that is running, in the innermost loop body
    computation: str
    buffers: list[LiveBuffer]  # the largest first; together they are the peak


def find_peak(lowered: Lowered, whole: StepSchedule) -> Peak:
    sources, buffers = Sources(lowered.module), []
    running = [len(whole.schedules) - 1]
    for index in running:
        source, schedule = lowered.sources[index], whole.schedules[index]
        problem = schedule.problem
        at, position = int(schedule.memory.argmax()), positions(schedule.order).tolist()
        computation = problem.name
        calls = {call.buffer: call for call in problem.calls}
        for number, (size, maker, users) in enumerate(problem.buffers):
            last = max(users, key=position.__getitem__)
            if not size or not position[maker] <= at <= position[last]:
                continue
            if array := source.arrays[number]:
                made_by, shape = array[0], f"{array[1].element_type}[{','.join(map(str, array[1].dimensions))}]"
                user = source.instruction(last).name
                buffers.append(LiveBuffer(made_by.name, computation, size, shape, user, *sources.of(made_by)))
            else:
                running.append(max(calls[number].callees, key=lambda i: whole.schedules[i].peak))
    buffers.sort(key=lambda each: -each.size_bytes)
    return Peak(source.instruction(int(schedule.order[at])).name, computation, buffers)
