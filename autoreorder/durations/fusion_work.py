"""What a loop, reduce or transpose fusion does beside streaming its arrays."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction
from autoreorder.hlo.syntax import integers

# Machine instructions for each element, fitted to kernels timed on an H100. One takes the time of two FLOPs.
_TO_ADDRESS, _PLAIN, _COSTLY = 20, 1, 8
_FREE = opcodes.LAUNCH_NOTHING | {"broadcast", "dynamic-slice", "iota", "reshape", "slice"}
_IN_PLACE = ("dynamic-update-slice", "scatter")
_COSTLY_OPCODES = frozenset({
    "atan2", "cbrt", "concatenate", "cosine", "divide", "erf", "exponential", "exponential-minus-one", "gather", "log",
    "log-plus-one", "logistic", "pad", "power", "reduce", "remainder", "rsqrt", "sine", "sqrt", "tan", "tanh",
    "transpose",
})  # fmt: skip
_STRIDED_BYTES = 16  # for each element: half a 32-byte sector, since the cache serves the rest
_TILE_ELEMENTS = 16  # shorter rows stay in the cache


class FusionWork(NamedTuple):
    flops: float
    strided_bytes: float  # fetched and not used
    dtype: str


def fusion_work(fusion: Computation, written_bytes: float) -> FusionWork:
    """`written_bytes` is less than the result's size where the fusion updates an array in place."""
    results = [shape for _, shape in fusion.root.shape.leaves()]
    written_share = written_bytes / max(fusion.root.shape.size_bytes, 1)
    instructions = _TO_ADDRESS * written_share * max([shape.element_count for shape in results], default=0)
    transposes = []
    for each in fusion.instructions:
        opcode = each.opcode
        if opcode in _FREE or opcode in _IN_PLACE:
            continue
        counted = fusion.by_name[each.operands[0]] if opcode == "reduce" and each.operands else each
        instructions += (_COSTLY if opcode in _COSTLY_OPCODES else _PLAIN) * counted.shape.element_count
        if opcode == "transpose":
            transposes.append(each)
    strided = _STRIDED_BYTES * _untiled_elements(fusion, transposes) if len(transposes) > 1 else 0
    return FusionWork(2 * instructions, strided, results[0].element_type if results else "f32")


def _untiled_elements(fusion: Computation, transposes: list[Instruction]) -> int:
    """XLA takes one transpose on a path through shared memory. Another before it reads with a stride."""
    turning = {each.name for each in transposes if _turns_rows(fusion, each)}
    feeding: set[str] = set()
    for each in reversed(fusion.instructions):
        if each.name in turning or each.name in feeding:
            feeding.update(each.operands)
    return sum(fusion.by_name[name].shape.element_count for name in turning & feeding)


def _turns_rows(fusion: Computation, transpose: Instruction) -> bool:
    """Inside a fusion layouts are row-major, so the last dimension is the contiguous one."""
    order = integers(transpose.attribute("dimensions"))
    if not order or order[-1] == len(order) - 1 or not transpose.operands:
        return False
    rows = transpose.shape.dimensions[-1:] + fusion.by_name[transpose.operands[0]].shape.dimensions[-1:]
    return min(rows, default=0) >= _TILE_ELEMENTS
