"""The line of the user's program that an instruction came from."""

from __future__ import annotations

import re
from functools import cached_property

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.syntax import STRING, unquote

_METADATA = re.compile(rf'(?<!\w)metadata=\{{((?:[^"{{}}]++|{STRING})*+)')
_FIELD = re.compile(rf"(?<!\w)(\w++)=({STRING}|\d{{1,18}})")
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_MOST_FRAMES = 64


class Sources:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._lines: dict[int, str] = {}

    def of(self, instruction: Instruction) -> tuple[str, str]:
        """`file:line` and JAX's name for the operation. Either is empty where the dump does not say."""
        fields = _metadata(instruction) or _metadata(opcodes.wrapped(self._module, instruction))
        if "source_file" in fields:
            line = f"{fields['source_file']}:{fields.get('source_line', 0)}"
        else:
            frame = _number(fields, "stack_frame_id")
            if frame not in self._lines:
                self._lines[frame] = self._line_of(frame)
            line = self._lines[frame]
        return line, fields.get("op_name", "")

    def _line_of(self, frame: int) -> str:
        """The innermost frame that is not in an installed library, else the innermost."""
        frames, lines = self._tables.get("StackFrames", {}), list[str]()
        # XLA prints parents one too high, so that an outermost frame's reads 1.
        shift = _number(_fields(frames.get(1, "")), "parent_frame_id")
        while frame in frames and len(lines) < _MOST_FRAMES:
            fields = _fields(frames[frame])
            location = _fields(self._tables.get("FileLocations", {}).get(_number(fields, "file_location_id"), ""))
            name = unquote(self._tables.get("FileNames", {}).get(_number(location, "file_name_id"), ""))
            lines.append(name and f"{name}:{_number(location, 'line')}")
            if name and not _LIBRARY.search(name):
                return lines[-1]
            frame = _number(fields, "parent_frame_id") - shift
        return lines[0] if lines else ""

    @cached_property
    def _tables(self) -> dict[str, dict[int, str]]:
        tables: dict[str, dict[int, str]] = {}
        rows: dict[int, str] = {}
        for line in self._module.tables.split("\n"):
            if row := re.match(r"\s*+(\d{1,18})\s++(.*)", line):
                rows[int(row[1])] = row[2].strip()
            elif line.strip():
                rows = tables.setdefault(line.strip(), {})
        return tables


def _metadata(instruction: Instruction) -> dict[str, str]:
    at = instruction.attribute_text.find(" metadata={")
    found = _METADATA.search(instruction.attribute_text, max(at, 0))
    return _fields(found[1]) if found else {}


def _fields(text: str) -> dict[str, str]:
    return {key: unquote(value) for key, value in _FIELD.findall(text)}


def _number(fields: dict[str, str], key: str) -> int:
    return int(fields[key]) if re.fullmatch(r"[0-9]{1,18}", fields.get(key, "")) else 0
