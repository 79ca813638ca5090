"""Gives a copy of an instruction its own copies of the computations that it calls."""

from __future__ import annotations

from autoreorder.hlo.module import Computation, Instruction
from autoreorder.rewrites.names import Names

OWN_THEIR_CALLEES = ("async-start", "conditional", "fusion", "while")  # XLA lets no two of these share one


def own_callees(
    instruction: Instruction, computations: dict[str, Computation], names: Names, suffix: str = ""
) -> tuple[str, ...]:
    """The callees for a copy of the instruction. New ones are added to `computations`."""
    if instruction.opcode not in OWN_THEIR_CALLEES:
        return instruction.called
    return tuple(_clone(computations[name], computations, names, suffix) for name in instruction.called)


def _clone(computation: Computation, computations: dict[str, Computation], names: Names, suffix: str) -> str:
    renamed: dict[str, str] = {}
    instructions = []
    for original in computation.instructions:
        name = original.name if original.is_implicit else names.fresh(original.name + suffix)
        copy = rewired(original, renamed, name)
        instructions.append(copy.edited(called=own_callees(copy, computations, names, suffix)))
        renamed[original.name] = copy.name
    name = names.fresh(computation.name + suffix)
    computations[name] = Computation(
        name, tuple(instructions), renamed[computation.root_name], None, computation.closing
    )
    return name


def rewired(instruction: Instruction, renamed: dict[str, str], name: str) -> Instruction:
    operands = tuple(renamed[operand] for operand in instruction.operands)
    after = tuple(dict.fromkeys(renamed[earlier] for earlier in instruction.control_predecessors))
    if instruction.is_implicit:
        name = f"{operands[0]}#{instruction.number}"
    if (name, operands, after) == (instruction.name, instruction.operands, instruction.control_predecessors):
        return instruction
    aliases = (instruction.name, *instruction.aliases) if name != instruction.name else instruction.aliases
    return instruction.edited(name=name, operands=operands, control_predecessors=after, aliases=aliases)
