"""What a module's whole-number scalars are in each iteration of their loop, and how often the loops turn.

A counter is guessed from the first iteration and proven by induction, so nothing here grows with a loop's trips.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from autoreorder.hlo import opcodes
from autoreorder.hlo.limits import MAX_TRIP_COUNT
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Shape


@dataclass(frozen=True, slots=True)
class Affine:
    """`first + stride * iteration`, clamped to `low` and `high`, which are the least and the most that it takes."""

    first: int
    stride: int
    low: int
    high: int
    is_clamped: bool = False

    @property
    def last(self) -> int:
        return self.high if self.stride > 0 else self.low


Scalar: TypeAlias = "Affine | tuple[Scalar, ...] | None"  # None: it is no whole number, or not known to be affine


class Scalars(NamedTuple):
    """By computation and instruction."""

    values: dict[str, dict[str, Scalar]]
    trips: dict[tuple[str, str], int | None]  # XLA's count, or else the one that the loop's counter shows


MAX_LISTED_TRIPS = 2048  # of a loop in which an index that is not affine by its form is worked out trip by trip

_KNOWN: WeakKeyDictionary[Module, Scalars] = WeakKeyDictionary()


def scalars_of(module: Module) -> Scalars:
    """Worked out once for each module. Only a body that one loop alone runs is told of its arguments."""
    if module not in _KNOWN:
        found, states = Scalars({}, {}), dict[str, Scalar]()
        sequences = opcodes.sequences(module)
        callers = Counter(name for c in sequences for each in c.callers_but_fusions for name in each.called)
        for computation in reversed(sequences):

            def run(loop: Instruction, given: Scalar, home: str = computation.name) -> Scalar:
                found.trips[home, loop.name], states[loop.called[1]], final = _solved(module, loop, _constants(given))
                return final

            state = states.get(computation.name) if callers[computation.name] == 1 else None
            found.values[computation.name] = evaluated(module, computation, [state], run)
        _KNOWN[module] = found
    return _KNOWN[module]


def evaluated(
    module: Module,
    computation: Computation,
    arguments: Sequence[Scalar],
    run_loop: Callable[[Instruction, Scalar], Scalar] = lambda *_: None,
) -> dict[str, Scalar]:
    values: dict[str, Scalar] = {}
    for each in computation.instructions:
        if each.opcode != "while" and not _has_scalar(each.shape):
            continue
        operands = [values.get(name) for name in each.operands]
        if each.opcode == "parameter":
            values[each.name] = arguments[each.number] if each.number < len(arguments) else None
        elif each.opcode == "while":
            values[each.name] = run_loop(each, operands[0])
        elif each.opcode == "fusion":
            values[each.name] = _returned(module, module.callees(each)[0], *operands)
        else:
            values[each.name] = _result(each, operands)
    return values


def in_iteration(module: Module, computation: Computation, iteration: int) -> dict[str, Scalar]:
    """The scalars in one iteration of a loop's body. All that is known of them is then constant."""

    def taken(each: Affine) -> Affine:
        return _line(min(max(each.first + each.stride * iteration, each.low), each.high))

    known = scalars_of(module).values[computation.name]
    return evaluated(module, computation, [_each(taken, known.get(each.name)) for each in computation.parameters])


def _returned(module: Module, computation: Computation, *arguments: Scalar) -> Scalar:
    return evaluated(module, computation, arguments).get(computation.root_name)


def _solved(module: Module, loop: Instruction, given: Scalar) -> tuple[int | None, Scalar, Scalar]:
    """The trips, the state in every iteration, and the state after the last.

    Where XLA does not know the trips, the body is told only what never changes. Rewrites rest on what it is told, and
    the verifier takes no count of ours.
    """
    condition, body = module.callees(loop)
    steps = _each(lambda first, second: _plus(second, _times(first, -1)), given, _returned(module, body, given))

    def counted(count: int, skipped: int = 0) -> Scalar:
        """The guess for so many iterations."""
        return _each(lambda a, step: _line(a.first + skipped * step.first, step.first, count), given, steps)

    def goes_on(count: int, skipped: int = 0) -> Scalar:
        return _returned(module, condition, counted(count, skipped))

    trips = known = opcodes.trip_count(module, loop)
    if known is None:
        trips = bisect_left(range(1, MAX_TRIP_COUNT + 1), True, key=lambda count: goes_on(count) != _TRUE)
        trips = trips if goes_on(1, trips) == _FALSE else None
    if trips == 0:
        return 0, None, given
    while True:
        count = trips or MAX_TRIP_COUNT
        following = _returned(module, body, counted(count))
        proven = _each(lambda step, a, b: step if a == b else None, steps, counted(count, 1), following)
        if proven == steps:
            state = counted(count) if known is not None else _constants(counted(count))
            return trips, state, _each(lambda each: _line(each.last), following) if trips else None
        steps = proven
        if known is None and trips and (goes_on(trips), goes_on(1, trips)) != (_TRUE, _FALSE):
            trips = None


def _each(function: Callable[..., Affine | None], first: Scalar, *others: Scalar) -> Scalar:
    """Element by element. What one of them does not know stays unknown."""
    if isinstance(first, Affine):
        return function(first, *others) if all(isinstance(each, Affine) for each in others) else None
    tuples = [each for each in others if isinstance(each, tuple)]
    if first is None or len(tuples) < len(others):
        return None
    return tuple(_each(function, *elements) for elements in zip(first, *tuples, strict=False))


def _constants(state: Scalar) -> Scalar:
    """What changes with an outer loop is not affine in an inner one."""
    return _each(lambda each: None if each.stride else each, state)


