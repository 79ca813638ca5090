"""Reads an `HloModuleProto`, bare or inside an `HloProto`, into the same model as text."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from sys import intern
from typing import Any

from autoreorder.errors import InputError
from autoreorder.hlo.limits import MAX_INSTRUCTIONS
from autoreorder.hlo.module import Computation, Deferred, Instruction, Module, collector_paused
from autoreorder.hlo.opcodes import CALLERS
from autoreorder.hlo.proto_attributes import aliasing, attributes_of, string_map
from autoreorder.hlo.proto_schema import LOCAL_ID_BITS, MESSAGES
from autoreorder.hlo.proto_shapes import decode_shape
from autoreorder.hlo.shapes import Shape
from autoreorder.hlo.syntax import NAME, format_attributes, quote
from autoreorder.hlo.validation import validate
from autoreorder.protobuf import DecodeError

_LOCAL_ID = (1 << LOCAL_ID_BITS) - 1
_IS_NAME = re.compile(NAME).fullmatch
_ARE_NAMES = re.compile(rf"{NAME}(?: {NAME})*+").fullmatch
_CALLEE_KEYS = {
    "while": ("condition", "body"),
    "select-and-scatter": ("select", "scatter"),
    **dict.fromkeys(("fusion", "async-start", "async-update", "async-done"), ("calls",)),
}


@dataclass(frozen=True)
class ProtoOrigin:
    """Plain data, so that a module can be sent to another process."""

    data: bytes  # the HloModuleProto
    is_wrapped: bool  # in an HloProto
    computations: dict[str, Computation]  # as they were read, to tell what a rewrite changed
    caller_ids: dict[tuple[int, int], int]  # by origin: see `opcodes.caller_order`


def parse_proto(data: bytes, source: str = "<proto>") -> Module:
    with collector_paused():
        return _parse(data, source)


def _parse(data: bytes, source: str) -> Module:
    inner = _wrapped_module(data)
    message = _decode(inner or data, source)
    if sum(len(each.instructions) for each in message.computations) > MAX_INSTRUCTIONS:
        raise InputError(f"{source}: more instructions than the limit of {MAX_INSTRUCTIONS:,}")
    reader = _Reader(inner or data, message, source)
    computations = reader.computations()
    if len(reader.names) != len(message.computations) or len(computations) != len(message.computations):
        raise InputError(f"{source}: two computations have the same name or id")
    entry_name = reader.names.get(message.entry_computation_id, message.entry_computation_name)
    if entry_name not in computations:
        raise InputError(f"{source}: there is no entry computation: the proto is truncated or damaged")
    origin = ProtoOrigin(inner or data, bool(inner), computations, reader.caller_ids)
    tables = _tables(message.stack_frame_index)
    return validate(
        Module(message.name, source, computations, entry_name, _header(message), None, tables, origin=origin)
    )


def decode_module(data: bytes, source: str) -> Any:
    """The `HloModuleProto` message alone, which takes a small part of the time of `parse_proto`."""
    return _decode(_wrapped_module(data) or data, source)


def _decode(data: bytes, source: str) -> Any:
    try:
        message = MESSAGES["Module"].FromString(data)
    except DecodeError:
        message = None
    if message is None or not message.computations:
        raise InputError(f"{source}: not an HloModuleProto or an HloProto, or a truncated or damaged one")
    return message


def _wrapped_module(data: bytes) -> bytes:
    """Field 1 of an HloProto is the module. That of a bare module is its name, which does not parse as one."""
    try:
        inner = bytes(MESSAGES["HloProto"].FromString(data).hlo_module)
        return inner if MESSAGES["Module"].FromString(inner).computations else b""
    except DecodeError:
        return b""


class _Reader:
    """Deferred bodies keep it. It is pickled as its bytes."""

    def __init__(self, data: bytes, message: Any, source: str) -> None:
        self.data, self.message, self.source = data, message, source
        self.payloads, self.caller_ids = list(message.payloads), dict[tuple[int, int], int]()
        self.names = {each.id: each.name for each in message.computations}
        self.sequences = {entry.key: entry.value.instruction_ids for entry in message.schedule.sequences}

    def __reduce__(self) -> tuple[object, ...]:
        return _reader_of, (self.data, self.source)

    def computations(self) -> dict[str, Computation]:
        """A body whose message is that of an earlier one, but for names and metadata, is not parsed."""
        found: dict[str, Computation] = {}
        prototypes: dict[object, tuple[Computation, list[int], int]] = {}  # with the places of its order and its root
        for place, data in enumerate(MESSAGES["BareModule"].FromString(self.data).computations):
            own = self.message.computations[place]
            bare, names, callee_ids = _without_names(data)
            called = [self.names.get(each, "") for each in callee_ids]
            order = tuple([each & _LOCAL_ID for each in self.sequences[own.id]]) if own.id in self.sequences else None
            key = bare, order, *[found[name].prototype if name in found else None for name in called]
            is_sound = len(set(names)) == len(names) and _ARE_NAMES(joined := " ".join(names))
            if key in prototypes and is_sound and joined.count(" ") == len(names) - 1:
                prototype, places, root = prototypes[key]
                found[own.name] = Deferred.like(
                    prototype, partial(self.instructions, place), name=own.name, root_name=names[root], called=called,
                    names=[names[at] for at in places],
                )  # fmt: skip
                continue
            read = found[own.name] = self.computation(place)
            if read.called == called:  # else its schedule or a loop lists them in another order
                at = {name: at for at, name in enumerate(names)}
                prototypes[key] = read, [at[name] for name in read.names], at[read.root_name]
        return found

    def instructions(self, place: int) -> tuple[Instruction, ...]:
        return self.computation(place).instructions

    def computation(self, place: int) -> Computation:
        message = self.message.computations[place]
        listed = [(each.name, each) for each in message.instructions]
        names = {each.id & _LOCAL_ID: name for name, each in listed}
        found = {}
        for index, (name, each) in enumerate(listed):
            try:
                found[name] = self.instruction(each, name, names, (place, index))
            except (ValueError, DecodeError) as error:
                raise InputError(f"{self.source}: {each.name!r} in {message.name}: {error}") from None
        try:
            if not len(found) == len(names) == len(message.instructions):
                raise ValueError("two instructions have the same name or id")
            (root_name,) = _named([message.root_id], names, "the root")
            order = _named(self.sequences[message.id], names, "scheduled") if message.id in self.sequences else found
            if len(order) != len(found) or len(set(order)) != len(found):
                raise ValueError("the schedule does not list each instruction once")
        except ValueError as error:
            raise InputError(f"{self.source}: computation {message.name}: {error}") from None
        return Computation(message.name, tuple(found[name] for name in order), root_name)

    def instruction(self, message: Any, name: str, names: dict[int, str], origin: tuple[int, int]) -> Instruction:
        opcode, shape = intern(message.opcode), decode_shape(message.shape)
        if not (_IS_NAME(name) and _IS_NAME(opcode)):
            raise ValueError(f"its name or its opcode {opcode!r} is not a word")
        instruction = Instruction(name, opcode, shape, _named(message.operand_ids, names, "operand"), origin=origin)
        attributes = attributes_of(message, self.payloads)
        if opcode == "parameter":
            instruction.literal = str(message.parameter_number)
        elif opcode == "constant":
            instruction.literal = _literal(message.literal, shape)
        if message.called_computation_ids:
            instruction.called = self.callees(opcode, message.called_computation_ids)
            attributes |= _callee_attributes(opcode, instruction.called)
            if opcode in CALLERS:
                self.caller_ids[origin] = message.id
        if message.control_predecessor_ids:
            instruction.control_predecessors = _named(message.control_predecessor_ids, names, "control predecessor")
        instruction.attribute_text = format_attributes(attributes)
        return instruction

    def callees(self, opcode: str, ids: Sequence[int]) -> tuple[str, ...]:
        if not all(each in self.names for each in ids):
            raise ValueError("it calls a computation that is undefined")
        called = tuple(self.names[each] for each in ids)
        return called[::-1] if opcode == "while" else called  # a proto lists the body first


def _reader_of(data: bytes, source: str) -> _Reader:
    return _Reader(data, _decode(data, source), source)


def _without_names(data: bytes) -> tuple[bytes, list[str], list[int]]:
    """A computation's message without its names, metadata and callees; its instructions' names; the callees' ids."""
    message, names, callees = MESSAGES["BareComputation"].FromString(data), [], []
    for each in message.instructions:
        names.append(each.name)
        each.name, each.metadata, each.original_value = "", b"", b""
        if called := each.called_computation_ids:
            callees += called
            called[:] = [0] * len(called)
    message.name, message.program_shape, message.id = b"", b"", 0
    return message.SerializeToString(), names, callees


