"""Workspaces: the scratch memory that a library call lists as a last array of plain bytes in its result."""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Shape

_AUTOTUNED_TARGETS = ("__cublas", "__cudnn")
_MOST_AUTOTUNED_BYTES = 32 << 20  # what XLA offers cuBLAS on Hopper and later; autotuning then keeps a part of it


def workspace(result: Shape) -> Shape | None:
    """Judged by the shape alone. Plan identities leave it out, so a change here calls for a new plan version."""
    arrays = [leaf for _, leaf in result.leaves()]
    is_listed = len(arrays) > 1 and arrays[-1].element_type in ("s8", "u8") and len(arrays[-1].dimensions) == 1
    return arrays[-1] if is_listed else None


def useful_bytes(result: Shape) -> int:
    scratch = workspace(result)
    return result.size_bytes - (scratch.size_bytes if scratch else 0)


def autotuned_workspace(module: Module, instruction: Instruction) -> Shape | None:
    """The workspace of a cuBLAS or cuDNN call, be it bare, asynchronous or inside a fusion."""
    result = opcodes.result_shape(instruction)
    if not result.is_tuple:
        return None
    work = opcodes.wrapped(module, instruction)
    is_fusion = work.opcode.startswith("fusion") and work.called
    calls = module.callees(work)[0].instructions if is_fusion else (work,)
    is_autotuned = any(
        each.opcode.startswith("custom-call") and each.attribute("custom_call_target").startswith(_AUTOTUNED_TARGETS)
        for each in calls
    )
    return workspace(result) if is_autotuned else None


def agreed_bytes(scratch: Shape) -> int:
    """The size that every host counts, whatever its autotuning kept. It is never less than the real one."""
    return max(scratch.size_bytes, _MOST_AUTOTUNED_BYTES)
