"""Which results XLA must store in an operand (its `alias_info.cc`).

The lowering has a table of its own, on purpose: a row that one of the two lacks shows as a fault.
"""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module, parse_aliasing
from autoreorder.hlo.shapes import Index

OperandArray = tuple[int, Index]  # an operand's number, and an array in it

# A fusion with none of these has no result in place.
_IN_PLACE = frozenset(
    {"custom-call", "dynamic-update-slice", "fusion", "ragged-all-to-all", "scatter", "set-dimension-size"}
)


def updated_operands(module: Module, instruction: Instruction) -> dict[Index, OperandArray]:
    """By index in its result. A start's result is what its done returns."""
    found = _by_opcode(module, instruction)
    if "output_to_operand_aliasing" in instruction.attribute_text:
        prefix = opcodes.result_index(instruction)
        for index, source in parse_aliasing(instruction.attribute("output_to_operand_aliasing")).items():
            found[index[len(prefix) :] if index[: len(prefix)] == prefix else index] = source
    return found


def _by_opcode(module: Module, instruction: Instruction) -> dict[Index, OperandArray]:
    match instruction.opcode.removesuffix("-start"):
        case "fusion":
            body = module.computations[instruction.called[0]]
            return {} if _IN_PLACE.isdisjoint(body.opcodes) else _through_fusion(module, body)
        case "dynamic-update-slice" | "set-dimension-size":
            return {(): (0, ())}
        case "scatter":
            return _each_on_its_operand(instruction)
        case "all-reduce" if instruction.opcode == "all-reduce-start":
            return _each_on_its_operand(instruction)
        case "ragged-all-to-all":
            return {(): (1, ())}
        case "collective-permute" if "slice_sizes" in instruction.attributes:
            return {index: (1, index) for index, _ in opcodes.result_shape(instruction).leaves()}
    return {}


def _each_on_its_operand(instruction: Instruction) -> dict[Index, OperandArray]:
    result = opcodes.result_shape(instruction)
    return {(n,): (n, ()) for n in range(len(result.elements))} if result.is_tuple else {(): (0, ())}


def _through_fusion(module: Module, body: Computation) -> dict[Index, OperandArray]:
    """A result that comes from a parameter by views and at least one update in place, and by nothing else."""
    found: dict[Index, OperandArray] = {}
    body = body if body.called else body.prototype
    for result, _ in body.root.shape.leaves():
        at, index, updates = body.root, result, 0
        while at.operands:
            if at.opcode == "tuple":
                number, index = index[0], index[1:]
            elif at.opcode == "get-tuple-element":
                number, index = 0, (at.number, *index)
            elif at.opcode in ("bitcast", "reshape"):
                number = 0
            elif source := updated_operands(module, at).get(index):
                (number, index), updates = source, updates + 1
            else:
                break
            at = body.by_name[at.operands[number]]
        if updates and at.opcode == "parameter":
            found[result] = (at.number, index)
    return found