def _named(ids: Iterable[int], names: dict[int, str], role: str) -> tuple[str, ...]:
    try:
        return tuple([names[each & _LOCAL_ID] for each in ids])
    except KeyError as error:
        raise ValueError(f"{role} instruction {error} is undefined") from None


def _callee_attributes(opcode: str, called: tuple[str, ...]) -> dict[str, str]:
    references = [f"%{name}" for name in called]
    if opcode in ("conditional", "custom-call"):
        key = "branch_computations" if opcode == "conditional" else "called_computations"
        return {key: f"{{{', '.join(references)}}}"}
    return dict(zip(_CALLEE_KEYS.get(opcode, ("to_apply",)), references, strict=False))


def _literal(data: bytes, shape: Shape) -> str:
    """A whole number or truth value as text spells it. Any other constant needs only to be told from its like."""
    if not shape.dimensions:
        for _, values in MESSAGES["Literal"].FromString(data).ListFields():
            return str(values[0]).lower()
    return f"crc32:{zlib.crc32(data):08x}"


def _header(message: Any) -> dict[str, str]:
    grid = message.device_assignment
    attributes = {
        "is_scheduled": "true" if message.HasField("schedule") else "",
        "input_output_alias": aliasing(message.input_output_alias.entries)
        if message.input_output_alias.entries
        else "",
        "replica_count": str(grid.replica_count) if grid.replica_count > 1 else "",
        "num_partitions": str(grid.computation_count) if grid.computation_count > 1 else "",
        "frontend_attributes": string_map(message.frontend_attributes),
        "device_type": quote(message.device_type) if message.device_type else "",
    }
    return {key: value for key, value in attributes.items() if value}


def _tables(index: Any) -> str:
    if not index.stack_frames:
        return ""
    keys = ("file_name_id", "function_name_id", "line", "end_line", "column", "end_column")
    tables = {
        "FileNames": map(quote, index.file_names),
        "FunctionNames": map(quote, index.function_names),
        "FileLocations": (
            "{" + " ".join(f"{k}={getattr(each, k)}" for k in keys) + "}" for each in index.file_locations
        ),
        # Text prints a parent's id one too high.
        "StackFrames": (
            f"{{file_location_id={each.file_location_id} parent_frame_id={each.parent_frame_id + 1}}}"
            for each in index.stack_frames
        ),
    }
    return "".join(
        f"\n\n{title}" + "".join(f"\n{number} {row}" for number, row in enumerate(rows, 1))
        for title, rows in tables.items()
    )
