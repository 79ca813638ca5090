"""Results on disk, so that a module is searched once: by one process of a node, and not again on a restart."""

from __future__ import annotations

import fcntl
import gzip
import os
import platform
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autoreorder import files
from autoreorder.errors import InputError

VARIABLE = "AUTOREORDER_CACHE_DIR"
_UNUSED_SECONDS = 30 * 24 * 3600  # after which an entry is deleted
_SUFFIX = ".result"
_OURS = re.compile(r"[0-9a-f]{32}\.(result|unhooked|.*\.lock)")  # the user may have other files in the folder


def writable_folder() -> Path | None:
    """The user's cache folder. A container may be read-only but for its temporary folders."""
    for folder in (_users_folder(), *_temporary_folders()):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Anyone may have made a folder of that name among the temporary ones.
            is_trusted = folder == _users_folder() or folder.lstat().st_uid == os.getuid()
            if is_trusted and os.access(folder, os.W_OK):
                return folder
    return None


def _users_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(VARIABLE) or Path(caches, "autoreorder")).absolute()


def _temporary_folders() -> list[Path]:
    return [Path(each, f"autoreorder-{os.getuid()}") for each in (os.environ.get("TMPDIR") or "/tmp", "/dev/shm")]


class Cache:
    """It only saves time, so an entry that cannot be read or written is no error."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, key: str) -> bytes | None:
        """Also from the user's folder where that is read-only, as in an image that was built with it."""
        for path in (folder / f"{key}{_SUFFIX}" for folder in (self._folder, _users_folder())):
            with suppress(OSError):
                os.utime(path)
            with suppress(OSError, EOFError, zlib.error):
                return gzip.decompress(path.read_bytes())  # which checks a checksum
        return None

    def store(self, key: str, entry: bytes) -> None:
        with suppress(OSError, InputError):
            for path in self._folder.iterdir():
                if _OURS.fullmatch(path.name) and path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    path.unlink()
        with suppress(InputError):
            files.write_bytes(self._folder / f"{key}{_SUFFIX}", gzip.compress(entry, compresslevel=1))

    @contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """The first process of a host goes ahead. The others wait for it, and then go on together.

        So if the first stores nothing, the rest do not queue. Hosts do not wait for each other: on a network file
        system, one may not see at once what another wrote.
        """
        try:
            lock = os.open(self._folder / f"{key}.{platform.node()}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            yield
            return
        try:
            with suppress(OSError):  # a file system without locks
                _take_or_await(lock)
            yield
        finally:
            os.close(lock)


def _take_or_await(lock: int) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fcntl.flock(lock, fcntl.LOCK_SH)
