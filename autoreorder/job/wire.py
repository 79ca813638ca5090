"""Reads protobuf's wire format, since the job's Python may have any release of protobuf, or none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # in bytes, by wire type


def entries(data: bytes | memoryview) -> Iterator[tuple[int, Any]]:
    """Each field's number and value, which is a whole number or a view of its bytes."""
    view, at = memoryview(data), 0
    while at < len(view):
        tag, at = _varint(view, at)
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            value, at = _varint(view, at)
            yield number, value
            continue
        size, at = _varint(view, at) if kind == _LENGTH_DELIMITED else (_FIXED_SIZES[kind], at)
        yield number, view[at : at + size]
        at += size


class Message:
    """Fields by number. One that is absent reads as protobuf's default."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.values: dict[int, list[Any]] = defaultdict(list)
        for number, value in entries(data):
            self.values[number].append(value)

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def integers(self, number: int) -> list[int]:
        """Packed or not."""
        found = self.values[number]
        return [each for value in found for each in ([value] if isinstance(value, int) else _unpacked(value))]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def texts(self, number: int) -> list[str]:
        return [str(each, "utf-8", "replace") for each in self.values[number]]

    def message(self, number: int) -> Message:
        return Message(b"".join(self.values[number]))

    def messages(self, number: int) -> Iterator[Message]:
        return map(Message, self.values[number])


def _unpacked(view: memoryview) -> Iterator[int]:
    at = 0
    while at < len(view):
        value, at = _varint(view, at)
        yield value


def _varint(view: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte, at = view[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
