"""One sequence as arrays: who uses each instruction, and who makes and reads each value, through whatever views.

An instruction is its position in the computation. A value is an array as one instruction leaves it, numbered in the
order of making. So an update in place makes a new value, and so do a done and a barrier: whether two values share
their memory is not decided here.
"""

from __future__ import annotations

from functools import cached_property
from typing import TypeAlias

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction
from autoreorder.hlo.shapes import Index, Shape

VIEWS = frozenset({"bitcast", "get-tuple-element", "tuple"})  # they neither make a value nor read one

Held: TypeAlias = "int | tuple[Held, ...]"  # values, nested as the tuples of a shape are


def flow_of(computation: Computation) -> Flow:
    """Built once for each computation, and shared: do not change its lists."""
    if Flow not in computation.analyses:
        computation.analyses[Flow] = Flow(computation)
    found: Flow = computation.analyses[Flow]
    return found


class Flow:
    """Each part is worked out when it is first asked for, so asking a fusion's body for its users costs little."""

    def __init__(self, computation: Computation) -> None:
        self.computation, self.instructions = computation, computation.instructions
        self.position = {each.name: at for at, each in enumerate(self.instructions)}
        self.root = self.position[computation.root_name]
        self.operands = [tuple(map(self.position.__getitem__, each.operands)) for each in self.instructions]

    @cached_property
    def users(self) -> list[list[int]]:
        """By position: those that have it as an operand, in order and each once."""
        found: list[list[int]] = [[] for _ in self.instructions]
        for at, operands in enumerate(self.operands):
            for operand in set(operands):
                found[operand].append(at)
        return found

    def users_of(self, name: str) -> list[Instruction]:
        return [self.instructions[at] for at in self.users[self.position[name]]]

    @cached_property
    def done(self) -> list[int]:
        """By position: the done of a start that has one here, and any other instruction itself."""
        found = list(range(len(self.instructions)))
        for start, done in opcodes.dones_by_start(self.computation).items():
            found[self.position[start]] = self.position[done.name]
        return found

    @cached_property
    def start(self) -> list[int]:
        """By position: the start of a done that has one here, and any other instruction itself."""
        found = list(range(len(self.instructions)))
        for start, done in enumerate(self.done):
            if start != done:
                found[done] = start
        return found

    @cached_property
    def values(self) -> Values:
        return Values(self)

    @cached_property
    def bound(self) -> set[int]:
        """The values of which a reader cannot be given a copy instead."""
        values = self.values
        found = set(values.held_by(self.root))
        for at, each in enumerate(self.instructions):
            if each.opcode in VIEWS:
                found.update(values.held_by(at) if each.control_predecessors else ())
            elif each.opcode in opcodes.FORWARDERS:
                found.update(values.reads[at])
            else:
                # One element can be exchanged only where a `tuple` instruction lists it.
                waiting = list(self.operands[at])
                for operand in waiting:
                    if self.instructions[operand].opcode == "tuple":
                        waiting += self.operands[operand]
                    elif self.instructions[operand].shape.is_tuple:
                        found.update(values.held_by(operand))
        return found


class Values:
    """Of one `Flow`. Parameters and constants make values too."""

    def __init__(self, flow: Flow) -> None:
        self._position = flow.position
        self.maker: list[int] = []  # by value
        self.path: list[Index] = []  # by value: its place in the maker's shape
        self.shape: list[Shape] = []  # by value
        self.readers: list[list[int]] = []  # by value, in order and each once
        self.held: list[Held] = []  # by position: what its result stands for
        self.reads: list[tuple[int, ...]] = []  # by position, in the order of its operands and each once
        held = self.held
        for at, (each, operands) in enumerate(zip(flow.instructions, flow.operands, strict=True)):
            given = tuple(map(held.__getitem__, operands))
            reads = () if each.opcode in VIEWS else tuple(dict.fromkeys(leaves(given)))
            for value in reads:
                self.readers[value].append(at)
            self.reads.append(reads)
            held.append(_viewed(each, given) if each.opcode in VIEWS else self._make(at, each.shape, ()))

    def _make(self, maker: int, shape: Shape, path: Index) -> Held:
        if shape.is_tuple:
            return tuple([self._make(maker, each, (*path, step)) for step, each in enumerate(shape.elements)])
        self.maker.append(maker)
        self.path.append(path)
        self.shape.append(shape)
        self.readers.append([])
        return len(self.maker) - 1

    def held_by(self, at: int) -> list[int]:
        """In the order of `Shape.leaves`."""
        return leaves((self.held[at],))

    def find(self, maker: str, path: Index = ()) -> int | None:
        """By the name of its maker, which holds in every order of the sequence."""
        return self._numbers.get((self._position.get(maker, -1), path))

    @cached_property
    def _numbers(self) -> dict[tuple[int, Index], int]:
        return {key: value for value, key in enumerate(zip(self.maker, self.path, strict=True))}


def leaves(held: tuple[Held, ...]) -> list[int]:
    found = []
    for each in held:
        if isinstance(each, int):
            found.append(each)
        else:
            found += leaves(each)
    return found


def _viewed(view: Instruction, operands: tuple[Held, ...]) -> Held:
    if view.opcode == "tuple":
        return operands
    whole = operands[0]
    return whole if view.opcode == "bitcast" or isinstance(whole, int) else whole[view.number]
