"""The step to tune, as the command line names it: a command, a function in a Python file, or StableHLO."""

from __future__ import annotations

import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autoreorder import files
from autoreorder.compiler.launcher import find_program
from autoreorder.errors import InputError

Knob = str | int | float | bool
MLIR_BYTECODE = b"ML\xefR"
_PLACEHOLDER = re.compile(r"\{([\w-]+)(?:/([1-9]\d{0,8}))?\}")


@dataclass(frozen=True)
class UserProgram:
    folder: str  # in which the tune was asked for, and the program runs
    path: str  # absolute, so that a worker starts the same one
    function: str = ""
    command: tuple[str, ...] = ()  # as it was typed
    stablehlo: bytes = field(default=b"", repr=False)

    @property
    def name(self) -> str:
        """Of a command, its script or module."""
        if self.command:
            named = (each for each in self.command[1:] if re.fullmatch(r"[\w./-]*\w\.\w+", each))
            return os.path.basename(next(named, self.path))
        return ":".join(filter(None, (os.path.basename(self.path), self.function)))


def read_program(words: Sequence[str]) -> UserProgram:
    if not words:
        raise InputError("name the step: FILE.py:FUNCTION, a StableHLO file, or a command after two hyphens")
    if len(words) == 1:
        try:
            return _read_file(words[0])
        except InputError:
            if not shutil.which(words[0]):
                raise
    return UserProgram(os.getcwd(), os.path.abspath(find_program(words[0])), command=tuple(words))


def _read_file(given: str) -> UserProgram:
    path, _, function = given.rpartition(":")
    if given.endswith(".py"):
        raise InputError(f"{given}: name the function that builds the step ({given}:build), or give -- python {given}")
    if path.endswith(".py"):
        files.read_bytes(path)  # for its message, if the file cannot be read
        if not function.isidentifier():
            raise InputError(f"{given}: {function!r} is not the name of a function")
        return UserProgram(os.getcwd(), os.path.abspath(path), function)
    if os.path.isdir(given):
        largest = max(Path(given).glob("*.mlir*"), key=lambda each: each.stat().st_size, default=None)
        raise InputError(f"{given}: a folder; name the step's own file" + (f", such as {largest}" if largest else ""))
    data = files.read_bytes(given)
    if not data.startswith(MLIR_BYTECODE):
        data = files.decode(data, given).encode()
        if b"func.func" not in data:
            raise InputError(
                f"{given}: not StableHLO. JAX writes that to the folder that JAX_DUMP_IR_TO names. HLO that XLA has "
                "dumped is past the flags: give it to `autoreorder optimize` or `sweep`"
            )
    return UserProgram(os.getcwd(), os.path.abspath(given), stablehlo=data)


def placeholders(words: Sequence[str]) -> set[str]:
    return {name.replace("-", "_") for word in words for name, _ in _PLACEHOLDER.findall(word)}


def filled(word: str, values: Mapping[str, str]) -> str:
    """`{gpus/8}` is a quotient. Other braces stay, and so do those in a value."""

    def value_of(found: re.Match[str]) -> str:
        value = values.get(found[1].replace("-", "_"), found[0])
        if not found[2]:
            return value
        return f"{int(value) / int(found[2]):.12g}" if value.isdecimal() else found[0]

    return _PLACEHOLDER.sub(value_of, word)


def knob_value(word: str) -> Knob:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with suppress(ValueError):
        return int(word)
    with suppress(ValueError):
        if math.isfinite(float(word)):
            return float(word)
    return word
