"""A fusion, or a lone copy or slice, taken apart into what it computes and what it only moves.

So a kernel that slices a stack has the same core as one that is handed the slice, and a copy has none.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Shape
from autoreorder.hlo.syntax import integers as listed_integers
from autoreorder.verify import integers
from autoreorder.verify.offsets import Offsets, stated_offsets
from autoreorder.verify.programs import Operation
from autoreorder.verify.series import Piece
from autoreorder.verify.signatures import Signatures, anywhere
from autoreorder.verify.values import Geometry

SLICING = {"dynamic-slice": 1, "dynamic-update-slice": 2, "pad": 2, "slice": 1}  # with their operands but for indices
_SUMMING = frozenset({"convolution", "custom-call", "dot", "fusion", "reduce", "reduce-window"})
_MAX_DEPTH = 64  # of the arithmetic behind an index, and of slices of slices, which are followed by recursion


class Role(Enum):
    OPERAND = auto()
    COMPUTED = auto()
    READ = auto()  # one row of a stack, or a piece of a row
    WRITE = auto()  # a stack with one row replaced, or a row with one piece
    PADDED = auto()  # a stack made of one row and padding


class StackRow(NamedTuple):
    geometry: Geometry
    position: Expression | int
    offsets: Offsets | None
    fallback: Core  # tells the row apart from others where its position is not known


@dataclass(eq=False, slots=True)
class Expression:
    role: Role
    operands: list[Expression]
    instruction: Instruction | None = None
    shapes: tuple[Shape, ...] = ()  # of the operands, as the instruction sees them
    label: Hashable = None  # an operand's number, or what a term with no instruction does
    place: StackRow | Piece | None = None
    is_constant: bool = False
    integer_depth: int = 0  # 0 unless it is a whole number that can be worked out
    move_depth: int = 0  # 0 unless it is only cut and put together from operands

    @property
    def is_input(self) -> bool:
        """Whether it is an operand, or a part of one."""
        return self.move_depth > 0 and self.role is not Role.WRITE


class Core(NamedTuple):
    """Results that are computed together."""

    signature: int
    inputs: list[Expression]  # one for each use


class Kernel(NamedTuple):
    outputs: list[Expression]
    cores: list[Core]  # none if it only moves data
    computed: dict[Expression, tuple[int, int]]  # a result's core, and its place there
    constants: dict[Expression, tuple[int, int]]  # of results that depend on no operand: see `_constant`


def take_apart(operation: Operation, signatures: Signatures, follows_rows: bool) -> Kernel:
    work, graph = operation.work, _Graph(signatures, follows_rows)
    operands = [_operand(number, shape) for number, shape in enumerate(operation.operands)]
    is_fusion = operation.kind == "fusion"
    root = graph.body(work, operands) if is_fusion else graph.term(work, operands, tuple(operation.operands))
    outputs = _leaves(root, opcodes.result_shape(work))
    payloads = [term for output in outputs for term in _payloads(output) if not term.is_input]
    constants = {term: _constant(term, signatures, follows_rows) for term in payloads if term.is_constant}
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


def _constant(term: Expression, signatures: Signatures, follows_rows: bool) -> tuple[int, int]:
    """Its value and 0, or for an array that repeats one element, that element's value and bytes."""
    is_fill = term.instruction and term.instruction.opcode == "broadcast" and not term.shapes[0].dimensions
    if follows_rows and is_fill and term.instruction and ":" not in anywhere(term.instruction.shape.text):
        return signatures.numbers[_code(term.operands, signatures)[0]], term.shapes[0].size_bytes
    return signatures.numbers[_code([term], signatures)[0]], 0


def _operand(number: int, shape: Shape) -> Expression:
    return Expression(Role.OPERAND, [], label=number, integer_depth=int(integers.is_integer(shape)), move_depth=1)


def _derived(label: Hashable, term: Expression) -> Expression:
    return Expression(Role.COMPUTED, [term], label=label, is_constant=term.is_constant)


def _leaves(term: Expression, shape: Shape) -> list[Expression]:
    if not shape.is_tuple:
        return [term]
    is_tuple = term.instruction is not None and term.instruction.opcode == "tuple"
    elements = term.operands if is_tuple else [_derived(number, term) for number in range(len(shape.elements))]
    return [leaf for pair in zip(elements, shape.elements, strict=False) for leaf in _leaves(*pair)]


def _payloads(output: Expression) -> list[Expression]:
    """The rows that a result is given, and then what lies under them."""
    found = []
    while output.role is Role.WRITE:
        found.append(output.operands[1])
        output = output.operands[0]
    return found + (output.operands if output.role is Role.PADDED else [output])


