"""On the first run after installing, a second process compiles the annealer while this one compiles all the rest.

numba compiles under one lock, so a thread would gain nothing. The code comes back through its cache on disk.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from autoreorder.job.children import Child, command_for
from autoreorder.model.compiled import is_missing_from_cache
from autoreorder.model.problem import Node, Nodes, Problem
from autoreorder.model.simulator import Schedule
from autoreorder.model.vectors import identity, zeros
from autoreorder.solvers.anneal.annealing import Annealing, Energy, anneal, new_state

_children: list[Child] = []


@contextmanager
def annealer_compiled_meanwhile() -> Iterator[None]:
    with ExitStack() as running:
        if not _children and sys.executable and is_missing_from_cache(anneal):
            with suppress(OSError):  # if it fails, this process compiles for itself and shows why
                _children.append(running.enter_context(Child(command_for(__name__, "_serve"))))
                running.callback(_children.clear)
        yield


def wait_for_annealer() -> None:
    for child in list(_children):
        child.wait()


def _compile() -> None:
    """Anneals one node, and calls no other compiled function."""
    none = zeros(1)
    start = Schedule(Problem(Nodes.of([Node()])), identity(1), none, 0, 0, none, none, none, none)
    objective = Energy((1.0, 0.0), (0, 0), 0.0, 0, 0.0, 1.0, True, 0.0, 0)
    run = Annealing(0, 1, 0, 0.0, 1.0, 1, False, False)
    anneal(start.problem.arrays, new_state(start, start, 0), False, none, objective, run, none, identity(1))


def _serve(_request: bytes) -> bytes:
    gc.disable()  # numba's objects all stay alive
    _compile()
    return b""
