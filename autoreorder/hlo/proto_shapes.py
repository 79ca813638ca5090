"""Shapes to and from serialized `ShapeProto`s."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from autoreorder.hlo.proto_schema import ELEMENT_TYPES, MESSAGES
from autoreorder.hlo.shapes import Shape, parse_shape
from autoreorder.hlo.syntax import integers

_UNBOUNDED = -(1 << 63)


@lru_cache(maxsize=1 << 14)
def decode_shape(data: bytes) -> Shape:
    """Raises ValueError or DecodeError."""
    return parse_shape(_spelled(MESSAGES["Shape"].FromString(data)))


def _spelled(shape: Any) -> str:
    if not 0 < shape.element_type < len(ELEMENT_TYPES):
        raise ValueError(f"unknown element type number {shape.element_type}")
    element_type = ELEMENT_TYPES[shape.element_type]
    if element_type == "tuple":
        return f"({', '.join(map(_spelled, shape.tuple_shapes))})"
    if element_type == "buffer" and shape.tuple_shapes:
        return f"b({_spelled(shape.tuple_shapes[0])})"
    dynamic = {axis for axis, is_dynamic in enumerate(shape.is_dynamic_dimension) if is_dynamic}
    sizes = (
        "?" if size == _UNBOUNDED else "<=" * (axis in dynamic) + str(size)
        for axis, size in enumerate(shape.dimensions)
    )
    layout = shape.layout
    tiles = "".join(f"({','.join(map(str, tile.dimensions))})" for tile in layout.tiles)
    details = f"T{tiles}" if tiles else ""
    details += f"E({layout.element_size_in_bits})" if layout.element_size_in_bits else ""
    details += f"S({layout.memory_space})" if layout.memory_space else ""
    spelled_layout = ",".join(map(str, layout.minor_to_major)) + (f":{details}" if details else "")
    return f"{element_type}[{','.join(sizes)}]" + (f"{{{spelled_layout}}}" if spelled_layout else "")


def encode_shape(shape: Shape) -> bytes:
    message = MESSAGES["Shape"]()
    _fill(message, shape)
    return bytes(message.SerializeToString())


def _fill(message: Any, shape: Shape) -> None:
    if shape.text.startswith("b("):
        message.element_type = ELEMENT_TYPES.index("buffer")
        _fill(message.tuple_shapes.add(), parse_shape(shape.text[2:-1]))
        return
    message.element_type = ELEMENT_TYPES.index(shape.element_type)
    for element in shape.elements:
        _fill(message.tuple_shapes.add(), element)
    if shape.element_type in ("tuple", "token", "opaque"):
        return
    sizes, _, layout = shape.text.partition("[")[2].partition("]")
    for spelled, size in zip(sizes.split(","), shape.dimensions, strict=False):
        message.dimensions.append(_UNBOUNDED if "?" in spelled else size)
        message.is_dynamic_dimension.append("?" in spelled or "<=" in spelled)
    if not layout and shape.dimensions:
        return
    order, _, details = layout.partition(":")
    message.layout.SetInParent()
    message.layout.minor_to_major.extend(integers(order))
    for letter, arguments in re.findall(r"([TES])((?:\([^)]*\))+)", details):
        if letter == "T":
            for tile in arguments.split(")")[:-1]:
                message.layout.tiles.add(dimensions=integers(tile))
        else:
            setattr(message.layout, "element_size_in_bits" if letter == "E" else "memory_space", integers(arguments)[0])
