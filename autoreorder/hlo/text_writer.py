"""Writes HLO text: the original lines in their new order, and fresh lines only for what a rewrite changed."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator

from autoreorder.hlo.module import Computation, Deferred, Instruction, Module
from autoreorder.hlo.syntax import BLANKS, format_attributes
from autoreorder.hlo.text_reader import CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE

_LEAD = re.compile(rf"({BLANKS})(ROOT\s|ENTRY[\s/])?")
_LIST_ATTRIBUTES = ("branch_computations", "called_computations")


def format_module(module: Module) -> str:
    return "".join(_parts(module))


def encode_module(module: Module) -> bytes:
    """Piece by piece, so that a large text is in memory only once."""
    data = io.BytesIO()
    data.writelines(map(str.encode, _parts(module)))
    return data.getvalue()


def _parts(module: Module) -> list[str]:
    parts = [module.header or f"HloModule {module.name}{format_attributes(module.attributes)}", module.tables]
    for computation in module.computations.values():
        keyword = "ENTRY " if computation.name == module.entry_name else ""
        opening = computation.opening or f"\n\n{keyword}%{computation.name} {{"
        # Without the keyword, a scheduled module cannot be told from a truncated one.
        parts.append(_marked(opening, keyword) if keyword and module.is_scheduled else opening)
        parts += [computation.text] if isinstance(computation, Deferred) and computation.text else _lines(computation)
        parts.append(computation.closing)
    return [*parts, module.trailer]


def _lines(computation: Computation) -> Iterator[str]:
    root_name = computation.root_name
    for instruction in computation.instructions:
        if instruction.text is None and instruction.is_implicit:
            continue
        is_root = instruction.name == root_name
        text = instruction.text or _format_instruction(instruction)
        # A root needs no keyword while it is the last line, so one that has moved may lack it.
        if is_root and (instruction.text is None or instruction is not computation.instructions[-1]):
            text = _marked(text, "ROOT ")
        yield text if text[0].isspace() else f" {text}"


def _marked(text: str, keyword: str) -> str:
    lead = _LEAD.match(text)
    assert lead
    return text if lead[2] else f"{lead[1]}{keyword}{text[lead.end() :]}"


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
