"""What every module must satisfy, whatever it was read from, so that later stages can rely on it."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property, lru_cache

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.limits import MAX_CALL_DEPTH
from autoreorder.hlo.module import Computation, Instruction, Module, parse_aliasing
from autoreorder.hlo.shapes import Index, Shape

_NEEDS_OPERAND = opcodes.FORWARDERS | {"get-tuple-element", "while", "conditional", "copy", "copy-start", "send"}
_CALLEE_COUNTS = {"while": 2, "call": 1, "fusion": 1, "async-start": 1}
_NUMBER = re.compile(r"\s*[0-9]{1,9}\s*")


def validate(module: Module) -> Module:
    """Returns the module with its warnings, or raises an error that names the first fault."""
    checker = _Checker(module)
    for computation in module.computations.values():
        checker.check(computation)
    for computation in opcodes.sequences(module):
        _check_pairs(module, computation)
    _check_donation(module)
    warning = (
        f"{module.source}: {checker.dangling} control edges name instructions that this compact dump leaves out, "
        "and are ignored; dump with --xla_dump_compact_gte=false to have them honoured"
    )
    return replace(module, warnings=(*module.warnings, warning)) if checker.dangling else module


class _Checker:
    """It takes computations in their order, callees first."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.depths: dict[str, int] = {}
        self.parameter_counts: dict[str, int] = {}
        self.dangling = 0  # control edges that a compact dump has lost

    def check(self, computation: Computation) -> None:
        if (prototype := computation.prototype) is not computation:
            self.depths[computation.name] = self.depths[prototype.name]
            self.parameter_counts[computation.name] = self.parameter_counts[prototype.name]
            return
        defined: set[str] = set()
        numbers, depth = [], 0
        for each in computation.instructions:
            if not defined.issuperset(each.operands):
                raise _undefined(self.module, computation, each, each.operands, defined)
            if each.control_predecessors and not defined.issuperset(each.control_predecessors):
                self.drop_dangling_edges(computation, each, defined)
            defined.add(each.name)
            if each.called:
                depth = max(depth, _call_depth(self.module, each, self.depths))
            elif each.opcode == "parameter" and not each.operands:
                numbers.append(each.literal)
                continue
            elif each.operands and _is_plain(each.opcode) and "operand_aliasing" not in each.attribute_text:
                continue
            if cause := _malformed(computation, each) or _malformed_call(each, self.parameter_counts):
                raise self.module.error(each, cause)
        self.depths[computation.name], self.parameter_counts[computation.name] = depth, len(numbers)
        if set(numbers) != set(map(str, range(len(numbers)))):
            _check_parameters(self.module, computation)

    @cached_property
    def is_compact(self) -> bool:
        return any(each.is_implicit for c in self.module.computations.values() for each in c.prototype.instructions)

    def drop_dangling_edges(self, computation: Computation, instruction: Instruction, defined: set[str]) -> None:
        named = instruction.control_predecessors
        known = tuple(name for name in named if name in computation.by_name)
        if not self.is_compact or not defined.issuperset(known):
            raise _undefined(self.module, computation, instruction, known if self.is_compact else named, defined)
        self.dangling += len(named) - len(known)
        instruction.control_predecessors = known


def _undefined(
    module: Module, computation: Computation, user: Instruction, names: tuple[str, ...], defined: set[str]
) -> InputError:
    name = next(name for name in names if name not in defined)
    if name not in computation.by_name:
        return module.error(user, f"{name} is undefined in {computation.name}")
    if cycle := _path(computation, name, user.name):
        shown = cycle if len(cycle) < 12 else [*cycle[:5], "...", *cycle[-5:]]
        return module.error(user, f"a cycle: {' needs '.join([user.name, *shown])}")
    return module.error(user, f"{name} is used before its definition")


def _path(computation: Computation, source: str, target: str) -> list[str]:
    """A chain of dependencies from `source` back to `target`, or nothing."""
    came_from, waiting = {source: ""}, [source]
    for name in waiting:
        instruction = computation.by_name[name]
        for earlier in instruction.operands + instruction.control_predecessors:
            if earlier not in came_from and earlier in computation.by_name:
                came_from[earlier] = name
                waiting.append(earlier)
    path = [target] if target in came_from else []
    while path and came_from[path[-1]]:
        path.append(came_from[path[-1]])
    return path[::-1]


def _call_depth(module: Module, caller: Instruction, depths: dict[str, int]) -> int:
    for name in caller.called:
        if name not in depths:
            cause = "is called before its definition, or in a cycle" if name in module.computations else "is undefined"
            raise module.error(caller, f"computation {name} {cause}")
    depth = 1 + max(depths[name] for name in caller.called)
    if depth > MAX_CALL_DEPTH:
        raise module.error(caller, f"calls nest deeper than the limit of {MAX_CALL_DEPTH}")
    return depth


