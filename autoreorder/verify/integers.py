"""The arithmetic of loop counters and slice indices, on whole numbers that step evenly with a loop."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from autoreorder.hlo.module import Instruction
from autoreorder.hlo.shapes import Shape

_MOST_LISTED = 2048  # trips of a loop whose numbers are worked out one by one, where they are no lines

_COMPARISONS = {
    "EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge,
}  # fmt: skip


def _quotient(left: int, right: int) -> int:
    """XLA rounds towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "and": operator.and_,
    "broadcast": operator.pos,
    "clamp": lambda low, value, high: min(max(value, low), high),
    "convert": operator.pos,
    "divide": _quotient,
    "maximum": max,
    "minimum": min,
    "multiply": operator.mul,
    "negate": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "remainder": lambda left, right: left - right * _quotient(left, right),
    "reshape": operator.pos,
    "select": lambda choice, first, second: first if choice else second,
    "subtract": operator.sub,
    "xor": operator.xor,
}
OPCODES = frozenset({*_FUNCTIONS, "compare", "constant"})


def is_integer(shape: Shape) -> bool:
    return shape.element_count == 1 and bool(_values_of(shape.element_type))


class Line(NamedTuple):
    """`first + step * trip` in the `trips` of the loop at `depth`, clamped so that it runs from `start` to `end`."""

    first: int
    step: int
    start: int
    end: int
    depth: int = 0
    trips: int = 1

    @property
    def is_straight(self) -> bool:
        return (self.start, self.end) == (self.first, self.first + self.step * (self.trips - 1))


class Listed(NamedTuple):
    """What a number is in each trip of the loop at `depth`."""

    values: tuple[int, ...]
    depth: int


def fixed(value: int) -> Line:
    return Line(value, 0, value, value)


def stepping(first: int, step: int, depth: int, trips: int) -> Line:
    return Line(first, step, first, first + step * (trips - 1), depth, trips) if step and trips > 1 else fixed(first)


def held_as(line: Line | None, shape: Shape) -> Line | None:
    """As the shape's type holds it. One that would wrap around is no line."""
    if line is None or not line.step:
        return line and fixed(wrapped(line.first, shape))
    return line if all(wrapped(each, shape) == each for each in (line.start, line.end)) else None


def evaluate(instruction: Instruction, given: list[Line | None]) -> Line | None:
    """None if it cannot be told."""
    operands = [each for each in given if each]
    if len(operands) < len(given):
        return None
    try:
        if any(each.step for each in operands):
            return held_as(_of_lines(instruction, operands), instruction.shape)
        return fixed(_of_numbers(instruction, [each.first for each in operands]))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None


def listed(number: Line | Listed | None, depth: int, trips: int | None) -> Listed | None:
    """In the trips of the loop at `depth`, if they are few."""
    if number is None or not trips or trips > _MOST_LISTED:
        return None
    if isinstance(number, Listed):
        return number if (number.depth, len(number.values)) == (depth, trips) else None
    if number.step and (number.depth, number.trips) != (depth, trips):
        return None
    low, high = sorted((number.start, number.end))
    return Listed(tuple(min(max(number.first + number.step * trip, low), high) for trip in range(trips)), depth)


def evaluate_each(instruction: Instruction, given: list[tuple[Listed, Shape]]) -> Listed | None:
    """Trip by trip. Each operand comes with the shape in which the instruction takes it."""
    columns = ([wrapped(value, shape) for value in each.values] for each, shape in given)
    try:
        values = tuple(_of_numbers(instruction, list(each)) for each in zip(*columns, strict=True))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    return Listed(values, given[0][0].depth) if given else None


def _of_numbers(instruction: Instruction, operands: list[int]) -> int:
    opcode = instruction.opcode
    if opcode == "constant":
        literal = instruction.literal.strip("{} ")
        return int({"true": "1", "false": "0"}.get(literal, literal))
    if opcode == "compare":
        return int(_COMPARISONS[instruction.attribute("direction")](*operands))
    value = _FUNCTIONS[opcode](*operands)
    is_test = opcode == "convert" and instruction.shape.element_type == "pred"
    return int(value != 0) if is_test else wrapped(value, instruction.shape)


def _of_lines(instruction: Instruction, operands: list[Line]) -> Line | None:
    opcode, varying = instruction.opcode, [each for each in operands if each.step]
    if opcode == "select":
        choice, first, second = operands
        return None if choice.step else first if choice.first else second
    if opcode == "compare":
        return _compared(instruction.attribute("direction"), _linear(operator.sub, operands))
    if opcode in ("add", "broadcast", "convert", "negate", "reshape", "subtract"):
        return _linear(_FUNCTIONS[opcode], operands)
    if len(varying) > 1:
        return None
    (line,), other = varying, operands[-1].first
    if opcode in ("maximum", "minimum") or (opcode == "clamp" and line is operands[1]):
        start, end = (_FUNCTIONS[opcode](*ends) for ends in zip(*[each[2:4] for each in operands], strict=True))
        return fixed(start) if start == end else line._replace(start=start, end=end)
    is_dividend = not operands[-1].step
    if opcode == "remainder" and is_dividend:
        return line if all(0 <= each < other for each in (line.start, line.end)) else None
    if opcode == "divide" and is_dividend and line.is_straight and not line.step % other:
        rounds_alike = not line.first % other or line.start * line.end >= 0
        return stepping(_quotient(line.first, other), line.step // other, *line[4:]) if rounds_alike else None
    return _linear(operator.mul, operands) if opcode == "multiply" else None


def _linear(function: Callable[..., int], operands: list[Line]) -> Line | None:
    varying = [each for each in operands if each.step]
    if len(varying) > 1 and not all(each.is_straight for each in varying):
        return None
    points = zip(*[(each.first, each.first + each.step, each.start, each.end) for each in operands], strict=True)
    first, second, start, end = (function(*each) for each in points)
    return fixed(start) if start == end else varying[0]._replace(first=first, step=second - first, start=start, end=end)


def _compared(direction: str, gap: Line | None) -> Line | None:
    """Only if the answer is the same in all trips."""
    if gap is None:
        return None
    may_pass_zero = gap.start * gap.end < 0 and not (gap.is_straight and gap.first % gap.step)
    answers = {_COMPARISONS[direction](each, 0) for each in (gap.start, gap.end, *[0] * may_pass_zero)}
    return fixed(int(answers.pop())) if len(answers) == 1 else None


def wrapped(value: int, shape: Shape) -> int:
    """As the shape's type holds it."""
    values = _values_of(shape.element_type)
    return (value - values.start) % (values.stop - values.start) + values.start


@lru_cache(maxsize=64)
def _values_of(element_type: str) -> range:
    if element_type == "pred":
        return range(2)
    integer = re.fullmatch(r"([su])(8|16|32|64)", element_type)
    count = 1 << int(integer[2]) if integer else 0
    return range(-count // 2, count // 2) if integer and integer[1] == "s" else range(count)
