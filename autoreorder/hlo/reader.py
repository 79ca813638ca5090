"""Opens whatever a user points at: text or a proto, compressed or not, standard input, or a dump folder."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo import wrong_files
from autoreorder.hlo.dump_folder import DUMP_ADVICE, final_module_beside, pick_module
from autoreorder.hlo.module import Module
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.text_reader import find_header, parse_module

_PROTO_TAGS = re.compile(rb"[\x00-\x06\x10-\x1a]")  # every module's proto has some early on, and no text has
_COLOUR = re.compile(r"\x1b\[[0-9;]*+m")
_MAX_PREFIX_LENGTH = 300
_SAMPLE_LENGTH = 1 << 20  # spans the header line of a large module


def read_module(path: files.PathLike) -> Module:
    if isinstance(path, str) and path.lstrip().startswith("HloModule ") and "\n" in path:
        raise InputError("a path was expected, but this is a module's text; save it to a file first")
    notes: tuple[str, ...] = ()
    if os.fspath(path) != "-" and os.path.isdir(path):
        path, note = pick_module(Path(path))
        notes = (note,)
    module = _parse(files.read_bytes(path), path)
    if wrong_files.is_for_tpu(module):
        raise InputError(f"{module.source}: this module was compiled for a TPU; only XLA:GPU's schedules are modelled")
    if wrong_files.is_unpartitioned(module):
        raise _wrong_file(path, "a module that is not yet partitioned, so its collectives do not exist yet")
    if wrong_files.has_tpu_layouts(module):
        notes += (f"{module.source}: its tiled layouts suggest a TPU module, but it is priced as a GPU's",)
    return replace(module, warnings=notes + module.warnings)


def _parse(data: bytes, path: files.PathLike) -> Module:
    name = files.display_name(path)
    is_binary = files.text_encoding(data) == "utf-8-sig" and _PROTO_TAGS.search(data, 0, 1024)
    if is_binary and b"HloModule " not in data[:1024]:
        try:
            return parse_proto(data, name)
        except InputError:
            if kind := wrong_files.describe_file(data, Path(name).name):
                raise _wrong_file(path, kind) from None
            raise
    text = _COLOUR.sub("", files.decode(data, name))
    if "HloModule" not in text and (kind := wrong_files.describe_file(text[:_SAMPLE_LENGTH].encode(), Path(name).name)):
        raise _wrong_file(path, kind)
    return parse_module(_without_log_prefix(text), name)


def _wrong_file(path: files.PathLike, kind: str) -> InputError:
    sibling = final_module_beside(Path(path))
    advice = f"pass {sibling}" if sibling else DUMP_ADVICE
    return InputError(f"{files.display_name(path)}: this is {kind}. The final module is needed: {advice}")


def _without_log_prefix(text: str) -> str:
    """Drops what a logger or launcher put before every line: what precedes `HloModule`, with any numbers."""
    header = max(find_header(text), 0)
    prefix = text[text.rfind("\n", 0, header) + 1 : header].strip()
    if not prefix or len(prefix) > _MAX_PREFIX_LENGTH:
        return text
    pattern = re.sub(r"(?:\\ )+", " ++", re.sub(r"\d+", r"\\d++", re.escape(prefix)))
    prefixed = re.compile(rf"^ *+{pattern} ?", re.MULTILINE)
    following = [line for line in text[header : header + _SAMPLE_LENGTH].split("\n", 9)[1:9] if line.strip()]
    return prefixed.sub("", text) if all(map(prefixed.match, following)) else text
