"""A fusion, or a lone copy or slice, taken apart into what it computes and what it only moves.

So a kernel that slices a stack has the same core as one that is handed the slice, and a copy has none.
"""

from __future__ import annotations

import math
import re
from collections.abc import Container, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Shape
from autoreorder.hlo.syntax import integers as listed_integers
from autoreorder.verify import integers
from autoreorder.verify.programs import Operation
from autoreorder.verify.signatures import Signatures, anywhere

SLICING = {"dynamic-slice": 1, "dynamic-update-slice": 2, "pad": 2, "slice": 1}  # with their operands but for indices
_SUMMING = frozenset({"convolution", "custom-call", "dot", "fusion", "reduce", "reduce-window"})
_MAX_INDEX_DEPTH = 64  # of the arithmetic behind an index, which is followed by recursion


class Role(Enum):
    OPERAND = auto()
    COMPUTED = auto()
    READ = auto()  # one row of a stack
    WRITE = auto()  # a stack with one row replaced
    PADDED = auto()  # a stack made of one row and padding


class Geometry(NamedTuple):
    """A stack's bytes are `outer` runs, each of `rows` pieces of `inner` bytes."""

    outer: int
    rows: int
    inner: int


class Row(NamedTuple):
    geometry: Geometry
    position: Term | int


@dataclass(eq=False, slots=True)
class Term:
    role: Role
    operands: list[Term]
    instruction: Instruction | None = None
    shapes: tuple[Shape, ...] = ()  # of the operands, as the instruction sees them
    label: Hashable = None  # an operand's number, or what a term with no instruction does
    row: Row | None = None
    is_constant: bool = False
    integer_depth: int = 0  # 0 unless it is a whole number that can be worked out

    @property
    def is_input(self) -> bool:
        """Whether it is an operand, or a row of one."""
        if self.role is not Role.READ:
            return self.role is Role.OPERAND
        stack = self.operands[0]
        while stack.role is Role.WRITE:
            stack = stack.operands[0]
        return stack.role is Role.OPERAND


class Core(NamedTuple):
    """Results that are computed together."""

    signature: int
    inputs: list[Term]  # one for each use


class Kernel(NamedTuple):
    outputs: list[Term]
    cores: list[Core]  # none if it only moves data
    computed: dict[Term, tuple[int, int]]  # a result's core, and its place there
    constants: dict[Term, int]  # the values of results that depend on no operand


def take_apart(operation: Operation, signatures: Signatures, stack_sizes: Container[int]) -> Kernel:
    """Arrays of `stack_sizes` bytes are followed row by row."""
    work, graph = operation.work, _Graph(stack_sizes)
    operands = [_operand(number, shape) for number, shape in enumerate(operation.operands)]
    if operation.kind == "fusion":
        body, terms = signatures.module.computations[work.called[0]], dict[str, Term]()
        for each in body.instructions:
            given = [terms[name] for name in each.operands]
            shapes = tuple([body.by_name[name].shape for name in each.operands])
            terms[each.name] = operands[each.number] if each.opcode == "parameter" else graph.term(each, given, shapes)
        root = terms[body.root_name]
    else:
        root = graph.term(work, operands, tuple(operation.operands))
    outputs = _leaves(root, opcodes.result_shape(work))
    payloads = [term for output in outputs for term in _payloads(output) if not term.is_input]
    constants = {term: signatures.numbers[_code([term], signatures)[0]] for term in payloads if term.is_constant}
    results = list(dict.fromkeys(term for term in payloads if not term.is_constant))
    is_joint = len(results) > 1 and rounds_as_a_whole(signatures.module, work)
    cores, computed = list[Core](), {}
    for together in [results] if is_joint else [[each] for each in results]:
        code, inputs = _code(together, signatures)
        computed.update({term: (len(cores), place) for place, term in enumerate(together)})
        cores.append(Core(signatures.numbers[signatures.settings(work, operation.instruction), code], inputs))
    return Kernel(outputs, cores, computed, constants)


def rounds_as_a_whole(module: Module, fusion: Instruction) -> bool:
    """XLA drops the unread results of a fusion. If it sums, it may then tile and round the rest otherwise."""
    return any(not _SUMMING.isdisjoint(body.opcodes) for body in module.callees(fusion))


def _operand(number: int, shape: Shape) -> Term:
    return Term(Role.OPERAND, [], label=number, integer_depth=1 if integers.is_integer(shape) else 0)


def _derived(label: Hashable, term: Term) -> Term:
    return Term(Role.COMPUTED, [term], label=label, is_constant=term.is_constant)


def _leaves(term: Term, shape: Shape) -> list[Term]:
    if not shape.is_tuple:
        return [term]
    is_tuple = term.instruction is not None and term.instruction.opcode == "tuple"
    elements = term.operands if is_tuple else [_derived(number, term) for number in range(len(shape.elements))]
    return [leaf for pair in zip(elements, shape.elements, strict=False) for leaf in _leaves(*pair)]


def _payloads(output: Term) -> list[Term]:
    """The rows that a result is given, and then what lies under them."""
    found = []
    while output.role is Role.WRITE:
        found.append(output.operands[1])
        output = output.operands[0]
    return found + (output.operands if output.role is Role.PADDED else [output])


