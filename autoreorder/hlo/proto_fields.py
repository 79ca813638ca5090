"""Stores what a rewrite changed in an instruction's attributes in the fields of its `HloInstructionProto`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from autoreorder.hlo.module import Instruction, parse_aliasing
from autoreorder.hlo.proto_attributes import attributes_of
from autoreorder.hlo.proto_schema import API_VERSIONS, MESSAGES, SCHEDULE_HINTS
from autoreorder.hlo.syntax import integers, parse_attributes, unquote
from autoreorder.hlo.text_reader import CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE

_REFERENCES = frozenset({*CALLEE_ATTRIBUTES, CONTROL_ATTRIBUTE})  # these are written from the instruction's fields


def store_attributes(target: Any, instruction: Instruction, payloads: Sequence[bytes]) -> None:
    """An attribute that differs and cannot be stored is a fault in a rewrite, and is never dropped in silence."""
    had, wanted = attributes_of(target, payloads), instruction.attributes
    for key in sorted((had.keys() | wanted.keys()) - _REFERENCES):
        if had.get(key) == wanted.get(key):
            continue
        if key not in _STORES:
            raise NotImplementedError(f"{instruction.name}: a changed {key} cannot be written to a proto")
        target.ClearField(key)
        if key == "backend_config":
            target.ClearField("backend_config_payload")  # other instructions may share the payload
        if key in wanted:
            _STORES[key](target, key, instruction)
    if instruction.opcode == "custom-call" and not instruction.origin and "api_version" not in wanted:
        target.api_version = API_VERSIONS.index("API_VERSION_ORIGINAL")  # the default of text is not that of a proto


def store_literal(target: Any, constant: Instruction) -> None:
    """A rewrite makes whole numbers only. Any other constant is a copy, and has its origin."""
    literal = MESSAGES["Literal"]()
    getattr(literal, f"{constant.shape.element_type}s").append(int(constant.literal))
    target.literal = MESSAGES["LiteralShape"](shape=target.shape).SerializeToString() + literal.SerializeToString()


_Store = Callable[[Any, str, Instruction], None]


def _single(convert: Callable[[str], object]) -> _Store:
    return lambda target, key, instruction: setattr(target, key, convert(instruction.attribute(key)))


def _numbers(target: Any, key: str, instruction: Instruction) -> None:
    getattr(target, key).extend(integers(instruction.attribute(key)))


def _slices(target: Any, key: str, instruction: Instruction) -> None:
    for start, limit, stride in re.findall(r"\[(\d+):(\d+)(?::(\d+))?\]", instruction.attribute(key)):
        target.slice.add(start=int(start), limit=int(limit), stride=int(stride or 1))


def _padding(target: Any, key: str, instruction: Instruction) -> None:
    for side in instruction.attribute(key).split("x"):
        target.padding.dimensions.add(**dict(zip(("low", "high", "interior"), map(int, side.split("_")), strict=False)))


def _frontend_attributes(target: Any, _: str, instruction: Instruction) -> None:
    for key, value in instruction.frontend_attributes.items():
        target.frontend_attributes.entries.add(key=key, value=value)


def _metadata(target: Any, _: str, instruction: Instruction) -> None:
    fields = target.metadata.DESCRIPTOR.fields_by_name
    for key, value in parse_attributes(instruction.attribute("metadata")[1:-1]).items():
        if key in fields:
            setattr(target.metadata, key, unquote(value) if value.startswith('"') else int(value))


def _aliasing(target: Any, key: str, instruction: Instruction) -> None:
    for result, (number, index) in parse_aliasing(instruction.attribute(key)).items():
        target.output_to_operand_aliasing.add(output_index=result, number=number, index=index)


# The attributes that a rewrite may give or change. Each is stored in the field of its name.
_STORES: dict[str, _Store] = {
    **dict.fromkeys(("async_execution_thread", "custom_call_target", "direction", "kind"), _single(str)),
    **dict.fromkeys(("channel_id", "index"), _single(int)),
    **dict.fromkeys(("dimensions", "dynamic_slice_sizes"), _numbers),
    "api_version": _single(API_VERSIONS.index),
    "backend_config": _single(str.encode),
    "custom_call_has_side_effect": _single("true".__eq__),
    "frontend_attributes": _frontend_attributes,
    "metadata": _metadata,
    "output_to_operand_aliasing": _aliasing,
    "padding": _padding,
    "schedule": _single(SCHEDULE_HINTS.index),
    "slice": _slices,
}
