"""Values as buffer assignment and rematerialization both see them: arrays, and the tables that point to arrays."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autoreorder.allocation.clock import Clock
from autoreorder.hlo import opcodes, workspaces
from autoreorder.hlo.shapes import Index, Shape
from autoreorder.model.lists import Lists
from autoreorder.model.vectors import Flags, Integers, integers

POINTER_BYTES = 8


class ValueMaker:
    """A maker is the number of an instruction in `clock`."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.module = clock, clock.module
        self.maker: list[int] = []  # by value, as are the next two
        self.shape: list[Shape] = []
        self.elements: list[tuple[int, ...]] = []
        self.same_as: dict[int, int] = {}  # what a loop hands through unchanged is one value
        self.async_only: set[int] = set()
        self.in_place: list[tuple[int, int]] = []  # (result, operand), unless the result's maker turns synchronous

    def define(self, maker: int, shape: Shape) -> int:
        value = self.table(maker, shape, ())
        if shape.is_tuple:
            self.elements[value] = tuple([self.define(maker, element) for element in shape.elements])
        return value

    def table(self, maker: int, shape: Shape, elements: tuple[int, ...]) -> int:
        self.maker.append(maker)
        self.shape.append(shape)
        self.elements.append(elements)
        return len(self.maker) - 1

    def at(self, value: int, index: Index) -> int:
        for step in index:
            value = self.elements[value][step]
        return value

    def parts(self, value: int, index: Index = ()) -> Iterator[tuple[Index, int]]:
        yield index, value
        for step, element in enumerate(self.elements[value]):
            yield from self.parts(element, (*index, step))

    def original(self, value: int) -> int:
        while value in self.same_as:
            value = self.same_as[value]
        return value

    def wrapping(self, maker: int, operands: list[int], result: int) -> int:
        """The start's own value: tables, contexts, and its operands beside its result."""
        start = self.clock.instructions[maker]
        if not (at := opcodes.result_index(start)):
            return result
        first, parts = len(self.maker), []
        for step, shape in enumerate(start.shape.elements):
            if step == at[0]:
                parts.append(result)
            elif step != 1 - at[0] or start.opcode == "recv":
                parts.append(self.define(maker, shape))
            else:
                parts.append(self.table(maker, shape, tuple(operands)) if shape.is_tuple else operands[0])
        whole = self.table(maker, start.shape, tuple(parts))
        self.async_only.update(range(first, whole + 1))
        return whole

    def finished(self, maker: int, pending: int) -> int:
        done, elements = self.clock.instructions[maker], self.elements[pending]
        if done.opcode == "send-done":
            return self.define(maker, done.shape)
        if done.opcode == "recv-done":
            return self.table(maker, done.shape, (elements[0], elements[-1]))
        if (original := self.original(pending)) in self.async_only:
            return self.at(pending, opcodes.result_index(self.clock.instructions[self.maker[original]]))
        if done.opcode == "all-reduce-done" and self.shape[pending].size_bytes == done.shape.size_bytes:
            return pending
        return elements[0 if done.opcode == "copy-done" else 1]  # it was started before a loop

    def with_elements(self, values: Integers, points: Integers) -> tuple[Integers, Integers]:
        """Uses of values, and those that follow of all that their tables point to."""
        elements, found = Lists.of(self.elements), [(values, points)]
        while len(values):
            inner = elements.taken(values)
            found.append((values := inner.values, points := points[inner.owners]))
        return np.concatenate([each for each, _ in found]), np.concatenate([each for _, each in found])

    def sizes(self, agreed_workspaces: bool) -> Integers:
        """By value."""
        found = [
            POINTER_BYTES * len(e) if s.is_tuple else s.size_bytes
            for s, e in zip(self.shape, self.elements, strict=True)
        ]
        for value, shape in enumerate(self.shape) if agreed_workspaces else ():
            if shape.element_type in workspaces.TYPES:
                found[value] = workspaces.agreed_bytes(self.module, self.clock.instructions[self.maker[value]], shape)
        return integers(found)

    def flags(self, chosen: set[int]) -> Flags:
        found = np.zeros(len(self.maker), np.bool_)
        found[list(chosen)] = True
        return found
