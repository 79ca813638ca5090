"""The archives of NVIDIA's `nsys-jax`, zipped or unpacked: a trace, and a dump of the modules that ran."""

from __future__ import annotations

import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autoreorder import files
from autoreorder.errors import InputError

TRACE_FOLDER = "nvtx_gpu_proj_trace"
_ZIP_START = b"PK\x03\x04"
# Where the archives of several processes differ in a file, `nsys-jax-combine` makes it a folder of their versions.
_FINAL_MODULE = r"(?:^|/)[^/.]*module_0*{number}\.[^/]*after_optimizations\.(?:hlo\.pb|txt)(?:\.[gx]z)?(?:/[^/]+)?$"


@dataclass(frozen=True)
class Archive:
    path: Path
    sizes: Mapping[str, int]  # in bytes, by the name of each member

    def members(self, pattern: str) -> list[str]:
        """Without the hidden copies that macOS adds to a zip."""
        return sorted(name for name in self.sizes if re.search(pattern, name) and "/._" not in f"/{name}")

    def place(self, member: str) -> str:
        return f"{self.path}/{member}"

    def read(self, member: str, check: files.HeadCheck | None = None) -> bytes:
        """Its contents, decompressed."""
        if self.path.is_dir():
            return files.read_bytes(self.path / member, check)
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(member) as file:
                return files.read_stream(file, self.place(member), check, stated_bytes=self.sizes[member])
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError) as error:
            raise InputError(f"{self.place(member)}: cannot be unpacked: {error}") from error

    def final_module(self, program_id: str = "") -> str:
        """The member that holds this program, or else the largest one. Text wins, as it states the device count."""
        found = self.members(_FINAL_MODULE.format(number=re.escape(program_id) or r"\d+"))
        if not found:
            wanted = f"no final module number {program_id}" if program_id else "no final module"
            raise InputError(
                f"{self.path}: the archive's dump holds {wanted}; a program that comes from JAX's compilation cache is "
                "not dumped, so turn the cache off or name the module before the archive"
            )
        return max(found, key=lambda name: (".txt" in name, self.sizes[name]))


def find_archives(path: files.PathLike) -> list[Archive]:
    """The one at this path, or those of a folder with one for each process of a job. None if it is something else."""
    place = Path(path)
    if os.fspath(path) == "-":
        return []
    if os.path.isfile(place):
        return [_zipped(place)] if place.suffix.lower() == ".zip" or _begins_as_zip(place) else []
    if not os.path.isdir(place):
        return []
    if (place / TRACE_FOLDER).is_dir():
        members = (each for each in place.rglob("*") if each.is_file())
        return [Archive(place, {each.relative_to(place).as_posix(): each.stat().st_size for each in members})]
    zipped = [_zipped(each) for each in sorted(place.glob("*.zip")) if zipfile.is_zipfile(each)]
    return [each for each in zipped if each.members(TRACE_FOLDER)]


def refuse_packed(data: bytes, source: str) -> None:
    """For contents that are already decompressed, and that `find_archives` has not taken."""
    if data.startswith(_ZIP_START) or data[257:263] in (b"ustar\0", b"ustar "):  # where a tar file has its mark
        kind = "zip" if data.startswith(_ZIP_START) else "tar"
        raise InputError(f"{source}: this is a {kind} archive; unpack it, and name the file or the folder in it")


def _begins_as_zip(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == _ZIP_START
    except OSError:  # the reader that comes next reports it
        return False


def _zipped(path: Path) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            return Archive(path, {each.filename: each.file_size for each in archive.infolist() if not each.is_dir()})
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path}: the archive is truncated, damaged or unreadable ({error})") from error
