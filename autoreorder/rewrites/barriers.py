"""Lifts `opt-barrier`s, which make everything after them wait for all of their operands.

They keep XLA from merging rematerialized work with the original, and XLA itself drops them once it has scheduled.
"""

from __future__ import annotations

from collections.abc import Callable

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.rewrites.editing import ComputationEditor, Editor


def count_barriers(module: Module) -> int:
    return sum(each.opcode == "opt-barrier" for c in opcodes.sequences(module) for each in c.instructions)


def lift_barriers(module: Module) -> Module:
    """Readers take their arrays from where the barrier took them. A barrier with a control edge stays."""
    return _lifted(module, lambda computation: "opt-barrier" in computation.opcodes)


def without_barriers(module: Module) -> Module:
    """Also without the tuples that barriers leave behind in a final dump, which hold every array that they list."""
    return _lifted(module, _hands_on)


def _hands_on(computation: Computation) -> bool:
    elements = (each for each in computation.instructions if each.opcode == "get-tuple-element")
    return "opt-barrier" in computation.opcodes or any(
        computation.by_name[each.operands[0]].opcode == "tuple" for each in elements
    )


def _lifted(module: Module, is_chosen: Callable[[Computation], bool]) -> Module:
    editor = Editor(module)
    for computation in filter(is_chosen, opcodes.sequences(module)):
        _lift(editor[computation.name])
    return editor.finish()


def _lift(sequence: ComputationEditor) -> None:
    pinned = {
        name for each in sequence if each.control_predecessors for name in (each.name, *each.control_predecessors)
    }
    source: dict[str, str] = {}
    for each in sequence.take_all():
        operands = tuple(source[name] for name in each.operands)
        name = f"{operands[0]}#{each.number}" if each.is_implicit else each.name
        bypass = None if each.name in pinned else _bypass(each, operands, sequence.by_name, pinned)
        source[each.name] = bypass or sequence.append(
            each if operands == each.operands else each.edited(name=name, operands=operands)
        )
    sequence.root_name = source[sequence.root_name]
    sequence.drop_unused(lambda each: each.opcode == "tuple" and each.name not in pinned)


def _bypass(
    instruction: Instruction, operands: tuple[str, ...], kept: dict[str, Instruction], pinned: set[str]
) -> str | None:
    """The earlier instruction that has the same value, if this one only hands it on."""
    if instruction.opcode == "opt-barrier":
        return operands[0]
    if instruction.opcode == "get-tuple-element" and kept[operands[0]].opcode == "tuple" and operands[0] not in pinned:
        return kept[operands[0]].operands[instruction.number]
    return None
