"""The buffers that are alive when memory stands highest."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.explain.sources import Sources
from autoreorder.lowering.lower import Lowered
from autoreorder.model.problem import positions
from autoreorder.model.step import Evaluation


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


def find_peak(lowered: Lowered, evaluation: Evaluation) -> Peak:
    sources, buffers = Sources(lowered.module), []
    running = [len(evaluation.regions) - 1]
    for index in running:
        sequence, (problem, schedule, *_) = lowered.sequences[index], evaluation.regions[index]
        at, position = int(schedule.memory.argmax()), positions(schedule.order).tolist()
        computation = sequence.graph.computation.name
        calls = {call.buffer: call for call in evaluation.program[index].calls}
        for number, (size, maker, users) in enumerate(problem.buffers):
            last = max(users, key=position.__getitem__)
            if not size or not position[maker] <= at <= position[last]:
                continue
            if storage := sequence.graph.storages[number]:
                shape = f"{storage.shape.element_type}[{','.join(map(str, storage.shape.dimensions))}]"
                user = sequence.instruction(last).name
                buffers.append(
                    LiveBuffer(storage.maker.name, computation, size, shape, user, *sources.of(storage.maker))
                )
            else:
                running.append(max(calls[number].callees, key=lambda i: evaluation.regions[i].schedule.peak))
    buffers.sort(key=lambda each: -each.size_bytes)
    return Peak(sequence.instruction(int(schedule.order[at])).name, computation, buffers)
