"""What XLA's rematerialization counts, and the limit over which it starts. It runs just after the pass.

Its analysis (`tuple_points_to_analysis.cc`) is coarser than buffer assignment's: nothing is overwritten unless that is
declared, a call or a conditional makes new arrays, and a barrier keeps its operands alive.
"""

from __future__ import annotations

import re

import numpy as np

from autoreorder.allocation.call_sites import CallSites, Site
from autoreorder.allocation.device_memory import device_memory, usable_bytes
from autoreorder.allocation.rematerialization_count import CountedArrays
from autoreorder.allocation.value_arrays import POINTER_BYTES, ragged, value_bytes
from autoreorder.allocation.values import Value, ValueMaker
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module, parse_aliasing
from autoreorder.hlo.shapes import Shape
from autoreorder.model.problem import NONE, integers
from autoreorder.target import Target

_BASE_PERCENT = 80  # of the device, where the compile states no size (`gpu_hlo_schedule.cc`)
_COPY_NAME = re.compile(r"\.remat(?:\d*(?:\.\d+)*$|_(?:un)?compressed)")


def rematerialization_limit(module: Module, target: Target) -> int:
    base = target.device_memory_size or usable_bytes(target) * _BASE_PERCENT // 100
    device = device_memory(module, target)
    held = device.needed_bytes(sum(_table_bytes(each.shape) for each in (*module.entry.parameters, module.entry.root)))
    return max(base - held, 0) * target.slop_factor // 100


def rematerialized(module: Module) -> list[Instruction]:
    """The copies that XLA's rematerialization has left in a final module."""
    instructions = (each for computation in opcodes.sequences(module) for each in computation.instructions)
    return [each for each in instructions if _COPY_NAME.search(each.name)]


def _table_bytes(shape: Shape) -> int:
    return sum(POINTER_BYTES + _table_bytes(element) for element in shape.elements)


def counted_arrays(sites: CallSites, agreed_workspaces: bool, follows_async_aliasing: bool) -> CountedArrays:
    tracer = _Tracer(sites.module, follows_async_aliasing)
    free = {value for site in sites.sites for value in tracer.trace(site)}
    values, frames = tracer.values, {site: index for index, site in enumerate(sites.sites)}
    number = {value: at for at, value in enumerate(values)}
    return CountedArrays(
        size=integers([value_bytes(sites.module, value, agreed_workspaces) for value in values]),
        frame=integers([frames[value.site] for value in values]),
        is_free=np.array([value in free or value.maker.opcode == "parameter" for value in values], np.bool_),
        pair=integers([value.site.pairs.get(value.maker.name, NONE) for value in values]),
        is_async_only=np.array([value.is_async_only for value in values], np.bool_),
        birth=integers([value.birth for value in values]),
        synchronous_birth=integers([value.site.finish(value.maker) for value in values]),
        uses=ragged([value.uses for value in values]),
        in_place=integers([number[each] for pair in tracer.in_place for each in pair]).reshape(-1, 2),
    )


class _Tracer(ValueMaker):
    def __init__(self, module: Module, follows_async_aliasing: bool) -> None:
        super().__init__(module)
        self.follows_async_aliasing = follows_async_aliasing

    def trace(self, site: Site) -> list[Value]:
        """Returns the results."""
        found: dict[str, Value] = {}
        for each in site.computation.instructions:
            found[each.name] = self.result(site, each, [found[name] for name in each.operands])
        return [value for _, value in found[site.computation.root_name].parts()]

    def result(self, site: Site, instruction: Instruction, operands: list[Value]) -> Value:
        opcode, point = instruction.opcode, site.first[instruction.name]
        if opcode == "get-tuple-element":
            operands[0].uses.append(point)
            return operands[0].elements[instruction.number]
        for operand in operands:
            operand.live_until(site.finish(instruction))
        if opcode == "tuple" or (opcode == "copy" and instruction.shape.is_tuple):
            elements = tuple(operands) if opcode == "tuple" else operands[0].elements
            return self.table(site, instruction, instruction.shape, elements)
        if opcode == "while" or opcodes.is_update(instruction) or opcode in opcodes.FORWARDERS:
            return operands[0]
        if opcodes.is_done(instruction):
            return self.finished(site, instruction, operands[0])
        result = self.define(site, instruction, opcodes.result_shape(instruction), point)
        if opcode == "fusion" or (opcodes.is_start(instruction) and self.follows_async_aliasing):
            self.note_aliasing(instruction, operands, result)
        if not opcodes.is_start(instruction):
            return result
        result.live_until(site.finish(instruction))
        return self.wrapping(site, instruction, operands, result)

    def note_aliasing(self, instruction: Instruction, operands: list[Value], result: Value) -> None:
        inside = len(opcodes.result_index(instruction))
        for index, (number, inner) in parse_aliasing(instruction.attribute("output_to_operand_aliasing")).items():
            self.in_place.append((result.at(index[inside:]), operands[number].at(inner)))
