"""The job's side of `autoreorder run`: each module that is worth a search goes to a process of ours."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
from functools import partial
from typing import Any

from . import hook as jax_hook
from .compile_facts import Facts
from .dispatch import OFF_SWITCH, Answer, Dispatcher, Settings, is_switched_off, pack, unpack_answer

_MOST_ERROR_CHARACTERS = 2000  # of the last words of our process


class AutoreorderError(RuntimeError):
    """The job's Python does not have the package, and so not its exceptions."""


def hook_jax(launch: dict[str, Any]) -> None:
    """Right after the job has imported JAX. `launch` is what `launcher.py` put in the environment."""
    if is_switched_off():
        _say(logging.INFO, f"{OFF_SWITCH} is set, so programs keep XLA's order")
        _forget(launch["marker"])
        return
    dispatcher = Dispatcher(Settings(**launch["settings"]), partial(_ask_worker, launch), _say, AutoreorderError)
    hook = jax_hook.Hook(dispatcher, launch["check_hosts"], AutoreorderError)
    hook.on_program = partial(_forget, launch["marker"])
    try:
        jax_hook.require_working_jax(AutoreorderError)
        jax_hook.attach(hook)
    except AutoreorderError as error:
        _fail_compiles(error, launch["marker"])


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


def _ask_worker(launch: dict[str, Any], data: bytes, name: str, facts: Facts | None) -> Answer:
    """A process for each module, so that none holds memory afterwards. The terminal's signals are not for it."""
    request = pack({"launch": launch, "name": name, "facts": facts and vars(facts)}, data)
    command = [*launch["worker"], str(os.getpid())]
    no_fallback = "The compile fails, because a host that went on with XLA's order would hang the others"
    try:
        ended = subprocess.run(command, input=request, capture_output=True, start_new_session=True)
    except OSError as error:
        raise AutoreorderError(f"autoreorder's process cannot be started: {error}. {no_fallback}") from None
    with contextlib.suppress(ValueError):
        return unpack_answer(ended.stdout)
    cause = f"ended with status {ended.returncode}"
    if ended.returncode < 0:
        cause = f"was killed by signal {-ended.returncode} ({signal.strsignal(-ended.returncode)})"
    last_words = ended.stderr.decode(errors="replace").strip()[-_MOST_ERROR_CHARACTERS:]
    raise AutoreorderError(f"autoreorder's process {cause}. {no_fallback}.\n{last_words}".strip())