def _code(results: list[Expression], signatures: Signatures) -> tuple[Hashable, list[Expression]]:
    """The terms behind these, in an order that depends on their graph alone, and the inputs that they use."""
    place: dict[Expression, int] = {}
    code: list[Hashable] = []
    inputs: list[Expression] = []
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
    def __init__(self, signatures: Signatures, follows_rows: bool) -> None:
        self.signatures, self.follows_rows = signatures, follows_rows

    def body(self, fusion: Instruction, operands: list[Expression]) -> Expression:
        body, terms = self.signatures.module.computations[fusion.called[0]], dict[str, Expression]()
        body = body if body.called else body.prototype
        for each in body.instructions:
            given = [terms[name] for name in each.operands]
            shapes = tuple([body.by_name[name].shape for name in each.operands])
            terms[each.name] = operands[each.number] if each.opcode == "parameter" else self.term(each, given, shapes)
        return terms[body.root_name]

    def term(self, instruction: Instruction, operands: list[Expression], shapes: tuple[Shape, ...]) -> Expression:
        kind, result = instruction.opcode.removesuffix("-start"), opcodes.result_shape(instruction)
        if kind == "bitcast":  # the same bytes; whoever reads them has their shape in its signature
            return operands[0]
        if kind == "get-tuple-element" and (whole := operands[0].instruction) and whole.opcode == "tuple":
            return operands[0].operands[instruction.number]
        if kind == "copy" and not result.is_tuple:
            return _laid_out(operands[0], shapes[0], result, result.dimensions)
        if kind == "fusion" and self.follows_rows and all(map(integers.is_integer, (result, *shapes))):
            inner = self.body(instruction, operands)  # whole numbers do not depend on how kernels are cut
            if inner.integer_depth:
                return inner
        term = Expression(
            Role.COMPUTED, operands, instruction, shapes, is_constant=all(each.is_constant for each in operands)
        )
        if kind in integers.OPCODES and self.follows_rows and all(map(integers.is_integer, (result, *shapes))):
            depths = [each.integer_depth for each in operands]
            term.integer_depth = 1 + max(depths, default=0) if all(0 < d < _MAX_DEPTH for d in depths) else 0
        return self.sliced(term, kind, result) if kind in SLICING and len(operands) >= SLICING[kind] else term

    def sliced(self, term: Expression, kind: str, result: Shape) -> Expression:
        assert term.instruction
        is_read, is_update = kind in ("dynamic-slice", "slice"), kind == "dynamic-update-slice"
        at = 1 if is_update else 0  # the operand whose data it moves
        whole, part = (term.shapes[0], result) if is_read else (result, term.shapes[at])
        if len(whole.dimensions) != len(part.dimensions) or not _is_dense(term.instruction, kind):
            return term
        axes = [axis for axis, size in enumerate(whole.dimensions) if size != part.dimensions[axis]]
        if not axes:  # indices are clamped, so it takes all of the array whatever they are
            return _laid_out(term.operands[at], term.shapes[at], result, result.dimensions)
        is_reordered = is_update and _order(term.shapes[0], whole.dimensions) != _order(whole, whole.dimensions)
        if len(axes) > 1 or is_reordered or not self.follows_rows:
            return term
        term.place = self.place(term, kind, whole, part, axes[0])
        if term.place is None:
            return term
        term.role = Role.READ if is_read else Role.WRITE if is_update else Role.PADDED
        if not is_read:
            term.operands[at] = _laid_out(term.operands[at], part, whole, part.dimensions)
        depths = [each.move_depth for each in term.operands[: at + 1]]
        term.move_depth = 1 + max(depths) if kind != "pad" and all(0 < d < _MAX_DEPTH for d in depths) else 0
        return _laid_out(term, whole, part, part.dimensions) if is_read else term

    def place(self, term: Expression, kind: str, whole: Shape, part: Shape, axis: int) -> StackRow | Piece | None:
        assert term.instruction
        geometry, index, offsets = _geometry(whole, axis), _index(term, kind, axis), stated_offsets(term.instruction)
        if geometry is None or index is None or (isinstance(index, Expression) and not index.integer_depth):
            return None
        if part.dimensions[axis] == 1:
            behind = [] if isinstance(index, int) else [index]
            code, inputs = _code([Expression(Role.COMPUTED, behind, label=None if behind else index)], self.signatures)
            return StackRow(geometry, index, offsets, Core(self.signatures.numbers[code, offsets], inputs))
        if isinstance(index, int) or index.operands or not index.instruction or whole.dimensions != (1, geometry.rows):
            return None
        line = integers.evaluate(index.instruction, [])
        start = line.first * geometry.inner if line else -1
        is_stated = 0 <= start <= whole.size_bytes - part.size_bytes and offsets == Offsets(start)
        return Piece(start, start + part.size_bytes, whole.size_bytes) if is_stated else None


def _is_dense(instruction: Instruction, kind: str) -> bool:
    """Neither cut by negative padding nor spread by interior padding."""
    return kind != "pad" or bool(re.fullmatch(r"(?:\d+_\d+(?:_0)?x?)+", instruction.attribute("padding")))


def _index(term: Expression, kind: str, axis: int) -> Expression | int | None:
    assert term.instruction
    if kind in ("pad", "slice"):
        spelled = term.instruction.attribute("padding" if kind == "pad" else "slice")
        starts = re.findall(r"(?:^|x|\[)(\d{1,18})", spelled)
        return int(starts[axis]) if axis < len(starts) else None
    first = SLICING[kind]
    is_listed = len(term.operands) == first + len(term.shapes[0].dimensions)
    return term.operands[first + axis] if is_listed else None


def _laid_out(term: Expression, given: Shape, wanted: Shape, dimensions: tuple[int, ...]) -> Expression:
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
