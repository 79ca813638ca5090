"""The job's side of `autoreorder run`: each module that is worth a search goes to a process of ours."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from functools import partial
from typing import Any

from . import hook as jax_hook
from .children import Child
from .dispatch import OFF_SWITCH, Dispatcher, Fields, Settings, is_switched_off, pack, unpack
from .job import Job

_MOST_ERROR_CHARACTERS = 2000  # of the last words of our process


class AutoreorderError(RuntimeError):
    """The job's Python does not have the package, and so not its exceptions."""


def hook_jax(launch: Fields) -> None:
    """Right after the job has imported JAX. `launch` is what `launcher.py` put in the environment."""
    marker = launch.get("marker", "")
    if is_switched_off():
        _say(logging.INFO, f"{OFF_SWITCH} is set, so programs keep XLA's order")
        _forget(marker)
        return
    dispatcher = Dispatcher(Settings(**launch["settings"]), _say, AutoreorderError)
    job = Job(dispatcher, partial(_ask_worker, launch), AutoreorderError)
    job.on_program = partial(_forget, marker)
    try:
        jax_hook.require_working_jax(AutoreorderError)
        jax_hook.attach(job)
    except AutoreorderError as error:
        _fail_compiles(error, marker)


def _fail_compiles(error: AutoreorderError, marker: str) -> None:
    """A process that only imports JAX does no harm."""

    def refuse(*_arguments: object, **_named: object) -> None:
        _forget(marker)
        raise error

    compiler: Any = sys.modules.get("jax._src.compiler")
    if not hasattr(compiler, "compile_or_get_cached"):
        refuse()
    compiler.compile_or_get_cached = refuse


def _forget(marker: str) -> None:
    """While the file is there, the launcher takes it that the job has not reached the hook."""
    with contextlib.suppress(OSError):
        os.unlink(marker)


def _say(level: int, message: str) -> None:
    """Not through `logging`: the job's own setup of that could silence it."""
    with contextlib.suppress(OSError, ValueError):
        os.write(2, f"autoreorder: {'warning: ' if level >= logging.WARNING else ''}{message}\n".encode())


def _ask_worker(launch: Fields, kind: str, fields: Fields, data: bytes | None) -> tuple[Fields, bytes | None]:
    """A process for each request, so that none holds memory afterwards."""
    request = pack({"launch": launch, "kind": kind, "fields": fields}, data)
    no_fallback = "The compile fails, because a host that went on with XLA's order would hang the others"
    try:
        with Child(launch["worker"], request, folder=_folder_for_streams(launch)) as worker:
            ended = worker.wait()
    except OSError as error:
        raise AutoreorderError(f"autoreorder's process cannot be started: {error}. {no_fallback}") from None
    if ended.reply is None:
        last_words = ended.log.strip()[-_MOST_ERROR_CHARACTERS:]
        raise AutoreorderError(f"autoreorder's process {ended.cause}. {no_fallback}.\n{last_words}".strip())
    return unpack(ended.reply)


def _folder_for_streams(launch: Fields) -> str | None:
    """A read-only container may have no temporary folder, but the launcher has found one for the cache."""
    folder = os.path.dirname(launch.get("marker", ""))
    return folder if os.access(folder, os.W_OK) else None
