"""Reads files as people save them, and writes files whole or not at all."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

from autoreorder.errors import InputError

MAX_FILE_BYTES = 1 << 30  # after decompression
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_FENCE = re.compile(r"^[ \t]*(?:```|~~~).*$", re.MULTILINE)
# A proto has such tags early on. Text has none, unless it begins with a byte-order mark, which is not ASCII.
_PROTO_START = re.compile(rb"(?=[\x00-\x7f]).{0,4096}?[\x01-\x06\x10-\x1a]", re.DOTALL)

PathLike = str | os.PathLike[str]


def display_name(path: PathLike) -> str:
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_bytes(path: PathLike) -> bytes:
    """The contents of a file, or of standard input for `-`, decompressed."""
    name, is_stream = display_name(path), os.fspath(path) == "-"
    if is_stream and sys.stdin is None:
        raise InputError(f"{name}: cannot be read: it is closed")
    try:
        if is_stream:
            return decompressed(_read_bounded(sys.stdin.buffer, name), name)
        with open(path, "rb") as file:
            return decompressed(_read_bounded(file, name, os.fstat(file.fileno()).st_size), name)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror or error}") from error


def decompressed(data: bytes, name: str) -> bytes:
    from xopen import xopen

    try:
        with xopen(io.BytesIO(data), "rb", threads=0) as file:
            return _read_bounded(file, name)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each codec has an exception of its own
        raise InputError(f"{name}: the compressed data is truncated or damaged ({error})") from error


def _read_bounded(file: IO[bytes], name: str, stated_bytes: int = 0) -> bytes:
    chunks, size = [], 0
    while max(size, stated_bytes) <= MAX_FILE_BYTES:
        chunks.append(file.read(1 << 24))
        size += len(chunks[-1])
        if not chunks[-1]:
            return b"".join(chunks[:-1])
    raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES:,} bytes (after decompression)")


def is_proto(data: bytes) -> bool:
    return _PROTO_START.match(data) is not None


def decode(data: bytes, name: str) -> str:
    from charset_normalizer import from_bytes

    # With a sample of one character, the first encoding that fits is taken, and not the most plausible one.
    text = str(from_bytes(data, 1, 1, threshold=99, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best() or "")
    if "\0" in text or (data and not text):
        raise InputError(f"{name}: binary data or an unknown encoding, where text was expected; save it as UTF-8")
    return plain_text(text, name)


def plain_text(text: str, name: str) -> str:
    """With `\\n` line ends, no colour codes and no Markdown fence. Every line keeps its number."""
    text = _COLOUR_CODE.sub("", text) if "\x1b" in text else text
    text = re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text
    if not text or text.isspace():
        raise InputError(f"{name}: the file is empty")
    fences = list(_FENCE.finditer(text)) if "`" in text or "~" in text else []
    if len(fences) > 2:
        line = text.count("\n", 0, fences[2].start()) + 1
        raise InputError(f"{name}:{line}: a second Markdown code block; keep only the one to be read")
    if len(fences) == 2:
        return "\n" * text.count("\n", 0, fences[0].end()) + text[fences[0].end() : fences[1].start()]
    return _FENCE.sub("", text) if fences else text


def read_text(path: PathLike) -> str:
    return decode(read_bytes(path), display_name(path))


def write_bytes(path: PathLike, data: bytes) -> None:
    """Replaces the file in one step, so that a full disk or a kill leaves the old one whole.

    A name that ends in `.xz` or `.gz` is compressed. A standard stream, a pipe or a device is added to.
    """
    if os.fspath(path).endswith(os.sep):
        raise InputError(f"{path}: cannot be written: it names a folder")
    try:
        if (descriptor := standard_stream(path)) is not None:
            _append(descriptor, data)
        elif os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), _compressed(data, Path(path).suffix))
    except BrokenPipeError:
        raise
    except OSError as error:
        name = "standard output" if path == "-" else path
        raise InputError(f"{name}: cannot be written: {error.strerror or error}") from error


def write_private(path: Path, data: bytes) -> None:
    """A new file that only this user can read, in the place of whatever has that name. No link is followed."""
    try:
        _replace(path, data, is_private=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error


def standard_stream(path: PathLike) -> int | None:
    """The open descriptor that the name stands for. Opening it anew would empty a log that it leads to."""
    named = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", os.fspath(path))
    return int(named[1]) if named else {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}.get(os.fspath(path))


def _append(descriptor: int, data: bytes) -> None:
    """An unbuffered stream may take only a part, and reports why when it is offered the rest."""
    sys.stdout.flush()
    rest = memoryview(data)
    while rest:
        rest = rest[sys.stdout.buffer.write(rest) if descriptor == 1 else os.write(descriptor, rest) :]
    sys.stdout.flush()


def _compressed(data: bytes, suffix: str) -> bytes:
    import gzip
    import lzma

    if suffix == ".xz":
        return lzma.compress(data, preset=1)
    return gzip.compress(data, compresslevel=6, mtime=0) if suffix == ".gz" else data


def _replace(target: Path, data: bytes, is_private: bool = False) -> None:
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        with open(Path(folder, "file"), "xb") as file:
            if is_private:
                os.fchmod(file.fileno(), 0o600)
            elif os.path.lexists(target):
                shutil.copymode(target, file.name)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, target)
