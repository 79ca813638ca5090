"""A quick look at an `HloModuleProto`, to tell the many helpers that JAX compiles from what is worth a search."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from .wire import Message

# Field numbers of XLA's hlo.proto and xla_data.proto.
_NAME, _COMPUTATIONS, _PROGRAM_SHAPE, _ENTRY_ID, _DEVICE_ASSIGNMENT = 1, 3, 4, 6, 15
_PARAMETERS = 1
_REPLICAS, _PARTITIONS = 1, 2
_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_OPCODE, _SHAPE, _ID, _OPERANDS, _CONTROL_PREDECESSORS, _CALLED = 2, 3, 35, 36, 37, 38
_ELEMENT_TYPE, _DIMENSIONS, _TUPLE_SHAPES = 2, 3, 4
_BYTE_TYPES = (2, 6)  # s8 and u8

# An opcode as it is serialized: the shape's tag follows it.
_ASYNC_OPCODES = (b"-start\x1a", b"\x12\x04send\x1a", b"\x12\x04recv\x1a")
_COLLECTIVE = re.compile(rb"\x12.(?:all-|collective-|ragged-all-|reduce-scatter|send|recv)[a-z-]*\x1a", re.S)
_VIEWS = frozenset({"bitcast", "constant", "get-tuple-element", "parameter", "tuple"})
_CALLERS = frozenset({"async-start", "call", "conditional", "while"})
_MOST_INSTRUCTIONS = 200  # that are read here, in about 5 ms. A module with more is no helper.
_WIDEST_ELEMENT_BYTES, _USUAL_ELEMENT_BYTES = 16, 4  # c128 and f32


@dataclass(frozen=True)
class Outline:
    name: str
    devices: int
    has_async: bool
    has_collectives: bool
    has_one_order: bool  # each instruction that does work depends on the one before it
    most_temporary_bytes: float  # no order needs more, workspaces apart; infinite for a large module
    argument_bytes: int  # roughly, and only of a large module

    @property
    def is_large(self) -> bool:
        return self.most_temporary_bytes == math.inf


def outline_of(data: bytes) -> Outline:
    module = Message(data)
    grid = module.message(_DEVICE_ASSIGNMENT)
    name, devices = module.text(_NAME), grid.integer(_REPLICAS) * grid.integer(_PARTITIONS)
    has_async = any(opcode in data for opcode in _ASYNC_OPCODES)
    has_collectives = _COLLECTIVE.search(data) is not None
    sequences = _sequences(module)
    if sequences is None:
        arguments = sum(map(_elements, module.message(_PROGRAM_SHAPE).messages(_PARAMETERS)))
        return Outline(name, devices, has_async, has_collectives, False, math.inf, arguments * _USUAL_ELEMENT_BYTES)
    work = [each for sequence in sequences for each in sequence if each.text(_OPCODE) not in _VIEWS]
    is_chain = all(map(_is_chain, sequences))
    # A lone kernel writes the results, which are no temporaries.
    elements = sum(_elements(each.message(_SHAPE)) for each in work) if len(work) > 1 else 0
    return Outline(name, devices, has_async, has_collectives, is_chain, elements * _WIDEST_ELEMENT_BYTES, 0)


def _sequences(module: Message) -> list[list[Message]] | None:
    """The instructions of the entry and of all that it calls, outside fusions. None if they are many."""
    if len(module.values[_COMPUTATIONS]) > _MOST_INSTRUCTIONS:
        return None
    unread = {each.integer(_COMPUTATION_ID): each for each in module.messages(_COMPUTATIONS)}
    pending, room = [module.integer(_ENTRY_ID)], _MOST_INSTRUCTIONS
    sequences = []
    while pending:
        computation = unread.pop(pending.pop(), None)
        if computation is None:
            continue
        room -= len(computation.values[_INSTRUCTIONS])
        if room < 0:
            return None
        sequences.append(list(computation.messages(_INSTRUCTIONS)))
        pending += [id_ for each in sequences[-1] if each.text(_OPCODE) in _CALLERS for id_ in each.integers(_CALLED)]
    return sequences or None


def _is_chain(instructions: list[Message]) -> bool:
    """A proto lists an instruction after all that it depends on."""
    depths: dict[int, int] = {}
    work_count = 0
    for each in instructions:
        needed = each.integers(_OPERANDS) + each.integers(_CONTROL_PREDECESSORS)
        depth = max((depths.get(id_, 0) for id_ in needed), default=0)
        if each.text(_OPCODE) not in _VIEWS:
            depth, work_count = depth + 1, work_count + 1
        depths[each.integer(_ID)] = depth
    return max(depths.values(), default=0) == work_count


def _elements(shape: Message) -> int:
    """But for a tuple's last row of bytes: that is a workspace, and hosts may differ in what autotuning gave it."""
    parts = list(shape.messages(_TUPLE_SHAPES))
    if parts and parts[-1].integer(_ELEMENT_TYPE) in _BYTE_TYPES and len(parts[-1].integers(_DIMENSIONS)) == 1:
        parts.pop()
    return math.prod(shape.integers(_DIMENSIONS)) + sum(map(_elements, parts))
