"""Shapes: arrays, and tuples of shapes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from autoreorder.hlo.limits import MAX_ARRAY_BYTES, MAX_BRACKET_DEPTH, MAX_RANK

Index = tuple[int, ...]  # a path through nested tuples

_HOST_MEMORY_SPACES = (5, 6)  # pinned and unpinned
_TOKEN = re.compile(r"\s*(?:/\*.*?\*/|([a-z]\w*)\[([^\]]*)\](\{[^}]*\})?|([(),]|b\())\s*")
_DIMENSION = re.compile(r"\s*+(?:<=)?\s*+([0-9]{1,19}|\?)\s*+")
_UNNUMBERED_BITS = {"pred": 8, "token": 0, "opaque": 0}


@dataclass(frozen=True, slots=True)
class Shape:
    """A dynamic dimension counts as its bound. A tuple has the element type `tuple`."""

    text: str  # as HLO spells it, without comments
    element_type: str
    dimensions: tuple[int, ...] = ()
    elements: tuple[Shape, ...] = ()
    size_bytes: int = 0  # of a tuple: of all its arrays
    on_host: bool = False  # of a tuple: whether any of its arrays is
    is_tuple: bool = field(init=False, repr=False, compare=False)  # every pass asks, so it is no property

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_tuple", self.element_type == "tuple")

    @property
    def element_count(self) -> int:
        return math.prod(self.dimensions)

    def at(self, index: Index) -> Shape:
        shape = self
        for step in index:
            shape = shape.elements[step]
        return shape

    def leaves(self, prefix: Index = ()) -> Iterator[tuple[Index, Shape]]:
        if not self.is_tuple:
            yield prefix, self
        for step, element in enumerate(self.elements):
            yield from element.leaves((*prefix, step))


def tuple_of(*elements: Shape) -> Shape:
    return Shape(
        f"({', '.join(element.text for element in elements)})",
        "tuple",
        elements=elements,
        size_bytes=sum(element.size_bytes for element in elements),
        on_host=any(element.on_host for element in elements),
    )


@lru_cache(maxsize=1 << 14)
def parse_shape(text: str) -> Shape:
    """Raises ValueError if the text is not a shape."""
    levels: list[list[Shape]] = [[]]
    openers = []
    at = 0
    while at < len(text) and (token := _TOKEN.match(text, at)):
        at = token.end()
        if token[1]:
            levels[-1].append(_array(token[1], token[2], token[3] or ""))
        elif token[4] in ("(", "b("):
            openers.append(token[4])
            levels.append([])
            if len(levels) > MAX_BRACKET_DEPTH:
                raise ValueError(f"a shape nests more than {MAX_BRACKET_DEPTH} tuples")
        elif token[4] == ")":
            if len(levels) == 1:
                raise ValueError(f"not a shape: {text[:80]}")
            elements = levels.pop()
            levels[-1].append(tuple_of(*elements) if openers.pop() == "(" else _buffer(elements))
    if at < len(text) or len(levels) != 1 or len(levels[0]) != 1:
        raise ValueError(f"not a shape: {text[:80]}")
    return levels[0][0]


def _buffer(elements: list[Shape]) -> Shape:
    """`b(f32[8])` is an array that is pinned to its place."""
    if len(elements) != 1 or elements[0].is_tuple:
        raise ValueError("a buffer shape b(...) holds one array")
    return replace(elements[0], text=f"b({elements[0].text})")


@lru_cache(maxsize=1 << 14)
def _array(element_type: str, sizes: str, layout: str) -> Shape:
    text = f"{element_type}[{sizes}]{layout}"
    matches = [_DIMENSION.fullmatch(size) for size in sizes.split(",")] if sizes.strip() else []
    dimensions = tuple(1 if match[1] == "?" else int(match[1]) for match in matches if match)
    if len(dimensions) != len(matches):
        raise ValueError(f"the dimensions of {text[:80]} are not whole numbers")
    if len(dimensions) > MAX_RANK:
        raise ValueError(f"{text[:80]} has more dimensions than the limit of {MAX_RANK}")
    stated_bits = re.search(r"E\((\d+)\)", layout)
    bits = int(stated_bits[1]) if stated_bits else element_bits(element_type)
    size_bytes = -(-_padded_count(dimensions, layout) * bits // 8)
    if size_bytes > MAX_ARRAY_BYTES or math.prod(filter(None, dimensions)) > 8 * MAX_ARRAY_BYTES:
        raise ValueError(f"{text[:80]} is larger than the limit of {MAX_ARRAY_BYTES:,} bytes for one array")
    space = re.search(r"S\((\d+)\)", layout)
    return Shape(text, element_type, dimensions, (), size_bytes, bool(space and int(space[1]) in _HOST_MEMORY_SPACES))


def element_bits(element_type: str) -> int:
    """The first number in a type's name is its width: `bf16`, `f8e4m3fn`, `c64`, `s4`."""
    if element_type in _UNNUMBERED_BITS:
        return _UNNUMBERED_BITS[element_type]
    width = re.match(r"(?:[sufc]|bf)(\d{1,3})", element_type)
    if not width:
        raise ValueError(f"unknown element type {element_type}")
    return int(width[1])


def _padded_count(dimensions: tuple[int, ...], layout: str) -> int:
    """A tiled layout rounds the most minor dimensions up to whole tiles."""
    tiled = re.match(r"\{([\d,]*):.*?T\(([\d,]+)\)", layout)
    if not tiled:
        return math.prod(dimensions)
    padded = list(dimensions)
    minor_first = [int(axis) for axis in tiled[1].split(",") if axis]
    for axis, tile in zip(minor_first, reversed(tiled[2].split(",")), strict=False):
        if axis < len(padded) and tile and int(tile):
            padded[axis] += -padded[axis] % int(tile)
    return math.prod(padded)