@lru_cache(maxsize=1 << 10)
def _is_plain(opcode: str) -> bool:
    """Whether the opcode has no rule of its own below."""
    has_rule = opcode in ("parameter", "constant", "get-tuple-element", "tuple", *_CALLEE_COUNTS)
    return not (has_rule or opcode.endswith("-start") or opcode in opcodes.POINT_TO_POINT)


def _malformed(computation: Computation, instruction: Instruction) -> str:
    """Why later stages could not follow this instruction's arrays, if they could not."""
    opcode, operands = instruction.opcode, instruction.operands
    if not operands and (opcode in _NEEDS_OPERAND or opcodes.is_done(instruction) or opcodes.is_update(instruction)):
        return f"{opcode} needs an operand"
    if opcode in ("parameter", "constant") and (operands or instruction.called):
        return f"a {opcode} takes no operand"
    if opcode == "get-tuple-element":
        whole, step = computation.by_name[operands[0]], instruction.attribute("index")
        fits = _NUMBER.fullmatch(step) and int(step) < len(whole.shape.elements)
        return "" if fits else f"{whole.name} has no element {step or '(index= is missing)'}"
    if opcode == "tuple":
        fits = instruction.shape.is_tuple and len(operands) == len(instruction.shape.elements)
        return "" if fits else "its shape does not have one element for each operand"
    if opcodes.is_start(instruction) and not _has(instruction.shape, opcodes.result_index(instruction)):
        return f"the shape of {opcode} must be a tuple that holds its result"
    if "operand_aliasing" in instruction.attribute_text:
        for result, (number, index) in parse_aliasing(instruction.attribute("output_to_operand_aliasing")).items():
            if number >= len(operands) or not _has(computation.by_name[operands[number]].shape, index):
                return f"output_to_operand_aliasing stores {result} in an operand that does not exist"
    return ""


def _malformed_call(caller: Instruction, parameter_counts: dict[str, int]) -> str:
    opcode, callees = caller.opcode, caller.called
    if len(callees) != _CALLEE_COUNTS.get(opcode, len(callees)):
        return f"{opcode} must name {_CALLEE_COUNTS[opcode]} computation(s), not {len(callees)}"
    if opcode == "conditional" and callees and len(callees) != len(caller.operands) - 1:
        return "conditional needs one operand for each branch, after the selector"
    given = 1 if opcode == "conditional" else len(caller.operands)
    for name in callees if opcode in _CALLEE_COUNTS or opcode == "conditional" else ():
        if parameter_counts[name] != given:
            return f"{name} takes {parameter_counts[name]} parameters, but is given {given}"
    return ""


def _has(shape: Shape, index: Index) -> bool:
    try:
        shape.at(index)
    except IndexError:
        return False
    return True


def _check_parameters(module: Module, computation: Computation) -> None:
    for each in computation.instructions:
        if each.opcode == "parameter" and not _NUMBER.fullmatch(each.literal):
            raise module.error(each, "the parameter's number is not a whole number")
    for expected, parameter in enumerate(computation.parameters):
        if parameter.number != expected:
            raise module.error(parameter, f"parameters must be numbered from 0 with no gap; expected {expected}")


def _check_pairs(module: Module, computation: Computation) -> None:
    """The halves of a send or recv may lie anywhere. Those of another pair may be joined through a loop's state."""
    dones = opcodes.dones_by_start(computation)
    paired = {done.name for done in dones.values()}
    carriers = (
        each for each in computation.instructions if each.opcode in ("tuple", "while") or opcodes.is_update(each)
    )
    carried = {computation.root_name} - {module.entry.root_name} | {name for each in carriers for name in each.operands}
    for instruction in computation.instructions:
        if opcodes.is_start(instruction) and instruction.name not in dones:
            is_carried = instruction.name in carried and _is_generic(instruction.shape)
            if instruction.opcode not in opcodes.POINT_TO_POINT and not is_carried:
                raise module.error(instruction, "a start with no done")
        elif opcodes.is_done(instruction) and instruction.name not in paired:
            source = computation.by_name[instruction.operands[0]]
            is_carried = _is_generic(source.shape) and not opcodes.is_start(source)
            is_pipelined = instruction.opcode in ("send-done", "recv-done") and source.name not in dones
            if not is_pipelined and not is_carried:
                raise module.error(instruction, f"a done whose operand {source.name} is not its own start")


def _is_generic(shape: Shape) -> bool:
    """Whether it is the state of an `async-start`: a tuple of the operands, then the result."""
    return len(shape.elements) > 1 and shape.elements[0].is_tuple


def _check_donation(module: Module) -> None:
    parameters = module.entry.parameters
    for result, (number, index) in module.donated.items():
        if not (_has(module.entry.root.shape, result) and number < len(parameters)):
            raise InputError(
                f"{module.source}: input_output_alias names result {result} or parameter {number}, which does not exist"
            )
        if not _has(parameters[number].shape, index):
            raise module.error(
                parameters[number], f"input_output_alias names its element {index}, which does not exist"
            )
