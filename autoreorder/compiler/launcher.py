"""Turns this process into the job, with an environment in which each of its Pythons hooks JAX.

The job keeps our process id, so signals, streams and the exit status need no forwarding.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from autoreorder.compiler.solver import Solver
from autoreorder.errors import InputError
from autoreorder.job.children import command_for
from autoreorder.job.dispatch import Fields
from autoreorder.store import CACHE_VARIABLE, open_cache

LAUNCH = "AUTOREORDER_LAUNCH"  # which `startup/sitecustomize.py` reads
_STARTUP = Path(__file__).parents[1] / "job" / "startup"
_WATCH_SECONDS = 0.2
_UNHOOKED = (
    "autoreorder: warning: the job ended without reaching the hook, so nothing was reordered. It compiled nothing with "
    "JAX, or its Python ignored or lost PYTHONPATH (python -I, -E or -S, a script that sets it anew, a container). If "
    "it runs on other hosts, put `autoreorder run` directly before `python`.\n"
)


def job_variables(
    options: Fields,
    plan: str | None = None,
    only: str | None = None,
    strict: bool = False,
    record: Path | None = None,
    dump_to: Path | None = None,
    check_hosts: bool = True,
    features: Fields | None = None,
) -> dict[str, str]:
    """What a job's environment needs for its Pythons to hook JAX. Raises `InputError` for a bad option.

    `features` come beside those that the options bring.
    """
    solver = Solver.of(options, plan, strict)
    settings = vars(solver.settings(only, record, dump_to, check_hosts))
    launch = {
        "settings": settings | {"features": settings["features"] | (features or {})},
        "options": options,
        "plan": plan,
        "digest": solver.digest,
        "worker": command_for("autoreorder.compiler.worker", "answer", isolated=True),
        "folder": os.getcwd(),
    }
    search_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return {LAUNCH: json.dumps(launch, default=os.fspath), "PYTHONPATH": search_path}


def launch(command: list[str], variables: dict[str, str]) -> NoReturn:
    """`variables` come from `job_variables`."""
    program, marker = find_program(command[0]), _new_marker()
    watched = {"pid": os.getpid(), "marker": marker, "unhooked": _UNHOOKED}
    added = variables | {LAUNCH: json.dumps(json.loads(variables[LAUNCH]) | watched)}
    if Path(program).stem in ("mpirun", "mpiexec") and Path(program).with_name("ompi_info").exists():
        # Open MPI would give them to the ranks of this host alone, and the others would keep XLA's order.
        command = [command[0], *(word for name in added for word in ("-x", name)), *command[1:]]
    _start_watcher(marker)
    try:
        become(command, os.environ | added)
    finally:
        os.unlink(marker)


def find_program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise InputError(f"{name}: no such command, or it is not executable")
    return found


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which a program would inherit
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(find_program(command[0]), command, environment)
    except OSError as error:
        raise InputError(f"{command[0]}: cannot be run: {error.strerror}") from None


def _new_marker() -> str:
    """A file that the first process to compile deletes. In the cache folder, which other hosts often share."""
    cache = open_cache()
    if cache is None:
        raise InputError(f"no folder for the cache can be written, not even a temporary one; set {CACHE_VARIABLE}")
    marker = cache.folder / f"{os.urandom(16).hex()}.unhooked"
    try:
        marker.touch()
    except OSError as error:
        raise InputError(f"{cache.folder}: cannot be written: {error.strerror}; set {CACHE_VARIABLE}") from None
    return str(marker)


def _start_watcher(marker: str) -> None:
    """It ends once the marker is gone, or warns if the job ends first. It is a grandchild, so the job never sees it."""
    job_has_ended, held_by_job = os.pipe()
    os.set_inheritable(held_by_job, True)
    if child := os.fork():
        os.close(job_has_ended)
        with suppress(ChildProcessError):  # our parent has us ignore SIGCHLD
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            _watch(marker, job_has_ended)
    finally:
        os._exit(0)


def _watch(marker: str, job_has_ended: int) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.dup2(job_has_ended, 0)
    os.closerange(1, 2)  # whoever reads the job's output, or talks to it as a rank, must not wait for us
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    while os.path.exists(marker):
        if select.select([0], [], [], _WATCH_SECONDS)[0]:
            os.unlink(marker)
            os.write(2, _UNHOOKED.encode())
