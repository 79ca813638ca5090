"""The arithmetic of loop counters and slice indices, on whole numbers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import lru_cache

from autoreorder.hlo.module import Instruction
from autoreorder.hlo.shapes import Shape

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


def evaluate(instruction: Instruction, operands: list[int]) -> int | None:
    """None if it cannot be told."""
    opcode = instruction.opcode
    try:
        if opcode == "constant":
            literal = instruction.literal.strip("{} ")
            return int({"true": "1", "false": "0"}.get(literal, literal))
        if opcode == "compare":
            return int(_COMPARISONS[instruction.attribute("direction")](*operands))
        value = _FUNCTIONS[opcode](*operands)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    is_test = opcode == "convert" and instruction.shape.element_type == "pred"
    return int(value != 0) if is_test else wrapped(value, instruction.shape)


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
