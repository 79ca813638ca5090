"""Finds the module that matters among the files that `--xla_dump_to` writes."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.hlo.archives import Archive
from autoreorder.hlo.module import NO_SUCH_FLAG, Module
from autoreorder.hlo.streams import MULTI_STREAMING_FLAG

DUMP_ADVICE = "run with XLA_FLAGS=--xla_dump_to=FOLDER and pass that folder, or its *after_optimizations.txt"
HOOK_SUFFIX = ".hook.pb"  # of what the compiler pass saves

_FLAG_LISTS = re.compile(r"\.(?:debug_options|config\.pbtxt)$")  # the flags that were set, and all flags
_ALLOCATION = re.compile(rb"^allocation \d+: size (\d{1,19})(.*)", re.MULTILINE)

# From the most wanted to the least. Only text states the device count.
_FORMS = tuple(
    re.compile(rf"{pattern}(?:\.[gx]z)?$")
    for pattern in (
        r"gpu_after_optimizations\.txt",
        r"gpu_after_optimizations\.hlo\.pb",
        r"after_optimizations\.txt",
        r"after_optimizations\.hlo\.pb",
        re.escape(HOOK_SUFFIX),
    )
)


def pick_module(folder: Path) -> tuple[Path, str]:
    """The largest final module, and a line that says so. A training step dwarfs the helpers compiled with it."""
    try:
        ranked = sorted(final_modules_in(folder), key=lambda path: (path.stat().st_size, str(path)), reverse=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror or error}") from error
    if not ranked:
        is_early = any(folder.glob("*before_optimizations*"))
        cause = "only modules from before optimization: the compile did not finish" if is_early else "no final module"
        raise InputError(
            f"{folder}: the folder holds {cause}; {DUMP_ADVICE}. A program that comes from JAX's compilation cache is "
            "not dumped"
        )
    note = f"{folder}: reading {ranked[0].relative_to(folder)}"
    if len(ranked) > 1:
        note += f", the largest of {len(ranked)} final modules (next: {ranked[1].relative_to(folder)})"
    return ranked[0], note


def final_modules_in(folder: Path) -> list[Path]:
    return _final_modules(list(folder.iterdir())) or _final_modules(list(folder.glob("*/*")))


def final_module_beside(path: Path) -> Path | None:
    """The final module of the compile that wrote this file."""
    number = re.search(r"module_\d+\.", path.name)
    found = _final_modules(sorted(path.parent.glob(f"*{number[0]}*"))) if number else []
    return next((each for each in found if each != path), None)


def with_flags_beside(module: Module, path: Path) -> Module:
    """With the flags of the compile that wrote this file."""
    number = re.match(r"module_\d+\.", path.name)
    listed = [each for each in path.parent.glob(f"{number[0]}*") if _FLAG_LISTS.search(each.name)] if number else []
    return _with_flags(module, "".join(map(files.read_text, sorted(listed))))


def with_archived_flags(module: Module, archive: Archive, member: str) -> Module:
    number = re.findall(r"module_\d+\.", member)[-1]
    listed = archive.members(rf"{re.escape(number)}[^/]*{_FLAG_LISTS.pattern}")
    check = files.expecting("a list of flags", "xla_")
    return _with_flags(module, "".join(archive.read(each, check).decode(errors="replace") for each in listed))


def _with_flags(module: Module, flags: str) -> Module:
    named = re.search(r"xla_gpu_experimental_temp_buffer_mode: (\w+)", flags)
    mode = named[1] if named else NO_SUCH_FLAG if "debug_options {" in flags else ""
    return replace(module, multi_streaming=f"{MULTI_STREAMING_FLAG}: true" in flags, temp_buffer_mode=mode)


def stated_temporary_bytes(path: Path) -> int | None:
    """From the buffer assignment that XLA dumps beside a final module. Colors 5 and 6 are host memory."""
    stem = re.match(r".*after_optimizations(?=\.)", path.name)
    report = path.with_name(f"{stem[0]}-buffer-assignment.txt") if stem else None
    if not report or not report.is_file():
        return None
    try:
        found = _ALLOCATION.findall(files.read_bytes(report, files.expecting("a buffer assignment", "allocation ")))
    except InputError:
        return None  # it only serves a comparison
    sizes = [int(size) for size, rest in found if b"preallocated-temp" in rest and not re.search(rb"color [56]", rest)]
    return sum(sizes) if sizes else None


def _final_modules(paths: list[Path]) -> list[Path]:
    for form in _FORMS:
        if found := [path for path in paths if form.search(path.name) and path.is_file()]:
            return found
    return []
