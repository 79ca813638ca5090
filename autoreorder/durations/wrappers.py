"""What runs inside a fusion or an async computation."""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module

_FUSIONS = ("fusion", "fusion-start")


def launched_inside(module: Module, wrapper: Instruction) -> list[tuple[Computation, Instruction]]:
    """Nothing for other instructions. Nested wrappers are left out, but for the fusions of an async computation."""
    if wrapper.opcode not in (*_FUSIONS, "async-start") or not wrapper.called:
        return []
    callee = module.computations[wrapper.called[0]]
    nested = ("async-start", *(_FUSIONS if wrapper.opcode in _FUSIONS else ()))
    return [
        (callee, each)
        for each in callee.instructions
        if each.opcode not in opcodes.LAUNCH_NOTHING and each.opcode not in nested
    ]
