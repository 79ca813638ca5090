"""Our process under `autoreorder run`. It answers one request, and ends."""

from __future__ import annotations

import gc
import os
import sys
from pathlib import Path

from autoreorder.errors import AutoreorderError, InputError
from autoreorder.job.dispatch import pack, unpack


def answer(request: bytes) -> bytes:
    gc.set_threshold(1_000_000)  # a module is a million objects that all stay alive
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # nothing here needs its threads, which are slow to start
    try:
        return _answer(request)
    except AutoreorderError as error:
        sys.exit(str(error))


def _answer(request: bytes) -> bytes:
    from autoreorder.compiler.solver import Solver
    from autoreorder.store import folder_for_code

    fields, data = unpack(request)
    launch = fields["launch"]
    if not os.access(Path(__file__).parent, os.W_OK) and (folder := folder_for_code()):
        os.environ.setdefault("NUMBA_CACHE_DIR", str(folder))
    if os.path.isdir(launch["folder"]):  # of the options' relative paths; another host may lack it
        os.chdir(launch["folder"])
    solver = Solver.of(launch["options"], launch["plan"], launch["settings"]["strict"], uses_cache=True)
    if solver.digest != launch["digest"]:
        raise InputError(
            "a file that the options name, or autoreorder itself, is not as it was when `autoreorder run` started. "
            "Hosts might then reach different orders"
        )
    return pack(*solver.ask(fields["kind"], fields["fields"], data))
