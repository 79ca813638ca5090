"""What XLA's rematerialization counts, and the limit over which it starts. It runs just after the pass.

Its analysis (`tuple_points_to_analysis.cc`) is coarser than buffer assignment's: nothing is overwritten unless that is
declared, a call or a conditional makes new arrays, and a barrier keeps its operands alive.
"""

from __future__ import annotations

import re

import numpy as np

from autoreorder.allocation.assignment import united
from autoreorder.allocation.clock import Clock, Site
from autoreorder.allocation.device_memory import device_memory, usable_bytes
from autoreorder.allocation.values import POINTER_BYTES, ValueMaker
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module, parse_aliasing
from autoreorder.hlo.shapes import Shape
from autoreorder.model.lists import Lists
from autoreorder.model.problem import NONE
from autoreorder.model.vectors import Flags, Integers, columns, identity, integers, zeros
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


class Count(ValueMaker):
    """The count by which XLA decides whether to rematerialize (`hlo_rematerialization.cc`): a peak of live bytes."""

    def __init__(self, clock: Clock, follows_async_aliasing: bool) -> None:
        super().__init__(clock)
        self._follows_async_aliasing = follows_async_aliasing
        self._reads: list[int] = []  # a value, then an instruction that needs it with its elements, and so on
        self._looks: list[int] = []  # the same for one that needs a table alone
        self._firsts, free = [0], set[int]()  # by site: its first value
        for site in clock.sites:
            free.update(self._trace(site))
            self._firsts.append(len(self.maker))
        self._makers, self._is_async_only = integers(self.maker), self.flags(self.async_only)
        parameters = (
            value for value, maker in enumerate(self.maker) if clock.instructions[maker].opcode == "parameter"
        )
        self._is_free = self.flags(free.union(parameters))
        (read, readers), (seen, lookers) = (integers(each).reshape(-1, 2).T for each in (self._reads, self._looks))
        read, points = self.with_elements(read, clock.finish[readers])
        values = np.concatenate((identity(len(self.maker)), read, seen))
        points = np.concatenate((clock.first[self._makers], points, clock.first[lookers]))
        self._uses = Lists.of_pairs(values, points, len(self.maker))

    def _trace(self, site: Site) -> list[int]:
        """Returns the results."""
        held: list[int] = []
        for at, operands in enumerate(site.flow.operands):
            held.append(self._result(site.base + at, site.flow.instructions[at], [held[each] for each in operands]))
        return [value for _, value in self.parts(held[site.flow.root])]

    def _result(self, maker: int, instruction: Instruction, operands: list[int]) -> int:
        opcode = instruction.opcode
        if opcode == "get-tuple-element":
            self._looks += operands[0], maker
            return self.elements[operands[0]][instruction.number]
        for operand in operands:
            self._reads += operand, maker
        if opcode == "tuple" or (opcode == "copy" and instruction.shape.is_tuple):
            return self.table(
                maker, instruction.shape, tuple(operands) if opcode == "tuple" else self.elements[operands[0]]
            )
        if opcode == "while" or opcode in opcodes.FORWARDERS or opcodes.is_update(instruction):
            return operands[0]
        if opcodes.is_done(instruction):
            return self.finished(maker, operands[0])
        result, is_start = self.define(maker, opcodes.result_shape(instruction)), opcodes.is_start(instruction)
        aliasing = instruction.attribute("output_to_operand_aliasing")
        if aliasing and (opcode == "fusion" or (is_start and self._follows_async_aliasing)):
            inside = len(opcodes.result_index(instruction))
            for index, (number, inner) in parse_aliasing(aliasing).items():
                self.in_place.append((self.at(result, index[inside:]), self.at(operands[number], inner)))
        if not is_start:
            return result
        self._reads += result, maker
        return self.wrapping(maker, operands, result)

    def peak(self, size: Integers, time: Integers, is_sync: Flags) -> int:
        """The peaks of all that an instruction calls are added to what is alive at it."""
        clock, makers, own = self.clock, self._makers, identity(len(size))
        made_sync, in_place = np.append(is_sync, False)[clock.pair[makers]], columns(self.in_place).T
        label = united(own, in_place[~made_sync[in_place[:, 0]]])
        start, end = time[np.where(made_sync, clock.finish[makers], clock.first[makers])], self._uses.most(time, NONE)
        np.maximum.at(end, label, end.copy())
        size = np.where((label == own) & ~(made_sync & self._is_async_only), size, 0)
        size[label[self._is_free]] = 0
        called, peak = zeros(len(time)), 0
        for index, site in reversed(list(enumerate(clock.sites))):
            values, slots = slice(*self._firsts[index : index + 2]), site.first_point + identity(len(site.widths))
            slots = slots[np.argsort(time[slots])]
            change = zeros(len(slots) + 1)
            np.add.at(change, np.searchsorted(time[slots], start[values]), size[values])
            np.subtract.at(change, np.searchsorted(time[slots], end[values], "right"), size[values])
            peak = int((np.cumsum(change[:-1]) + called[slots]).max())
            if site.caller != NONE:
                called[site.caller] += peak
        return peak
