"""The arrays that a sequence computes, and who reads each, through whatever views."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction
from autoreorder.hlo.shapes import Index

VIEWS = frozenset({"bitcast", "get-tuple-element", "tuple"})


class Value(NamedTuple):
    """An array as one instruction leaves it. An update in place makes a new value; a done makes its start's."""

    maker: str
    path: Index = ()  # into the maker's shape


class Values:
    """`bound` holds those of which a reader cannot be given a copy instead."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.readers: dict[Value, list[Instruction]] = {}
        self.bound: set[Value] = set()
        self._starts = {done.name: start for start, done in opcodes.dones_by_start(computation).items()}
        self._held: dict[str, dict[Index, Value]] = {}
        for instruction in computation.instructions:
            self._held[instruction.name] = self._trace(instruction)
        self.bound.update(self.held_by(computation.root_name))

    def work_of(self, maker: str) -> Instruction:
        """The start of a done, and any other maker itself."""
        return self.computation.by_name[self._starts.get(maker, maker)]

    def held_by(self, name: str) -> Iterator[Value]:
        return iter(self._held[name].values())

    def read_by(self, instruction: Instruction) -> list[Value]:
        return list(dict.fromkeys(value for name in instruction.operands for value in self.held_by(name)))

    def _trace(self, instruction: Instruction) -> dict[Index, Value]:
        if instruction.opcode in VIEWS:
            held = self._viewed(instruction)
            if instruction.control_predecessors:
                self.bound.update(held.values())
            return held
        if instruction.opcode in opcodes.FORWARDERS:
            self.bound.update(self.read_by(instruction))
        for operand in self.computation.operands_of(instruction):
            self._bind_unless_spelled_out(operand)
        for value in self.read_by(instruction):
            self.readers[value].append(instruction)
        made = {path: Value(instruction.name, path) for path, _ in instruction.shape.leaves()}
        self.readers |= {value: [] for value in made.values()}
        return made

    def _viewed(self, view: Instruction) -> dict[Index, Value]:
        operands = [self._held[name] for name in view.operands]
        if view.opcode == "tuple":
            return {(n, *path): value for n, held in enumerate(operands) for path, value in held.items()}
        if view.opcode == "bitcast":
            return operands[0]
        if not view.shape.is_tuple:
            return {(): operands[0][view.number,]}
        return {path[1:]: value for path, value in operands[0].items() if path[0] == view.number}

    def _bind_unless_spelled_out(self, operand: Instruction) -> None:
        """One element can be exchanged only where a `tuple` instruction lists it."""
        if operand.opcode == "tuple":
            for element in self.computation.operands_of(operand):
                self._bind_unless_spelled_out(element)
        elif operand.shape.is_tuple:
            self.bound.update(self.held_by(operand.name))
