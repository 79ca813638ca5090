"""Entries on disk that only save time: the compiler's cache, and the finished points of a study.

Others may be able to write to the folder. So an entry is plain bytes that only its owner can read, and counts only if
it is whole, was saved under that very key, and belongs to this user or to root.
"""

from __future__ import annotations

import fcntl
import gzip
import hashlib
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from autoreorder import files
from autoreorder.errors import InputError

CACHE_VARIABLE = "AUTOREORDER_CACHE_DIR"
_UNUSED_SECONDS = 30 * 24 * 3600  # after which the cache deletes an entry
_OURS = re.compile(r"[0-9a-f]{32}\.(result|unhooked|.*\.lock)")  # the user may have other files in the folder
_LIBRARIES = ("highspy", "numba", "numpy", "ortools", "pulp", "scipy")  # those whose release can change an order


class Store:
    """A key is a file's name, such as a digest that covers `code_digest`. `read_only` folders are looked at last."""

    def __init__(self, folder: Path, read_only: Sequence[Path] = ()) -> None:
        self.folder, self._read_only = folder, read_only

    @classmethod
    def made_at(cls, folder: Path) -> Store:
        try:
            return cls(_own_folder(folder))
        except OSError as error:
            raise InputError(f"{folder}: cannot be made, or is another user's: {error.strerror}") from error

    def load(self, key: str) -> bytes | None:
        """None for an entry that is missing, damaged or another user's."""
        for folder in (self.folder, *self._read_only):
            with suppress(OSError, EOFError, zlib.error), open(_open(folder / f"{key}.result"), "rb") as file:
                saved_as, _, entry = gzip.decompress(file.read()).partition(b"\n")  # gzip has a checksum
                with suppress(OSError):
                    os.utime(file.fileno())
                if saved_as == key.encode() and entry:
                    return entry
        return None

    def save(self, key: str, entry: bytes) -> None:
        """Whole or not at all, in the place of whatever has that name. Raises `InputError` if it cannot."""
        files.write_private(self.folder / f"{key}.result", gzip.compress(key.encode() + b"\n" + entry, compresslevel=1))

    def delete_unused(self) -> None:
        for path in self.folder.glob("*"):
            with suppress(OSError):
                if _OURS.fullmatch(path.name) and path.lstat().st_mtime < time.time() - _UNUSED_SECONDS:
                    path.unlink()

    @contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """The first process of a host goes ahead. The others wait for it, and then go on together.

        So if the first saves nothing, the rest do not queue. Hosts do not wait for each other: on a network file
        system, one may not see at once what another wrote. Unlike `flock`, `lockf` does not pass to a forked child.
        """
        lock = None
        try:
            with suppress(OSError):  # a file system without locks, or another user's file
                lock = _open(self.folder / f"{key}.{os.uname().nodename}.lock", os.O_RDWR | os.O_CREAT)
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    fcntl.lockf(lock, fcntl.LOCK_SH)
            yield
        finally:
            if lock is not None:
                os.close(lock)


def open_cache() -> Store | None:
    """In the user's cache folder. A container may be read-only but for its temporary folders.

    Entries then also come from the user's folder, as in an image that was built with them.
    """
    folder = next(_writable_folders(), None)
    return Store(folder, [_cache_folder(), _own_part(_cache_folder())]) if folder else None


def folder_for_code() -> Path | None:
    """For numba's cache, which it unpickles. Nobody else can write to it, or exchange a folder on the way to it."""
    for folder in _writable_folders():
        with suppress(OSError):
            code = folder.resolve() / "numba"
            code.mkdir(mode=0o700, exist_ok=True)
            if not code.lstat().st_mode & 0o022 and all(map(_is_guarded, (code, *code.parents))):
                return code
    return None


@cache
def code_digest() -> str:
    """Of our code and the solvers' releases, for keys. A version number would not tell two checkouts apart."""
    from importlib import metadata

    found = hashlib.blake2b(repr([metadata.version(name) for name in _LIBRARIES]).encode(), digest_size=16)
    for package in ("autoreorder", "cost_models"):
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            found.update(path.read_bytes())
    return found.hexdigest()


def _cache_folder() -> Path:
    from platformdirs import user_cache_dir

    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_dir("autoreorder")).absolute()


def _writable_folders() -> Iterator[Path]:
    with suppress(OSError):
        yield _own_folder(_cache_folder())
    for temporary in (os.environ.get("TMPDIR") or "/tmp", "/dev/shm"):
        with suppress(OSError):
            yield _make_private(_own_part(Path(temporary).absolute()))


def _own_folder(folder: Path) -> Path:
    """The folder if it is this user's, and else one inside it that is."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return _make_private(folder.resolve() if folder.stat().st_uid == os.geteuid() else _own_part(folder))


def _own_part(shared: Path) -> Path:
    return shared / f"autoreorder-{os.geteuid()}"


def _make_private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid() or not os.access(folder, os.W_OK):  # anyone may have made it first
        raise PermissionError(0, "Permission denied")
    return folder


def _is_guarded(folder: Path) -> bool:
    """In a sticky folder, such as /tmp, others can add files but not replace ours."""
    status = folder.lstat()
    return status.st_uid in (0, os.geteuid()) and bool(status.st_mode & stat.S_ISVTX or not status.st_mode & 0o022)


def _open(path: Path, flags: int = os.O_RDONLY) -> int:
    """The owner is that of the open file, so nobody can exchange it between the check and the use."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    status = os.fstat(descriptor)
    if status.st_uid not in (0, os.geteuid()) or not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise PermissionError(0, "Permission denied")
    return descriptor
