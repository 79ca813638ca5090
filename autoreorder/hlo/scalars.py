"""Computes a module's whole-number scalars ahead of time, in every iteration, to learn which slice an index names."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from autoreorder.hlo import opcodes
from autoreorder.hlo.loop_counters import counted_trips, values_of
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Shape

Value: TypeAlias = "int | tuple[Value, ...] | None"  # None: it is no scalar, or depends on the data

# The most iterations that are followed one by one: of an innermost loop, and of a loop around those.
MOST_TRIPS = (2048, 16)

_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "and": operator.and_,
    "clamp": lambda low, value, high: min(max(value, low), high),
    "maximum": max,
    "minimum": min,
    "multiply": operator.mul,
    "negate": operator.neg,
    "or": operator.or_,
    "select": lambda test, if_true, if_false: if_true if test else if_false,
    "subtract": operator.sub,
    **dict.fromkeys(("bitcast", "broadcast", "convert", "reshape"), int),
}
_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TRUTH_VALUES = {"false": 0, "true": 1}


class Run(NamedTuple):
    """One run of a sequence. A loop has its iterations only if they were followed one by one."""

    values: dict[str, Value]
    iterations: dict[str, list[Run]]


class Scalars:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._relevant: dict[str, list[Instruction]] = {}
        self._heights: dict[str, int] = {}
        self._runs: dict[str, list[Run]] = defaultdict(list)
        for each in opcodes.sequences(module):
            inner = (self._heights[c.name] for i in each.callers for c in opcodes.sequences_run_by(module, i))
            self._heights[each.name] = 1 + max(inner, default=-1)
        self._runs[module.entry_name].append(self._run(module.entry, ()))

    def runs(self, computation: Computation) -> list[Run]:
        """Together they stand for every run of it. What differs between the runs that one stands for is None."""
        return self._runs.get(computation.name) or [self._run(computation, ())]

    def inside(self, fused: Computation, arguments: Sequence[Value]) -> dict[str, Value]:
        return self._run(fused, arguments).values

    def _run(self, computation: Computation, arguments: Sequence[Value]) -> Run:
        if computation.name not in self._relevant:
            self._relevant[computation.name] = [each for each in computation.instructions if _has_scalar(each.shape)]
        run = Run({}, {})
        for each in self._relevant[computation.name]:
            operands = [run.values.get(name) for name in each.operands]
            if each.opcode == "parameter":
                run.values[each.name] = arguments[each.number] if each.number < len(arguments) else None
            elif each.opcode == "while":
                run.values[each.name] = self._loop(computation, each, operands[0], run)
            elif each.opcode == "fusion":
                fused = self._module.computations[each.called[0]]
                run.values[each.name] = self.inside(fused, operands).get(fused.root_name)
            else:
                run.values[each.name] = _result(each, operands)
        return run

    def _loop(self, computation: Computation, loop: Instruction, state: Value, caller: Run) -> Value:
        body = self._module.computations[loop.called[1]]
        height = self._heights.get(body.name, len(MOST_TRIPS))
        if height >= len(MOST_TRIPS):
            return None
        trips = opcodes.trip_count(self._module, loop)
        trips = counted_trips(self._module, computation, loop) if trips is None else trips
        if trips is None or trips > MOST_TRIPS[height]:
            return self._invariant(body, state)
        caller.iterations[loop.name] = runs = []
        for _ in range(trips):
            runs.append(self._run(body, [state]))
            state = runs[-1].values.get(body.root_name)
        self._runs[body.name] += runs
        return state

    def _invariant(self, body: Computation, state: Value) -> Value:
        """What holds in every iteration, however many there are."""
        while True:
            run = self._run(body, [state])
            common = _common(state, run.values.get(body.root_name))
            if common == state:
                self._runs[body.name].append(run)
                return state
            state = common


@cache
def _is_scalar_type(element_type: str) -> bool:
    return element_type == "pred" or bool(values_of(element_type))


def _has_scalar(shape: Shape) -> bool:
    if shape.is_tuple:
        return any(map(_has_scalar, shape.elements))
    return shape.element_count == 1 and _is_scalar_type(shape.element_type)


def _common(first: Value, second: Value) -> Value:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple(map(_common, first, second))
    return first if first == second else None


def _result(instruction: Instruction, operands: list[Value]) -> Value:
    opcode = instruction.opcode
    if opcode == "tuple":
        return tuple(operands)
    if opcode == "get-tuple-element":
        return operands[0][instruction.number] if isinstance(operands[0], tuple) else None
    if opcode in ("add-dependency", "copy", "opt-barrier"):
        return operands[0]
    if opcode == "constant":
        is_number = re.fullmatch(r"-?[0-9]{1,20}", instruction.literal)
        return int(instruction.literal) if is_number else _TRUTH_VALUES.get(instruction.literal)
    operation = _COMPARISONS.get(instruction.attribute("direction")) if opcode == "compare" else _OPERATIONS.get(opcode)
    if operation is None or not all(isinstance(each, int) for each in operands):
        return None
    try:
        result = int(operation(*operands))
    except TypeError:  # the wrong number of operands
        return None
    element_type = instruction.shape.element_type
    return result if result in (range(2) if element_type == "pred" else values_of(element_type)) else None
