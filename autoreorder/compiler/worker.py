"""Our process under `autoreorder run`. It answers for one module, from standard input to standard output, and ends."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

from autoreorder.compiler.cache import writable_folder
from autoreorder.compiler.solver import Solver
from autoreorder.errors import AutoreorderError, InputError
from autoreorder.job.compile_facts import Facts
from autoreorder.job.dispatch import Answer, pack_answer, unpack

_WATCH_SECONDS = 0.05
# Slurm sends these to every process of a step, to tell the job that it should save its state or that time runs out.
_THE_JOBS_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    """The last argument is the id of the process that asks."""
    for number in _THE_JOBS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(int(sys.argv[-1]),), daemon=True).start()
    gc.set_threshold(1_000_000)  # a module is a million objects that all stay alive
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a solver prints must not get into the answer
    try:
        answer = _answer(sys.stdin.buffer.read())
    except AutoreorderError as error:
        sys.exit(str(error))
    output.write(pack_answer(answer))
    output.close()
    os._exit(0)  # the job waits, and freeing all objects takes time


def _answer(request: bytes) -> Answer:
    fields, data = unpack(request)
    launch = fields["launch"]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # nothing here needs its threads, which are slow to start
    if not os.access(Path(__file__).parent, os.W_OK) and (folder := writable_folder()):
        os.environ.setdefault("NUMBA_CACHE_DIR", str(folder / "numba"))
    if os.path.isdir(launch["folder"]):  # of the options' relative paths; another host may lack it
        os.chdir(launch["folder"])
    solver = Solver.of(launch["options"], launch["plan"], uses_cache=True)
    if solver.digest != launch["digest"]:
        raise InputError(
            "a file that the options name, or autoreorder itself, is not as it was when `autoreorder run` started. "
            "Hosts might then reach different orders"
        )
    return solver(data or b"", fields["name"], Facts(**fields["facts"]))


def _end_with(job: int) -> None:
    while os.getppid() == job:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
