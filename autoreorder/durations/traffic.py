"""The bytes that an instruction really reads and writes. A slice touches only its part, as does an update in place."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module, once_per_body
from autoreorder.hlo.shapes import Shape
from autoreorder.hlo.workspaces import useful_bytes, workspace

_SLICES = frozenset({"dynamic-slice", "gather", "slice"})
_UPDATES = frozenset({"dynamic-update-slice", "scatter"})
_PARTIAL = _SLICES | _UPDATES
_RESHAPES = ("bitcast", "reshape")


class MemoryTraffic(NamedTuple):
    read: float
    written: float

    @property
    def total(self) -> float:
        return self.read + self.written


def traffic(module: Module, computation: Computation, instruction: Instruction) -> MemoryTraffic:
    """`instruction` is the work itself or a sugared start, not an `async-start`."""
    opcode = instruction.opcode.removesuffix("-start")
    if opcode == "fusion" and instruction.called:
        return _fused(module.computations[instruction.called[0]])
    operands = [each.shape for each in computation.operands_of(instruction)]
    result = opcodes.result_shape(instruction)
    if opcode in _UPDATES and len(operands) > 1:
        updated = _updated_bytes(opcode, operands)
        return MemoryTraffic(updated * (2 if opcode == "scatter" else 1), updated)
    if opcode in _SLICES and operands:
        return MemoryTraffic(result.size_bytes + sum(each.size_bytes for each in operands[1:]), result.size_bytes)
    distinct = dict(zip(instruction.operands, operands, strict=True)).values()
    return MemoryTraffic(
        sum(each.size_bytes for each in distinct),
        useful_bytes(result) if opcode == "custom-call" else result.size_bytes,
    )


def _updated_bytes(opcode: str, operands: list[Shape]) -> int:
    updates = operands[len(operands) // 2 + 1 :] if opcode == "scatter" else operands[1:2]
    return sum(each.size_bytes for each in updates)


def _useful_outputs(fusion: Computation) -> list[Instruction]:
    if fusion.root.opcode != "tuple":
        return [fusion.root]
    outputs = fusion.operands_of(fusion.root)
    return outputs[:-1] if "custom-call" in fusion.opcodes and workspace(fusion.root.shape) else outputs


@once_per_body
def _fused(fusion: Computation) -> MemoryTraffic:
    root = fusion.root
    if _PARTIAL.isdisjoint([each.opcode for each in fusion.instructions]):
        whole = sum([each.shape.size_bytes for each in fusion.instructions if each.opcode == "parameter"])
        return MemoryTraffic(
            whole, useful_bytes(root.shape) if "custom-call" in fusion.opcodes else root.shape.size_bytes
        )
    needed: dict[str, float] = defaultdict(float)  # the share of each instruction's elements
    read = written = 0.0
    for output in _useful_outputs(fusion):
        update = _in_place_update(fusion, output)
        if update is None:
            needed[output.name] = 1.0
            written += useful_bytes(output.shape)
            continue
        updated = _updated_bytes(update.opcode, [each.shape for each in fusion.operands_of(update)])
        written += updated
        read += updated if update.opcode == "scatter" else 0
        needed.update(
            dict.fromkeys(update.operands[len(update.operands) // 2 if update.opcode == "scatter" else 1 :], 1.0)
        )
    for instruction in reversed(fusion.instructions):
        share = min(needed.get(instruction.name, 0.0), 1.0)
        if instruction.opcode == "parameter":
            read += share * instruction.shape.size_bytes
        elif share:
            _pass_on(fusion, instruction, share, needed)
    return MemoryTraffic(read, written)


def _in_place_update(fusion: Computation, output: Instruction) -> Instruction | None:
    update = _before_reshapes(fusion, output)
    if update.opcode not in _UPDATES or len(update.operands) < 2:
        return None
    target = _before_reshapes(fusion, fusion.by_name[update.operands[0]])
    return update if target.opcode in ("parameter", "get-tuple-element") else None


def _before_reshapes(fusion: Computation, instruction: Instruction) -> Instruction:
    while instruction.opcode in _RESHAPES and instruction.operands:
        instruction = fusion.by_name[instruction.operands[0]]
    return instruction


def _pass_on(fusion: Computation, user: Instruction, share: float, needed: dict[str, float]) -> None:
    """Slices of one array add up. Other users are taken to read the same part of it."""
    for position, name in enumerate(user.operands):
        if user.opcode in _SLICES and position == 0:
            needed[name] += share * user.shape.element_count / max(fusion.by_name[name].shape.element_count, 1)
        elif needed[name] < share:
            needed[name] = share
