"""Reads files as people save them, and writes files whole or not at all."""

from __future__ import annotations

import codecs
import gzip
import io
import lzma
import os
import re
import secrets
import sys
import zlib
from pathlib import Path
from typing import BinaryIO

from cost_models.errors import CostModelError

MAX_FILE_BYTES = 1 << 30  # after decompression
_CHUNK_BYTES = 1 << 24
_XZ_MAGIC, _GZIP_MAGIC = b"\xfd7zXZ\0", b"\x1f\x8b"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_FENCE = re.compile(r"^[ \t]*(?:```|~~~).*$", re.MULTILINE)

PathLike = str | os.PathLike[str]


def display_name(path: PathLike) -> str:
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_bytes(path: PathLike) -> bytes:
    """The contents of a file, or of standard input for `-`, decompressed if they are xz or gzip."""
    name = display_name(path)
    try:
        if os.fspath(path) == "-":
            data = _read_bounded(sys.stdin.buffer, name)
        else:
            with open(path, "rb") as file:
                _refuse_large(os.fstat(file.fileno()).st_size, name)
                data = _read_bounded(file, name)
    except OSError as error:
        raise CostModelError(f"{name}: cannot be read: {error.strerror or error}") from error
    if not data.startswith((_XZ_MAGIC, _GZIP_MAGIC)):
        return data
    opener = lzma.open if data.startswith(_XZ_MAGIC) else gzip.open
    try:
        with opener(io.BytesIO(data), "rb") as unpacked:
            return _read_bounded(unpacked, name)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise CostModelError(f"{name}: the compressed data is truncated or damaged ({error})") from error


def _read_bounded(file: io.BufferedIOBase | BinaryIO, name: str) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(_CHUNK_BYTES):
        size += len(chunk)
        _refuse_large(size, name)
        chunks.append(chunk)
    return b"".join(chunks)


def _refuse_large(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise CostModelError(f"{name}: larger than the limit of {MAX_FILE_BYTES:,} bytes (after decompression)")


def text_encoding(data: bytes) -> str:
    """UTF-16 or UTF-32 where a byte-order mark or the pattern of zero bytes says so, else UTF-8."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:64]
    for zeros, letters, encoding in ((head[1::2], head[::2], "utf-16-le"), (head[::2], head[1::2], "utf-16-be")):
        if len(head) >= 4 and zeros.count(0) > 0.8 * len(zeros) and 0 not in letters:
            return encoding
    return "utf-8-sig"


def decode(data: bytes, name: str) -> str:
    """Text with `\\n` line ends, no colour codes and no Markdown fence. Every line keeps its number."""
    encoding = text_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig":
            raise CostModelError(f"{name}: damaged {encoding} text at byte {error.start}") from error
        text = data.decode("cp1252", errors="replace")  # what Windows editors and spreadsheets save
    if "\0" in text:
        raise CostModelError(f"{name}: binary data, where text was expected")
    if "\x1b" in text:
        text = _COLOUR_CODE.sub("", text)
    if "\r" in text:
        text = re.sub(r"\r+\n|\r", "\n", text)
    if not text or text.isspace():
        raise CostModelError(f"{name}: the file is empty")
    return _unfenced(text, name) if "```" in text or "~~~" in text else text


def _unfenced(text: str, name: str) -> str:
    fences = list(_FENCE.finditer(text))
    if len(fences) > 2:
        line = text.count("\n", 0, fences[2].start()) + 1
        raise CostModelError(f"{name}:{line}: a second Markdown code block; keep only the one to be read")
    if len(fences) < 2:
        return _FENCE.sub("", text)
    return "\n" * text.count("\n", 0, fences[0].end()) + text[fences[0].end() : fences[1].start()]


def read_text(path: PathLike) -> str:
    return decode(read_bytes(path), display_name(path))


def write_bytes(path: PathLike, data: bytes) -> None:
    """Replaces the file in one step, so that a full disk or a kill leaves the old one whole.

    A name that ends in `.xz` or `.gz` is compressed.
    """
    target = Path(path)
    if target.suffix == ".xz":
        data = lzma.compress(data, preset=1)
    elif target.suffix == ".gz":
        data = gzip.compress(data, compresslevel=6, mtime=0)
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            target.write_bytes(data)
        else:
            _replace(target.resolve(), data)
    except OSError as error:
        raise CostModelError(f"{path}: cannot be written: {error.strerror or error}") from error


def _replace(target: Path, data: bytes) -> None:
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
