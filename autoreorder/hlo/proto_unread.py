"""What a proto says and the reader does not spell as attributes. It still tells two modules apart."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any

from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import parse_shape, tuple_of

_ABOUT_ORIGINS = ("metadata", "sharding")  # they say where an instruction came from, not what it does


class UnreadFields:
    """The fields that our schema lacks, such as an `rng`'s distribution."""

    def __init__(self, module: Module) -> None:
        self._data = module.origin.data

    @cached_property
    def _computations(self) -> Any:
        from autoreorder.hlo.proto_schema import MESSAGES  # a module in text needs no protobuf

        return MESSAGES["Module"].FromString(self._data).computations

    def of(self, instruction: Instruction) -> bytes:
        if instruction.origin is None:
            return b""
        computation, place = instruction.origin
        return _unknown(self._computations[computation].instructions[place])


def _unknown(message: Any) -> bytes:
    rest = type(message)()
    rest.CopyFrom(message)
    inner = b""
    for field, value in message.ListFields():
        rest.ClearField(field.name)
        if field.message_type and field.name not in _ABOUT_ORIGINS:
            inner += b"".join(map(_unknown, [value] if hasattr(value, "ListFields") else value))
    return bytes(rest.SerializeToString()) + inner


def entry_layout(module: Module) -> str:
    """`entry_computation_layout`, as `(arguments)->result` with no comments. Empty if the module states none."""
    if module.origin:
        return _layout_in_proto(module.origin.data)
    stated = module.attributes.get("entry_computation_layout", "")[1:-1]
    try:
        return "->".join(parse_shape(side).text for side in stated.split("->"))
    except ValueError:
        return str(stated)


@cache
def _entry_layout_message() -> Any:
    from autoreorder.protobuf import message_classes

    return message_classes({"EntryLayout": "bytes host_program_shape = 4"})["EntryLayout"]


def _layout_in_proto(data: bytes) -> str:
    from autoreorder.hlo.proto_schema import MESSAGES
    from autoreorder.hlo.proto_shapes import decode_shape

    stated = MESSAGES["ProgramShape"].FromString(_entry_layout_message().FromString(data).host_program_shape)
    if not stated.result:
        return ""
    return f"{tuple_of(*map(decode_shape, stated.parameters)).text}->{decode_shape(stated.result).text}"
