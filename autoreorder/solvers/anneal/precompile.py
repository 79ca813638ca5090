"""On the first run after installing, a second process compiles the annealer while this one compiles all the rest.

numba compiles under one lock, so a thread would gain nothing. The code comes back through its cache on disk.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from autoreorder.model.compiled import is_missing_from_cache
from autoreorder.model.problem import Node, Problem, identity, zeros
from autoreorder.model.simulator import Schedule
from autoreorder.solvers.anneal.annealing import Objective, Run, anneal, new_state

_children: list[subprocess.Popen[bytes]] = []


@contextmanager
def annealer_compiled_meanwhile() -> Iterator[None]:
    if _children or not sys.executable or not is_missing_from_cache(anneal):
        yield
        return
    quiet = subprocess.DEVNULL  # if it fails, this process compiles for itself and shows why
    command = [sys.executable, "-EPm" if sys.flags.ignore_environment else "-Pm", __name__]
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as child:
        _children.append(child)
        try:
            yield
        finally:
            child.kill()
            _children.remove(child)


def wait_for_annealer() -> None:
    for child in list(_children):
        child.wait()


def _compile() -> None:
    """Anneals one node, and calls no other compiled function."""
    none = zeros(1)
    start = Schedule(Problem((Node(),)), identity(1), none, 0, 0, none, none, none, none)
    objective = Objective((1.0, 0.0), (0, 0), 0.0, 0, 0.0, 1.0, True, 0.0, 0)
    run = Run(0, 1, 0, 0.0, 1.0, 1, False)
    anneal(start.problem.arrays, new_state(start, start, 0), False, none, objective, run, none, identity(1))


if __name__ == "__main__":
    import gc

    gc.disable()  # numba's objects all stay alive
    _compile()
