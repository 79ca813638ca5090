"""The scheduling group that an instruction asks for."""

from __future__ import annotations

import re

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module

_ID = re.compile(r"(\+?[0-9]{1,18})?(?::[+-]?[0-9]{1,18})?")


def group_id(module: Module, instruction: Instruction) -> int | None:
    """`G`, `G:I`, `:I` or `noop`. I is an iteration for XLA's pipeliner, which has run by now."""
    if opcodes.GROUP_ATTRIBUTE not in instruction.attribute_text:
        return _inherited_id(module, instruction) if is_triton_gemm(instruction) else None
    value = instruction.frontend_attributes.get(opcodes.GROUP_ATTRIBUTE, "noop").strip()
    if value == "noop":
        return None
    match = _ID.fullmatch(value)
    if not value or not match:
        wanted = 'G, G:I, :I or "noop", with whole numbers and G at least 0'
        raise module.error(instruction, f"{opcodes.GROUP_ATTRIBUTE} must be {wanted}, not {value!r}")
    return int(match[1]) if match[1] else None


def is_triton_gemm(instruction: Instruction) -> bool:
    return instruction.opcode == "fusion" and "__triton_gemm" in instruction.attribute_text


def _inherited_id(module: Module, fusion: Instruction) -> int | None:
    inside = sorted({i for each in module.callees(fusion)[0].instructions if (i := group_id(module, each)) is not None})
    if len(inside) > 1:
        raise module.error(fusion, f"its instructions are in two scheduling groups, {inside[0]} and {inside[1]}")
    return inside[0] if inside else None
