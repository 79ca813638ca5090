"""The work behind an array that a loop fills. XLA makes such an array with a broadcast or a copy that says nothing."""

from __future__ import annotations

from collections.abc import Iterator

from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index

CarriedArray = tuple[str, Index]  # an instruction, and a place in its result


def ancestors(computation: Computation, instruction: Instruction) -> Iterator[Instruction]:
    """Itself first, and then the nearest."""
    waiting = [instruction]
    for each in waiting:
        yield each
        waiting += computation.operands_of(each)


def earlier_forms(computation: Computation, array: Instruction) -> Iterator[Instruction]:
    """Itself, and each array or tuple that it was taken from, copied from or written over."""
    size = array.shape.size_bytes
    found: Instruction | None = array
    while found:
        yield found
        operands = [] if found.opcode == "while" else computation.operands_of(found)
        found = next((each for each in operands if each.shape.is_tuple or each.shape.size_bytes == size), None)


def carried_by(computation: Computation, loop: Instruction) -> list[Instruction]:
    """What each element of its state begins as."""
    state = computation.operands_of(loop)[0]
    return computation.operands_of(state) if state.opcode == "tuple" else []


def array_of(instruction: Instruction) -> CarriedArray:
    is_element = instruction.opcode == "get-tuple-element"
    return (instruction.operands[0], (instruction.number,)) if is_element else (instruction.name, ())


def slice_writers(module: Module, computation: Computation) -> dict[CarriedArray, tuple[Computation, Instruction]]:
    """For each array that a loop here updates slice by slice: the body, and the instruction that does."""
    found: dict[CarriedArray, tuple[Computation, Instruction]] = {}
    for loop in (each for each in computation.callers if each.opcode == "while"):
        body = module.callees(loop)[1]
        results = body.operands_of(body.root) if body.root.opcode == "tuple" else []
        for number, (initial, result) in enumerate(zip(carried_by(computation, loop), results, strict=False)):
            if writer := next((each for each in earlier_forms(body, result) if _updates_slice(module, each)), None):
                forms = [(loop.name, (number,)), *map(array_of, earlier_forms(computation, initial))]
                found |= dict.fromkeys(forms, (body, writer))
    return found


def _updates_slice(module: Module, instruction: Instruction) -> bool:
    fused = module.callees(instruction)[0].opcodes if instruction.opcode == "fusion" else {instruction.opcode}
    return "dynamic-update-slice" in fused
