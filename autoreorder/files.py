"""Reads files as people save them, and writes files whole or not at all."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from autoreorder.errors import InputError
from cost_models.text import decode_text

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_TEXT_BYTES = 1 << 27  # of a plan, a table or a log
HEAD_BYTES = 1 << 24  # a longer file must show in these that it is of the kind that is expected
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd")  # gzip, xz, bzip2, zstd
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_FENCE = re.compile(r"^[ \t]*(?:```|~~~).*$", re.MULTILINE)
# A proto has such tags early on. Text has none, unless it begins with a byte-order mark, which is not ASCII.
_PROTO_START = re.compile(rb"(?=[\x00-\x7f]).{0,4096}?[\x01-\x06\x10-\x1a]", re.DOTALL)

PathLike = str | os.PathLike[str]
HeadCheck = Callable[[bytes, str], None]  # given a long file's head and its name, it may raise `InputError`


def display_name(path: PathLike) -> str:
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_bytes(path: PathLike, check: HeadCheck | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
    """The contents of a file, or of standard input for `-`, decompressed."""
    name, is_stream = display_name(path), os.fspath(path) == "-"
    if is_stream and sys.stdin is None:
        raise InputError(f"{name}: cannot be read: it is closed")
    try:
        if is_stream:
            return read_stream(sys.stdin.buffer, name, check, limit)
        with open(path, "rb") as file:
            return read_stream(file, name, check, limit, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror or error}") from error


def read_stream(
    file: IO[bytes], name: str, check: HeadCheck | None = None, limit: int = MAX_FILE_BYTES, stated_bytes: int = 0
) -> bytes:
    """Decompressed. A small file can expand to the limit, so a wrong one is refused by its head."""
    head = file.read(HEAD_BYTES if stated_bytes <= limit else 0)
    if not head.startswith(_COMPRESSED_STARTS):
        return _with_rest(head, file, name, check, limit, stated_bytes)
    from xopen import xopen

    packed = io.BytesIO(_with_rest(head, file, name, None, limit))
    try:
        with xopen(packed, "rb", threads=0) as unpacked:
            return _with_rest(unpacked.read(HEAD_BYTES), unpacked, name, check, limit)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each codec has an exception of its own
        raise InputError(f"{name}: the compressed data is truncated or damaged ({error})") from error


def _with_rest(head: bytes, file: IO[bytes], name: str, check: HeadCheck | None, limit: int, stated: int = 0) -> bytes:
    if check and len(head) == HEAD_BYTES:
        check(head, name)
    chunks, size = [head], len(head)
    while max(size, stated) <= limit:
        if not (chunk := file.read(HEAD_BYTES)):
            return b"".join(chunks)
        chunks.append(chunk)
        size += len(chunk)
    raise InputError(f"{name}: larger than the limit of {limit:,} bytes (after decompression)")


def expecting(kind: str, *marks: str) -> HeadCheck:
    """A check that the head has one of these ASCII marks, in any encoding."""

    def check(head: bytes, name: str) -> None:
        narrow = head.replace(b"\0", b"")
        if not any(mark.encode() in narrow for mark in marks):
            raise InputError(f"{name}: not {kind}: there is no sign of one in its first {HEAD_BYTES >> 20} MiB")

    return check


def is_proto(data: bytes) -> bool:
    return _PROTO_START.match(data) is not None


def decode(data: bytes, name: str) -> str:
    if (text := decode_text(data)) is None:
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
    return decode(read_bytes(path, limit=MAX_TEXT_BYTES), display_name(path))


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
