"""Writes HLO text: the original lines in their new order, and fresh lines only for what a rewrite changed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.syntax import BLANKS, format_attributes
from autoreorder.hlo.text_reader import CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE

_LEAD = re.compile(rf"({BLANKS})(ROOT\s)?")
_LIST_ATTRIBUTES = ("branch_computations", "called_computations")


def format_module(module: Module) -> str:
    parts = [module.header or f"HloModule {module.name}{format_attributes(module.attributes)}", module.tables]
    for computation in module.computations.values():
        keyword = "ENTRY " if computation.name == module.entry_name else ""
        parts.append(computation.opening or f"\n\n{keyword}%{computation.name} {{")
        parts.extend(_lines(computation))
        parts.append(computation.closing)
    return "".join(parts) + module.trailer


def _lines(computation: Computation) -> Iterator[str]:
    for instruction in computation.instructions:
        if instruction.is_implicit:
            continue
        is_root = instruction.name == computation.root_name
        text = instruction.text or _format_instruction(instruction)
        # A root needs no keyword while it is the last line, so one that has moved may lack it.
        if is_root and (instruction.text is None or instruction is not computation.instructions[-1]):
            lead = _LEAD.match(text)
            assert lead
            text = text if lead[2] else f"{lead[1]}ROOT {text[lead.end() :]}"
        yield text if text[0].isspace() else f" {text}"


def _format_instruction(instruction: Instruction) -> str:
    attributes = {key: value for key, value in instruction.attributes.items() if key != CONTROL_ATTRIBUTE}
    callees = list(instruction.called)
    for key in CALLEE_ATTRIBUTES:
        if key in attributes and callees:
            attributes[key] = f"{{{_references(callees)}}}" if key in _LIST_ATTRIBUTES else f"%{callees.pop(0)}"
    if instruction.control_predecessors:
        attributes[CONTROL_ATTRIBUTE] = f"{{{_references(instruction.control_predecessors)}}}"
    inside = instruction.literal or _references(instruction.operands)
    definition = f"%{instruction.name} = {instruction.shape.text} {instruction.opcode}({inside})"
    return f"\n  {definition}{format_attributes(attributes)}"


def _references(names: Iterable[str]) -> str:
    return ", ".join(f"%{name}" for name in names)
