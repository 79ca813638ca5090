"""Message classes built from a partial schema, so that no generated code has to match the protobuf runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

__all__ = ["DecodeError", "message_classes"]

_Field = descriptor_pb2.FieldDescriptorProto
_FIELD = re.compile(r"\s*(repeated\s+)?(\w+)\s+(\w+)\s*=\s*(\d+)\s*")
_PACKAGE = "partial"


def message_classes(schema: Mapping[str, str]) -> dict[str, Any]:
    """A class for each message of a schema such as `{"Cost": "string name = 1; repeated Part parts = 2"}`.

    A field's type is a protobuf scalar type or another message of the schema. Spell an enum as `int32`, and a map as
    a repeated message with the fields `key = 1` and `value = 2`. Fields that the schema leaves out survive parsing and
    serialization. Every singular field has `HasField`, and repeated numbers are written packed.
    """
    file = descriptor_pb2.FileDescriptorProto(name="partial.proto", package=_PACKAGE, syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for declaration in filter(str.strip, fields.split(";")):
            _add_field(message, declaration, schema)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}")) for name in schema}


def _add_field(message: descriptor_pb2.DescriptorProto, declaration: str, schema: Mapping[str, str]) -> None:
    match = _FIELD.fullmatch(declaration)
    if not match:
        raise ValueError(f"not a field declaration: {declaration.strip()}")
    repeated, type_name, name, number = match.groups()
    field = message.field.add(name=name, number=int(number))
    field.label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    if type_name in schema:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{type_name}"
        return
    field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    if not repeated:  # proto3's `optional`: a zero that was written (as in a oneof) is written again
        field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"_{name}")