def _code(results: list[Term], signatures: Signatures) -> tuple[Hashable, list[Term]]:
    """The terms behind these, in an order that depends on their graph alone, and the inputs that they use."""
    place: dict[Term, int] = {}
    code: list[Hashable] = []
    inputs: list[Term] = []
    waiting = results[::-1]
    while waiting:
        term = waiting[-1]
        if missing := [each for each in term.operands if each not in place and not each.is_input]:
            waiting += missing[::-1]
        elif waiting.pop() not in place:
            place[term] = len(code)
            inputs += [each for each in term.operands if each not in place]
            does = signatures.of(term.instruction, term.shapes) if term.instruction else ("derived", term.label)
            code.append((does, *[place.get(each) for each in term.operands]))
    return (tuple(code), tuple([place[term] for term in results])), inputs


class _Graph:
    def __init__(self, stack_sizes: Container[int]) -> None:
        self.stack_sizes = stack_sizes

    def term(self, instruction: Instruction, operands: list[Term], shapes: tuple[Shape, ...]) -> Term:
        kind, result = instruction.opcode.removesuffix("-start"), opcodes.result_shape(instruction)
        if kind == "bitcast":  # the same bytes; whoever reads them has their shape in its signature
            return operands[0]
        if kind == "get-tuple-element" and (whole := operands[0].instruction) and whole.opcode == "tuple":
            return operands[0].operands[instruction.number]
        if kind == "copy" and not result.is_tuple:
            return _laid_out(operands[0], shapes[0], result, result.dimensions)
        term = Term(
            Role.COMPUTED, operands, instruction, shapes, is_constant=all(each.is_constant for each in operands)
        )
        if kind in integers.OPCODES and self.stack_sizes and all(map(integers.is_integer, (result, *shapes))):
            depths = [each.integer_depth for each in operands]
            term.integer_depth = 1 + max(depths, default=0) if all(0 < d < _MAX_INDEX_DEPTH for d in depths) else 0
        return self.sliced(term, kind, result) if kind in SLICING and len(operands) >= SLICING[kind] else term

    def sliced(self, term: Term, kind: str, result: Shape) -> Term:
        assert term.instruction
        is_read, is_update = kind in ("dynamic-slice", "slice"), kind == "dynamic-update-slice"
        at = 1 if is_update else 0  # the operand whose data it moves
        whole, part = (term.shapes[0], result) if is_read else (result, term.shapes[at])
        if len(whole.dimensions) != len(part.dimensions) or not _is_dense(term.instruction, kind):
            return term
        axes = [axis for axis, size in enumerate(whole.dimensions) if size != part.dimensions[axis]]
        if not axes:  # indices are clamped, so it takes all of the array whatever they are
            return _laid_out(term.operands[at], term.shapes[at], result, result.dimensions)
        if len(axes) > 1 or part.dimensions[axes[0]] != 1 or whole.size_bytes not in self.stack_sizes:
            return term
        geometry, index = _geometry(whole, axes[0]), _index(term, kind, axes[0])
        if (
            geometry is None
            or index is None
            or (is_update and _order(term.shapes[0], whole.dimensions) != _order(whole, whole.dimensions))
        ):
            return term
        term.row = Row(geometry, index)
        if is_read:
            term.role = Role.READ
            return _laid_out(term, whole, part, part.dimensions)
        term.role = Role.WRITE if is_update else Role.PADDED
        term.operands[at] = _laid_out(term.operands[at], part, whole, part.dimensions)
        return term


def _is_dense(instruction: Instruction, kind: str) -> bool:
    """Neither cut by negative padding nor spread by interior padding."""
    return kind != "pad" or bool(re.fullmatch(r"(?:\d+_\d+(?:_0)?x?)+", instruction.attribute("padding")))


def _index(term: Term, kind: str, axis: int) -> Term | int | None:
    assert term.instruction
    if kind in ("pad", "slice"):
        spelled = term.instruction.attribute("padding" if kind == "pad" else "slice")
        starts = re.findall(r"(?:^|x|\[)(\d{1,18})", spelled)
        return int(starts[axis]) if axis < len(starts) else None
    first = SLICING[kind]
    is_listed = len(term.operands) == first + len(term.shapes[0].dimensions)
    return term.operands[first + axis] if is_listed else None


def _laid_out(term: Term, given: Shape, wanted: Shape, dimensions: tuple[int, ...]) -> Term:
    """The term, which has these dimensions in the layout of `given`, in that of `wanted`."""
    old, new = _order(given, dimensions), _order(wanted, dimensions)
    return term if old == new else _derived((dimensions, old, new), term)


def _order(shape: Shape, dimensions: tuple[int, ...]) -> Hashable:
    axes, rest = _layout(shape.text, len(dimensions))
    return shape.element_type, tuple(axis for axis in axes if dimensions[axis] != 1), rest


@lru_cache(maxsize=1 << 12)
def _layout(shape: str, rank: int) -> tuple[tuple[int, ...], str]:
    """The axes from minor to major, and tiles or packing."""
    listed, _, rest = anywhere(shape).partition("{")[2].removesuffix("}").partition(":")
    axes = listed_integers(listed)
    return axes if sorted(axes) == list(range(rank)) else tuple(reversed(range(rank))), rest


def _geometry(stack: Shape, axis: int) -> Geometry | None:
    axes, rest = _layout(stack.text, len(stack.dimensions))
    outer, rows = math.prod(stack.dimensions[each] for each in axes[axes.index(axis) + 1 :]), stack.dimensions[axis]
    return None if rest or not stack.size_bytes else Geometry(outer, rows, stack.size_bytes // (outer * rows))