def _line(first: int, stride: int = 0, count: int = 1) -> Affine:
    return _between(first, stride, first + stride * (count - 1))


def _between(first: int, stride: int, last: int) -> Affine:
    return Affine(first, stride if first != last else 0, min(first, last), max(first, last))


_FALSE, _TRUE = _line(0), _line(1)


def _plus(left: Affine, right: Affine) -> Affine | None:
    if left.stride and right.stride:
        summed = _between(left.first + right.first, left.stride + right.stride, left.last + right.last)
        return None if left.is_clamped or right.is_clamped else summed
    line, shift = (left, right.first) if left.stride else (right, left.first)
    return replace(line, first=line.first + shift, low=line.low + shift, high=line.high + shift)


def _times(line: Affine, factor: int) -> Affine:
    low, high = sorted((line.low * factor, line.high * factor))
    return Affine(line.first * factor, line.stride * factor, low, high, line.is_clamped and factor != 0)


def _product(left: Affine, right: Affine) -> Affine | None:
    if left.stride and right.stride:
        return None
    return _times(left, right.first) if left.stride else _times(right, left.first)


def _quotient(left: Affine, right: Affine) -> Affine | None:
    """XLA rounds towards zero, which is downwards only if the signs agree."""
    divisor = right.first
    if right.stride or not divisor or left.is_clamped or left.stride % divisor:
        return None
    if left.first % divisor and min(left.low * divisor, left.high * divisor) < 0:
        return None
    return _between(left.first // divisor, left.stride // divisor, left.last // divisor)


def _remainder(left: Affine, right: Affine) -> Affine | None:
    if right.stride or left.low < 0 or right.first <= 0:
        return None
    return left if left.high < right.first else None if left.stride else _line(left.first % right.first)


def _larger(left: Affine, right: Affine) -> Affine | None:
    if left.stride and right.stride:
        return None
    line, least = (left, right.first) if left.stride else (right, left.first)
    if least >= line.high:
        return _line(least)
    return replace(line, low=least, is_clamped=True) if least > line.low else line


def _smaller(left: Affine, right: Affine) -> Affine | None:
    negated = _larger(_times(left, -1), _times(right, -1))
    return negated and _times(negated, -1)


def _compared(direction: str, left: Affine, right: Affine) -> Affine | None:
    """Only where it is the same in all iterations."""
    gap = _plus(left, _times(right, -1))
    if gap is None:
        return None
    skips_zero = gap.stride and not gap.is_clamped and gap.first % gap.stride
    signs = {"L": gap.low < 0, "E": gap.low <= 0 <= gap.high and not skips_zero, "G": gap.high > 0}
    answers = {sign in _SIGNS.get(direction, "") for sign, occurs in signs.items() if occurs}
    return _line(int(answers.pop())) if len(answers) == 1 and direction in _SIGNS else None


_SIGNS = {"LT": "L", "LE": "LE", "EQ": "E", "NE": "LG", "GE": "EG", "GT": "G"}
_OPERATIONS: dict[str, Callable[..., Affine | None]] = {
    "add": _plus,
    "and": lambda left, right: None if left.stride or right.stride else _line(left.first & right.first),
    "clamp": lambda low, value, high: (raised := _larger(value, low)) and _smaller(raised, high),
    "divide": _quotient,
    "maximum": _larger,
    "minimum": _smaller,
    "multiply": _product,
    "negate": lambda value: _times(value, -1),
    "or": lambda left, right: None if left.stride or right.stride else _line(left.first | right.first),
    "remainder": _remainder,
    "select": lambda test, if_true, if_false: None if test.stride else if_true if test.first else if_false,
    "subtract": lambda left, right: _plus(left, _times(right, -1)),
    **dict.fromkeys(("bitcast", "broadcast", "convert", "reshape"), lambda value: value),
}


def _result(instruction: Instruction, operands: list[Scalar]) -> Scalar:
    opcode = instruction.opcode
    if opcode == "tuple":
        return tuple(operands)
    if opcode == "get-tuple-element":
        return operands[0][instruction.number] if isinstance(operands[0], tuple) else None
    if opcode in ("add-dependency", "copy", "opt-barrier"):
        return operands[0] if operands else None
    if opcode == "constant":
        literal = {"false": "0", "true": "1"}.get(instruction.literal, instruction.literal)
        return _line(int(literal)) if re.fullmatch(r"-?[0-9]{1,20}", literal) else None
    known = [each for each in operands if isinstance(each, Affine)]
    if len(known) < len(operands) or (opcode != "compare" and opcode not in _OPERATIONS):
        return None
    try:
        is_test = opcode == "compare"
        result = _compared(instruction.attribute("direction"), *known) if is_test else _OPERATIONS[opcode](*known)
    except TypeError:  # the wrong number of operands
        return None
    values = _values_of(instruction.shape.element_type)
    return result if result and result.low in values and result.high in values else None


def _has_scalar(shape: Shape) -> bool:
    if shape.is_tuple:
        return any(map(_has_scalar, shape.elements))
    return shape.size_bytes <= 8 and shape.element_count == 1 and bool(_values_of(shape.element_type))


@cache
def _values_of(element_type: str) -> range:
    """Empty unless it is a type of whole numbers."""
    integer = re.fullmatch(r"([su])(8|16|32|64)", element_type)
    if not integer:
        return range(2 if element_type == "pred" else 0)
    count = 1 << int(integer[2])
    return range(count) if integer[1] == "u" else range(-count // 2, count // 2)
