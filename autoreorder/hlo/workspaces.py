"""Workspaces: the scratch memory that a library call lists as a last array of plain bytes in its result."""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Shape

TYPES = ("s8", "u8")
_CUBLAS_BYTES = 32 << 20  # what XLA offers cuBLAS on Hopper and later; autotuning then keeps a part of it


def workspace(result: Shape) -> Shape | None:
    """Judged by the shape alone. Plan identities leave it out, so a change here calls for a new plan version."""
    arrays = [leaf for _, leaf in result.leaves()]
    return arrays[-1] if len(arrays) > 1 and _is_plain_bytes(arrays[-1]) else None


def useful_arrays(result: Shape) -> list[Shape]:
    arrays = [leaf for _, leaf in result.leaves()]
    return arrays[:-1] if workspace(result) else arrays


def useful_bytes(result: Shape) -> int:
    return sum(array.size_bytes for array in useful_arrays(result))


def agreed_bytes(module: Module, maker: Instruction, array: Shape) -> int:
    """The size that every host counts for one of its results, whatever its autotuning chose.

    cuDNN's can be gigabytes, so those count as they are. Attention's follow from its shapes, and where convolutions are
    autotuned, XLA itself has fixed the order of collectives with control edges (`CollectivesScheduleLinearizer`).
    """
    if not _is_plain_bytes(array) or not workspace(opcodes.result_shape(maker)):
        return array.size_bytes
    work = opcodes.wrapped(module, maker)
    calls = (
        module.callees(work)[0].prototype.instructions if work.opcode.startswith("fusion") and work.called else (work,)
    )
    targets = [each.attribute("custom_call_target") for each in calls]
    if any(target.startswith("__cublas") for target in targets):
        return _CUBLAS_BYTES
    is_cudnn = any(target.startswith("__cudnn") for target in targets) or "__cudnn$fusion" in work.attribute_text
    return max(array.size_bytes, _CUBLAS_BYTES) if is_cudnn else array.size_bytes


def _is_plain_bytes(array: Shape) -> bool:
    return array.element_type in TYPES and len(array.dimensions) == 1
