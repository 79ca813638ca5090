"""Runs autoreorder inside JAX's compiler, on stock jaxlib.

import autoreorder.jax
autoreorder.jax.install(cluster="dgx-h100")
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import Any

__all__ = ["install", "uninstall"]


def install(*, check_hosts: bool = False, **options: Any) -> AbstractContextManager[object]:
    """Reorders every program that JAX compiles from now on, until `uninstall` or the end of a `with` block.

    It takes the options of `autoreorder.ReorderPass`, and replaces an earlier installation. With `check_hosts`, the
    processes of a `jax.distributed` job compare their orders of collectives, and a difference fails the compile.
    It starts no backend, so it may come before `jax.distributed.initialize`.
    """
    from autoreorder.compiler import jax_hook
    from autoreorder.compiler.reorder_pass import ReorderPass

    jax_hook.require_working_jax()
    hook = jax_hook.attach(ReorderPass(**options), check_hosts)
    scope = ExitStack()
    scope.callback(jax_hook.detach, hook)
    return scope


def uninstall() -> None:
    """Programs get XLA's own order again. Does nothing if nothing is installed."""
    from autoreorder.compiler import jax_hook

    jax_hook.detach()
