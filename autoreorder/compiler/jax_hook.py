"""Puts a pass into JAX's post-scheduler hook, and keeps JAX's caches from going around it.

`jax.extend.xla` would start the backends, after which `jax.distributed.initialize` fails. So the pass is registered
through the two calls that it makes, on each plugin as JAX loads it.
"""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from autoreorder.compiler.host_check import HostCheck
from autoreorder.compiler.reorder_pass import ReorderPass, settings_digest
from autoreorder.errors import AutoreorderError
from autoreorder.hlo.proto_reader import decode_module, parse_proto

_logger = logging.getLogger(__name__)

_OLDEST_JAX = (0, 11, 2)
_NAME, _POST_SCHEDULER = "autoreorder", 1
_GPU_PLATFORMS = ("cuda", "rocm")


@dataclass(eq=False)
class Hook:
    reorder: ReorderPass
    check_hosts: bool
    former_cache_hook: Callable[[], str]
    plugins: list[Any] = field(default_factory=list)  # those that have it

    def __call__(self, data: bytes) -> bytes | None:
        reordered = self.reorder(data)
        if self.check_hosts:
            _compare_with_other_hosts(data, reordered)
        return reordered


_active: Hook | None = None


def require_working_jax() -> None:
    needed = f"autoreorder.jax needs JAX and jaxlib {'.'.join(map(str, _OLDEST_JAX))} or newer, and so Python 3.12"
    try:
        import jax
        from jaxlib import version
    except ImportError as error:
        raise AutoreorderError(f"{needed}, but JAX cannot be imported: {error}") from error
    if min(jax.__version_info__, version.__version_info__) < _OLDEST_JAX:
        raise AutoreorderError(
            f"{needed}, but this is JAX {jax.__version__} with jaxlib {version.__version__}. Older ones have no "
            "compiler hook, or silently lose buffer donation when a hook changes a module"
        )


def attach(reorder: ReorderPass, check_hosts: bool) -> Hook:
    global _active
    import jax

    detach()
    _show_log()
    try:
        from jax._src import cache_key, xla_bridge
        from jax._src.lib import _xla

        hook = Hook(reorder, check_hosts, cache_key.custom_hook)
        add_plugin_callback = xla_bridge.register_plugin_callbacks
        _xla.register_xla_transform(_NAME, _POST_SCHEDULER, hook)  # for the CPU, which is no plugin
    except (ImportError, AttributeError, TypeError) as error:
        raise AutoreorderError(f"could not register the pass with JAX {jax.__version__}: {error}") from error
    _active = hook
    settings = settings_digest(reorder)
    cache_key.custom_hook = lambda: f"{hook.former_cache_hook()} autoreorder {settings}"
    jax.clear_caches()  # what was compiled before would keep XLA's order
    if not _has_gpu_plugin():
        _logger.warning("JAX has no GPU plugin, so the pass is registered for the CPU alone, where nothing overlaps")
    try:
        add_plugin_callback(lambda c_api: _register_with_gpu_plugins(hook))
    except AutoreorderError:
        detach()
        raise
    return hook


def detach(only: Hook | None = None) -> None:
    """With `only`, a later installation is left in place."""
    global _active
    if _active is None or only not in (None, _active):
        return
    import jax
    from jax._src import cache_key
    from jax._src.lib import _xla

    hook, _active = _active, None
    _xla.clear_xla_transform(_NAME, _POST_SCHEDULER)
    for plugin in hook.plugins:
        _xla.clear_xla_transform_c_api(plugin, _NAME, _POST_SCHEDULER)
    cache_key.custom_hook = hook.former_cache_hook
    jax.clear_caches()


def _register_with_gpu_plugins(hook: Hook) -> None:
    """A failure is an error: a host that went on with XLA's order would hang the others."""
    from jax._src.lib import _jax, _xla

    if hook is not _active or hook.plugins:
        return
    for platform in filter(_jax.pjrt_plugin_loaded, _GPU_PLATFORMS):
        try:
            plugin = _jax.get_pjrt_plugin(platform)
            _xla.register_xla_transform_c_api(plugin, _NAME, _POST_SCHEDULER, hook)
        except Exception as error:
            raise AutoreorderError(f"could not register the pass with JAX's {platform} plugin: {error}") from error
        hook.plugins.append(plugin)


def _has_gpu_plugin() -> bool:
    return importlib.util.find_spec("jax_plugins") is not None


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


def _compare_with_other_hosts(data: bytes, reordered: bytes | None) -> None:
    import jax
    from jax._src.distributed import global_state as job

    if job.client is None or job.num_processes < 2:
        return
    grid = decode_module(data, "the module").device_assignment
    if grid.replica_count * grid.computation_count <= jax.local_device_count():
        return
    before = parse_proto(data)
    _host_check(job.client, job.process_id, job.num_processes).confirm(
        before, parse_proto(reordered) if reordered else before
    )


_host_check = cache(HostCheck)  # one for each job, so that its count of compiles outlives an installation
