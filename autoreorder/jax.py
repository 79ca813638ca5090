"""Runs autoreorder inside JAX's compiler, on stock jaxlib.

import autoreorder.jax
autoreorder.jax.install(cluster="dgx-h100")
"""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autoreorder.errors import AutoreorderError, InputError

if TYPE_CHECKING:
    from autoreorder.files import PathLike
    from cost_models import Cluster

__all__ = ["install", "mock_devices", "uninstall"]


class Installation(ExitStack):
    """Leaving it as a `with` block uninstalls the pass. `records` grows by one for each module that JAX compiles."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        super().__init__()
        self.records = records


def install(*, check_hosts: bool = True, trial: bool = False, cache: bool = True, **options: Any) -> Installation:
    """Reorders every program that JAX compiles from now on, until `uninstall` or the end of a `with` block.

    It takes the options of `autoreorder.ReorderPass`, and replaces an earlier installation. It needs none: the
    machine is read from the job, and a step that does not fit is made to. It starts no backend, and is best called
    before JAX starts one, as it can then size JAX's pools. Without `check_hosts`, each process decides alone.
    With `trial`, a step's first call times XLA's executable and ours, compares their results, and keeps the faster.
    """
    from autoreorder.compiler.reorder_pass import ReorderPass
    from autoreorder.job import hook as jax_hook
    from autoreorder.job.dispatch import OFF_SWITCH, is_switched_off
    from autoreorder.job.job import Job

    _show_log()
    if is_switched_off():
        logging.getLogger(__name__).info("%s is set, so programs keep XLA's order", OFF_SWITCH)
        return Installation([])
    jax_hook.require_working_jax(AutoreorderError)
    reorder = ReorderPass(cache=cache, **options)
    dispatcher = reorder._dispatcher
    features = dispatcher.settings.features | ({"trial": True} if trial else {})
    dispatcher.settings = replace(dispatcher.settings, checks_hosts=check_hosts, features=features)
    hook = Job(dispatcher, reorder._solver.ask, AutoreorderError)
    jax_hook.attach(hook)
    installation = Installation(reorder.records)
    installation.callback(jax_hook.detach, hook)
    return installation


def uninstall() -> None:
    """Programs get XLA's own order again. Does nothing if nothing is installed."""
    from autoreorder.job import hook as jax_hook

    jax_hook.detach()


def mock_devices(cluster: Cluster | PathLike, nodes: int, *, gpu_target_config: PathLike | None = None) -> list[Any]:
    """The GPUs of `nodes` nodes of a cluster, to build a mesh from. Programs compile for them, but cannot run.

    It needs the `compiler` extra and no GPU. Compile with `xla_gpu_autotune_level` at 0, as autotuning needs one.
    A GPU whose description is not shipped takes `gpu_target_config`: a folder that XLA dumped to on that GPU, or the
    file of that name in it. Unless `JAX_PLATFORMS` is set, JAX's own devices become the CPU.
    """
    from autoreorder.compiler.mock_devices import target_config, topology
    from autoreorder.job.mock_gpus import devices_of
    from autoreorder.options import Options

    loaded = Options(cluster=cluster).cluster  # type: ignore[arg-type]
    return devices_of(target_config(loaded, gpu_target_config), topology(loaded, nodes), InputError)


def _show_log() -> None:
    """One line for each reordered module is worth seeing, unless the program has set up logging for itself."""
    logger = logging.getLogger("autoreorder")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("autoreorder: %(message)s"))
        handler.addFilter(lambda _: not logging.root.handlers)
        logger.addHandler(handler)
