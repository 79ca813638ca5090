"""The arrays that XLA moves to the collectives' memory space after the hook (`gpu_memory_space_assignment.cc`)."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TypeVar

from autoreorder.hlo.module import Instruction

_Array = TypeVar("_Array")
_WITH_USER_BUFFERS = frozenset({
    "all-gather", "all-reduce", "all-to-all", "collective-permute", "ragged-all-to-all", "reduce-scatter",
})  # fmt: skip
_IN_SPACE_ONE = re.compile(r"(\d{1,9})\s*:\s*1\b")


def collective_memory(
    instruction: Instruction,
    work: Instruction,
    operands: Sequence[_Array],
    results: Sequence[_Array],
    user_buffers: bool,
) -> list[_Array]:
    """Those that the module itself asks for and, with NCCL's `user_buffers`, those of most collectives."""
    is_registered = user_buffers and work.opcode.removesuffix("-start") in _WITH_USER_BUFFERS
    if is_registered or "COLLECTIVES_SYMMETRIC_MEMORY" in instruction.attribute_text:
        return [*operands, *results]
    if work.opcode.startswith("ragged-all-to-all"):
        return list(results)
    if "_memory_spaces" not in instruction.attribute_text:
        return []
    asked = instruction.frontend_attributes
    return [
        values[int(number)]
        for key, values in (("operands_memory_spaces", operands), ("results_memory_spaces", results))
        for number in _IN_SPACE_ONE.findall(asked.get(key, ""))
    ]
