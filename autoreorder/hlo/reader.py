"""Opens whatever a user points at: a file, a dump folder, standard input, bytes, text or a compiled function."""

from __future__ import annotations

import io
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo import wrong_files
from autoreorder.hlo.archives import Archive, find_archives, refuse_packed
from autoreorder.hlo.dump_folder import (
    DUMP_ADVICE,
    final_module_beside,
    pick_module,
    stated_temporary_bytes,
    with_archived_flags,
    with_flags_beside,
)
from autoreorder.hlo.module import Module
from autoreorder.hlo.text_reader import find_header, parse_module

# Every computation begins with one of these opcodes. In a proto each follows its tag and its length.
_HAS_MARKS = files.expecting("an HLO module", " parameter(", " constant(", "\x12\x09parameter", "\x12\x08constant")
_MAX_PREFIX_LENGTH = 300
_SAMPLE_LENGTH = 1 << 20  # spans the header line of a large module


class Compiled(Protocol):
    """What `jax.jit(f).lower(...).compile()` returns."""

    def as_text(self) -> str | None: ...


Source = files.PathLike | bytes | Compiled


def read_module(source: Source) -> Module:
    """A string is HLO text if it has several lines or begins with `HloModule`, and otherwise a path."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _checked(_parse(files.read_stream(io.BytesIO(source), "<bytes>", _check_head), "<bytes>"))
    if isinstance(source, str) and ("\n" in source or source.lstrip().startswith("HloModule ")):
        return _checked(_parse_text(files.plain_text(source.lstrip("\ufeff"), "<text>"), "<text>"))
    if not isinstance(source, str | os.PathLike):
        module = _parse_text(_compiled_text(source), "<compiled>")
        memory = source.memory_analysis() if hasattr(source, "memory_analysis") and module.is_scheduled else None
        is_for_gpu = "fingerprint_before_lhs" in module.attributes.get("frontend_attributes", "")
        stated = memory.temp_size_in_bytes if memory and is_for_gpu else None
        return _checked(replace(module, stated_temporary_bytes=stated))
    if archives := find_archives(source):
        return read_archived_module(archives[0])
    notes = []
    if os.fspath(source) != "-" and os.path.isdir(source):
        source, note = pick_module(Path(source))
        notes.append(note)
    module = _parse(files.read_bytes(source, _check_head), files.display_name(source))
    module = with_flags_beside(module, Path(source))
    return _checked(replace(module, stated_temporary_bytes=stated_temporary_bytes(Path(source))), *notes)


def read_archived_module(archive: Archive, program_id: str = "") -> Module:
    """The program with this number in an archive of nsys-jax, or else its largest."""
    member = archive.final_module(program_id)
    notes = [] if program_id else [f"{archive.path}: reading {member}, its largest final module"]
    module = _parse(archive.read(member, _check_head), archive.place(member))
    return _checked(with_archived_flags(module, archive, member), *notes)


def _compiled_text(function: Compiled) -> str:
    if hasattr(function, "lower") or hasattr(function, "compile"):
        raise InputError("this JAX function is not compiled yet; pass jax.jit(f).lower(*arguments).compile()")
    if not hasattr(function, "as_text"):
        raise TypeError(f"a module is a path, bytes, HLO text or a compiled function, not {type(function).__name__}")
    if not (text := function.as_text()):
        raise InputError(f"this compiled function does not give its HLO; {DUMP_ADVICE}")
    return text


def _checked(module: Module, *notes: str) -> Module:
    if wrong_files.is_for_tpu(module):
        raise InputError(f"{module.source}: this module was compiled for a TPU; only XLA:GPU's schedules are modelled")
    if wrong_files.is_unpartitioned(module):
        raise _wrong_file(module.source, "a module that is not yet partitioned, so its collectives do not exist yet")
    if wrong_files.has_tpu_layouts(module):
        notes += (f"{module.source}: its tiled layouts suggest a TPU module, but it is priced as a GPU's",)
    return replace(module, warnings=notes + module.warnings)


def _check_head(head: bytes, name: str) -> None:
    refuse_packed(head, name)
    try:
        _HAS_MARKS(head, name)
    except InputError:
        if kind := wrong_files.describe_file(head, Path(name).name):
            raise _wrong_file(name, kind) from None
        raise


def _parse(data: bytes, name: str) -> Module:
    refuse_packed(data, name)
    if not files.is_proto(data) or b"HloModule " in data[:4096]:
        return _parse_text(files.decode(data, name), name)
    from autoreorder.hlo.proto_reader import parse_proto

    try:
        return parse_proto(data, name)
    except InputError:
        if kind := wrong_files.describe_file(data, Path(name).name):
            raise _wrong_file(name, kind) from None
        raise


def _parse_text(text: str, name: str) -> Module:
    if "HloModule" not in text and (kind := wrong_files.describe_file(text[:_SAMPLE_LENGTH].encode(), Path(name).name)):
        raise _wrong_file(name, kind)
    return parse_module(_module_in_log(text), name)


def _wrong_file(name: str, kind: str) -> InputError:
    sibling = final_module_beside(Path(name))
    advice = f"pass {sibling}" if sibling else DUMP_ADVICE
    return InputError(f"{name}: this is {kind}. The final module is needed: {advice}")


def _module_in_log(text: str) -> str:
    """Without the log lines before `HloModule`, and without what a logger put before every line. Lines keep numbers.

    The logger's prefix is what precedes `HloModule` on its line, with any numbers in the place of those there.
    """
    header = max(find_header(text), 0)
    prefix = text[text.rfind("\n", 0, header) + 1 : header].strip()
    text = "\n" * text.count("\n", 0, header) + text[header:]
    if not prefix or len(prefix) > _MAX_PREFIX_LENGTH:
        return text
    pattern = re.sub(r"(?:\\ )+", " ++", re.sub(r"\d+", r"\\d++", re.escape(prefix)))
    prefixed = re.compile(rf"^ *+{pattern} ?", re.MULTILINE)
    following = [line for line in text.lstrip()[:_SAMPLE_LENGTH].split("\n", 9)[1:9] if line.strip()]
    return prefixed.sub("", text) if all(map(prefixed.match, following)) else text
