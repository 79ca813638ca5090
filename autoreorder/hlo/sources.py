"""The line of the user's program that an instruction came from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.syntax import STRING, unquote

_METADATA = re.compile(rf'(?<!\w)metadata=\{{((?:[^"{{}}]++|{STRING})*+)')
_USUAL_NAME = re.compile(r' metadata=\{op_name="([^"\\]*+)"')
_FIELD = re.compile(rf"(?<!\w)(\w++)=({STRING}|\d{{1,18}})")
# Libraries that models are written with. Any other installed package, such as MaxText, may be the model itself.
_LIBRARIES = "absl|einops|equinox|flax|haiku|jax|optax|transformer_engine"
# Installed, or run from a checkout, as `/opt/flax/flax/` in NVIDIA's containers.
_FRAMEWORK = re.compile(rf"^<frozen |\b(?:site|dist)-packages[/\\](?:{_LIBRARIES})[/\\]|/({_LIBRARIES})/\1/")
_MOST_FRAMES = 100  # JAX's own default for `jax_traceback_in_locations_limit`


class Frame(NamedTuple):
    line: str = ""  # `file:line`
    function: str = ""


class Sources:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._stacks: dict[int, tuple[Frame, ...]] = {}
        self._chosen: dict[tuple[int, bool], Frame] = {}

    def of(self, instruction: Instruction) -> tuple[str, str]:
        """`file:line` and the name of the operation. Either is empty where the dump does not say."""
        return self.frame(instruction).line, self.op_name(instruction)

    def op_name(self, instruction: Instruction) -> str:
        if usual := _USUAL_NAME.search(instruction.attribute_text):
            return usual[1]
        return self._metadata(instruction).get("op_name", "")

    def frame(self, instruction: Instruction) -> Frame:
        """Of its stack, the line that the fewest other stacks pass through, and the innermost of several such.

        So neither the launcher is shown, which every stack holds, nor a helper that many layers call. A collective is
        told from other collectives first.
        """
        fields = self._metadata(instruction)
        if fields.get("source_file") and _number(fields, "source_line"):
            return Frame(f"{fields['source_file']}:{fields['source_line']}")
        key = leaf, is_collective = _number(fields, "stack_frame_id"), self._is_collective(instruction)
        if key not in self._chosen:
            peers = self._collectives_through if is_collective else self._stacks_through
            self._chosen[key] = min(
                self._stack(leaf), key=lambda each: (peers[each.line], self._stacks_through[each.line]), default=Frame()
            )
        return self._chosen[key]

    @cached_property
    def has_lines(self) -> bool:
        return any(self.frame(each).line for each in self._instructions() if _may_have_line(each))

    def _instructions(self) -> Iterable[Instruction]:
        return (each for computation in opcodes.sequences(self._module) for each in computation.instructions)

    def _is_collective(self, instruction: Instruction) -> bool:
        return opcodes.kind(self._module, instruction) in opcodes.COMMUNICATING

    def _metadata(self, instruction: Instruction) -> dict[str, str]:
        """A wrapper or a fusion that XLA made has none but that of the work inside it."""
        fields = _own_metadata(instruction)
        if "op_name" in fields or _may_have_line(instruction) or instruction.opcode not in ("async-start", "fusion"):
            return fields
        inside = map(self._metadata, reversed(self._module.callees(instruction)[0].instructions))
        return next((each for each in inside if each.keys() - {"scheduling_name"}), fields)

    @cached_property
    def _stacks_through(self) -> Counter[str]:
        return self._lines_of(self._parents.keys() - self._parents.values())

    @cached_property
    def _collectives_through(self) -> Counter[str]:
        collectives = filter(self._is_collective, self._instructions())
        return self._lines_of(_number(self._metadata(each), "stack_frame_id") for each in collectives)

    def _lines_of(self, leaves: Iterable[int]) -> Counter[str]:
        """How many different stacks hold each line."""
        return Counter(line for stack in set(map(self._stack, leaves)) for line in {frame.line for frame in stack})

    def _stack(self, leaf: int) -> tuple[Frame, ...]:
        """From the innermost frame outwards, and without those of frameworks, unless it has no others."""
        if leaf not in self._stacks:
            numbers = [leaf] if leaf in self._parents else []
            while numbers and self._parents[numbers[-1]] in self._parents and len(numbers) < _MOST_FRAMES:
                numbers.append(self._parents[numbers[-1]])
            frames = [frame for number in numbers if (frame := self._frames[number]).line]
            self._stacks[leaf] = tuple([each for each in frames if not _FRAMEWORK.search(each.line)] or frames)
        return self._stacks[leaf]

    @cached_property
    def _parents(self) -> dict[int, int]:
        stated = {number: _number(_fields(row), "parent_frame_id") for number, row in self._table("StackFrames")}
        # XLA prints parents one too high, so that an outermost frame's reads 1.
        return {number: parent - stated.get(1, 0) for number, parent in stated.items()}

    @cached_property
    def _frames(self) -> dict[int, Frame]:
        files, functions = ({n: unquote(row) for n, row in self._table(t)} for t in ("FileNames", "FunctionNames"))
        locations = {}
        for number, row in self._table("FileLocations"):
            fields = _fields(row)
            if (file := files.get(_number(fields, "file_name_id"))) and _number(fields, "line"):
                function = _innermost(functions.get(_number(fields, "function_name_id"), ""))
                locations[number] = Frame(f"{file}:{fields['line']}", function)
        return {
            number: locations.get(_number(_fields(row), "file_location_id"), Frame())
            for number, row in self._table("StackFrames")
        }

    def _table(self, title: str) -> Iterable[tuple[int, str]]:
        current = ""
        for line in self._module.tables.split("\n"):
            if not (row := re.match(r"\s*+(\d{1,18})\s++(.*)", line)):
                current = line.strip() or current
            elif current == title:
                yield int(row[1]), row[2].strip()


def _innermost(function: str) -> str:
    """`build.<locals>.Layer.__call__` as `Layer.__call__`. A lambda goes by the function around it."""
    return next((part for part in reversed(function.split(".<locals>.")) if not part.startswith("<")), "")


def _may_have_line(instruction: Instruction) -> bool:
    return "stack_frame_id=" in instruction.attribute_text or "source_file=" in instruction.attribute_text


def _own_metadata(instruction: Instruction) -> dict[str, str]:
    at = instruction.attribute_text.find(" metadata={")
    found = _METADATA.search(instruction.attribute_text, max(at, 0))
    return _fields(found[1]) if found else {}


def _fields(text: str) -> dict[str, str]:
    return {key: unquote(value) for key, value in _FIELD.findall(text)}


def _number(fields: dict[str, str], key: str) -> int:
    return int(fields[key]) if re.fullmatch(r"[0-9]{1,18}", fields.get(key, "")) else 0
