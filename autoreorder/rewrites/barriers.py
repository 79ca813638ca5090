"""Lifts `opt-barrier`s, which make everything after them wait for all of their operands.

They keep XLA from merging rematerialized work with the original, and XLA itself drops them once it has scheduled.
"""

from __future__ import annotations

from dataclasses import replace

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module


def count_barriers(module: Module) -> int:
    return sum(each.opcode == "opt-barrier" for c in opcodes.sequences(module) for each in c.instructions)


def lift_barriers(module: Module) -> Module:
    """Readers take their arrays from where the barrier took them. A barrier with a control edge stays."""
    lifted = {
        computation.name: _lifted(computation)
        for computation in opcodes.sequences(module)
        if any(each.opcode == "opt-barrier" for each in computation.instructions)
    }
    return replace(module, computations=module.computations | lifted)


def without_barriers(module: Module) -> Module:
    """Also without the tuples that barriers leave behind in a final dump, which hold every array that they list."""
    lifted = {each.name: _lifted(each) for each in opcodes.sequences(module) if _hands_on(each)}
    return replace(module, computations=module.computations | lifted) if lifted else module


def _hands_on(computation: Computation) -> bool:
    elements = (each for each in computation.instructions if each.opcode == "get-tuple-element")
    return "opt-barrier" in computation.opcodes or any(
        computation.by_name[each.operands[0]].opcode == "tuple" for each in elements
    )


def _lifted(computation: Computation) -> Computation:
    pinned = {name for each in computation.instructions for name in each.control_predecessors}
    pinned |= {each.name for each in computation.instructions if each.control_predecessors}
    source: dict[str, str] = {}
    kept: dict[str, Instruction] = {}
    for each in computation.instructions:
        operands = tuple(source[name] for name in each.operands)
        bypass = None if each.name in pinned else _bypass(each, operands, kept, pinned)
        name = f"{operands[0]}#{each.number}" if each.is_implicit else each.name
        source[each.name] = bypass or name
        if not bypass:
            kept.setdefault(name, each if operands == each.operands else each.edited(name=name, operands=operands))
    root_name = source[computation.root_name]
    needed = pinned | {root_name}
    for each in reversed(kept.values()):
        if each.opcode != "tuple" or each.name in needed:
            needed.update((each.name, *each.operands))
    instructions = tuple(each for each in kept.values() if each.name in needed)
    return replace(computation, instructions=instructions, root_name=root_name)


def _bypass(
    instruction: Instruction, operands: tuple[str, ...], kept: dict[str, Instruction], pinned: set[str]
) -> str | None:
    """The earlier instruction that has the same value, if this one only hands it on."""
    if instruction.opcode == "opt-barrier":
        return operands[0]
    if instruction.opcode == "get-tuple-element" and kept[operands[0]].opcode == "tuple" and operands[0] not in pinned:
        return kept[operands[0]].operands[instruction.number]
    return None
