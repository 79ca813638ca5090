"""The buffers that are alive when memory stands highest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from autoreorder.hlo import opcodes
from autoreorder.lowering.lower import Lowered
from autoreorder.lowering.source_map import SourceMap
from autoreorder.model.step import StepSchedule
from autoreorder.model.vectors import positions
from autoreorder.report.explain.terms import Facet, Labels, totals


@dataclass(frozen=True)
class LiveBuffer:
    name: str  # of the instruction that makes it
    computation: str
    size_bytes: int
    shape: str
    last_user: str
    source: str
    op_name: str
    mesh_axis: str  # of the transfer that fills it, if one does
    model_pass: str
    layers: dict[str, float]  # with their shares
    problem: int
    first: int  # the positions in the problem's order between which it is alive
    last: int


@dataclass(frozen=True)
class Peak:
    instruction: str  # the one that is running, in the innermost loop body
    computation: str
    buffers: list[LiveBuffer]  # the largest first; together they are the peak of live bytes
    loop: str  # what `computation` is, such as `backward loop, 80 trips`; empty for the entry
    problem: int
    position: int

    def bytes_by(self, term: Facet) -> dict[str, int]:
        """By `mesh_axis`, `model_pass` or `layer`, the largest first. The empty name has what the dump leaves open."""
        amounts = ((e.size_bytes, e.layers if term == "layer" else {getattr(e, term): 1.0}) for e in self.buffers)
        return {name: round(size) for name, size in totals(term, amounts).items()}


def find_peak(lowered: Lowered, step: StepSchedule, terms: Labels) -> Peak:
    buffers, running = list[LiveBuffer](), [len(step.schedules) - 1]
    for index in running:
        source, schedule = lowered.sources[index], step.schedules[index]
        at, position = int(schedule.memory.argmax()), positions(schedule.order).tolist()
        calls = {call.buffer: call for call in schedule.problem.calls}
        for number, (size, maker, users) in enumerate(schedule.problem.buffers):
            first, last = position[maker], max(map(position.__getitem__, users))
            if not size or not first <= at <= last:
                continue
            if number in calls:
                running.append(max(calls[number].callees, key=lambda i: step.schedules[i].peak))
            else:
                last_user = source.instruction(int(schedule.order[last])).name
                described = _described(source, number, terms)
                buffers.append(
                    LiveBuffer(**described, size_bytes=size, last_user=last_user, problem=index, first=first, last=last)
                )
    buffers.sort(key=lambda each: -each.size_bytes)
    name, instruction = source.computation.name, source.instruction(int(schedule.order[at]))
    return Peak(instruction.name, name, buffers, terms.passes.titles.get(name, ""), index, at)


def _described(source: SourceMap, buffer: int, terms: Labels) -> dict[str, Any]:
    array = source.arrays[buffer]
    assert array, "only a call's buffer has none"
    (maker, shape), computation = array, source.computation
    # An instruction's buffers stand together, in the order of its results.
    leaves = list(opcodes.result_shape(maker).leaves())
    alike = [index for index, leaf in leaves if leaf == shape]
    earlier = source.arrays[max(buffer - len(leaves), 0) : buffer].count(array)
    index = alike[earlier] if earlier < len(alike) else ()
    origin = terms.origin(computation, maker, index)
    line, op_name = terms.sources.of(origin[1])
    return {
        "name": maker.name,
        "computation": computation.name,
        "shape": f"{shape.element_type}[{','.join(map(str, shape.dimensions))}]",
        "source": line,
        "op_name": op_name,
        "mesh_axis": terms.mesh_axis(computation, maker),
        "model_pass": terms.passes.of(*origin),
        "layers": terms.layers.of(*origin, index if origin[1] is maker else None),
    }
