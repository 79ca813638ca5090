"""The trip count that a loop's counter shows, where its start, its step and its limit are constants."""

from __future__ import annotations

import re
from typing import NamedTuple

from autoreorder.hlo.limits import MAX_TRIP_COUNT
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index

_SAME_VALUE = frozenset({"add-dependency", "bitcast", "copy", "opt-barrier", "reshape"})
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}
_MOST_STEPS = 200  # instructions followed for one loop; a counter takes about twenty


class _Place(NamedTuple):
    """An array of an instruction's result, and the fusion or call through which its computation was entered."""

    computation: Computation
    instruction: Instruction
    element: Index = ()
    caller: _Place | None = None

    def operand(self, number: int, element: Index = ()) -> _Place:
        operand = self.computation.by_name[self.instruction.operands[number]]
        return _Place(self.computation, operand, element, self.caller)


class _Sum(NamedTuple):
    """An element of the loop's state plus a constant, or with no `state` the constant alone."""

    state: Index | None
    constant: int


class _NotACounterError(Exception):
    pass


def counted_trips(module: Module, computation: Computation, loop: Instruction) -> int | None:
    """None unless the loop is that simple, and ends before its counter overflows."""
    try:
        return _Counter(module, computation, loop).trips()
    except _NotACounterError:
        return None


class _Counter:
    def __init__(self, module: Module, computation: Computation, loop: Instruction) -> None:
        self._module, self._loop = module, _Place(computation, loop)
        self._condition, self._body = module.callees(loop)
        self._steps = 0

    def trips(self) -> int | None:
        test = self._origin(_Place(self._condition, self._condition.root))
        direction = test.instruction.attribute("direction")
        if test.instruction.opcode != "compare" or direction not in _MIRRORED or len(test.instruction.operands) != 2:
            return None
        (first, step), (limit, limit_step) = (self._progression(test.operand(side)) for side in (0, 1))
        if limit_step:
            first, step, limit, limit_step, direction = limit, limit_step, first, step, _MIRRORED[direction]
        trips = None if limit_step else _trips(first, step, limit, direction)
        values = values_of(test.operand(0).instruction.shape.element_type)
        if trips is None or trips > MAX_TRIP_COUNT:
            return None
        return trips if all(each in values for each in (first, limit, first + trips * step)) else None

    def _progression(self, place: _Place) -> tuple[int, int]:
        """A value in the condition: what it is at first, and what each iteration adds."""
        value = self._sum(place)
        if value.state is None:
            return value.constant, 0
        initial = self._sum(self._loop.operand(0, value.state))
        following = self._sum(_Place(self._body, self._body.root, value.state))
        if initial.state is not None or following.state != value.state:
            raise _NotACounterError
        return initial.constant + value.constant, following.constant

    def _sum(self, place: _Place) -> _Sum:
        place = self._origin(place)
        instruction = place.instruction
        if instruction.opcode == "parameter":
            return _Sum(place.element, 0)
        if instruction.opcode == "constant" and re.fullmatch(r"-?[0-9]{1,20}", instruction.literal):
            return _Sum(None, int(instruction.literal))
        if instruction.opcode not in ("add", "subtract") or len(instruction.operands) != 2:
            raise _NotACounterError
        left, right = self._sum(place.operand(0)), self._sum(place.operand(1))
        if right.state is None:
            return _Sum(
                left.state, left.constant + (right.constant if instruction.opcode == "add" else -right.constant)
            )
        if left.state is None and instruction.opcode == "add":
            return _Sum(right.state, left.constant + right.constant)
        raise _NotACounterError

    def _origin(self, place: _Place) -> _Place:
        """Where the value is computed."""
        while self._steps < _MOST_STEPS:
            self._steps += 1
            earlier = self._source(place)
            if earlier is None:
                return place
            place = earlier
        raise _NotACounterError

    def _source(self, place: _Place) -> _Place | None:
        """The place that this one only hands on, if there is one."""
        instruction, element = place.instruction, place.element
        opcode, count = instruction.opcode, len(instruction.operands)
        if opcode in _SAME_VALUE and count:
            return place.operand(0, element)
        if opcode == "get-tuple-element":
            return place.operand(0, (instruction.number, *element))
        if opcode == "tuple" and element and element[0] < count:
            return place.operand(element[0], element[1:])
        if opcode in ("call", "fusion") and instruction.called:
            callee = self._module.computations[instruction.called[0]]
            return _Place(callee, callee.root, element, place)
        if opcode == "parameter" and place.caller and instruction.number < len(place.caller.instruction.operands):
            return place.caller.operand(instruction.number, element)
        return None


def _trips(first: int, step: int, limit: int, direction: str) -> int | None:
    """How many of first, first + step, ... pass the comparison before one fails it. None if none ever does."""
    if direction in ("GT", "GE"):
        return _trips(-first, -step, -limit, _MIRRORED[direction])
    if direction == "LE":
        return _trips(first, step, limit + 1, "LT")
    if direction == "LT":
        return 0 if first >= limit else -((first - limit) // step) if step > 0 else None
    if direction == "EQ":
        return 0 if first != limit else 1 if step else None
    if first == limit:
        return 0
    return (limit - first) // step if step and (limit - first) % step == 0 and (limit - first) // step > 0 else None


def values_of(element_type: str) -> range:
    """Empty unless it is a type of whole numbers."""
    integer = re.fullmatch(r"([su])(8|16|32|64)", element_type)
    if not integer:
        return range(0)
    count = 1 << int(integer[2])
    return range(count) if integer[1] == "u" else range(-count // 2, count // 2)
