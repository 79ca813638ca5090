"""Puts a pass into JAX's post-scheduler hook, and keeps JAX's caches from going around it.

`jax.extend.xla` would start the backends, after which `jax.distributed.initialize` fails. So the pass is registered
through the two calls that it makes, on each plugin as JAX loads it.

XLA hands the pass a module and nothing else. So two functions of `jax._src.compiler` are wrapped as well: one sees a
compile's options, and the other sees every program, also those that come from a cache.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import logging
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from typing import Any

from .compile_facts import Facts, pool_percent, read_facts
from .dispatch import KEPT, Answer, Dispatcher
from .host_check import COMPILED, FAILED, PRECOMPILED, HostCheck, Report, identify
from .outline import outline_of

OLDEST_JAX = (0, 11, 2)
_NAME, _POST_SCHEDULER = "autoreorder", 1
_GPU_PLATFORMS = ("cuda", "rocm")
_WHY_NOT_OLDER = "Older ones have no compiler hook, or silently lose buffer donation when a hook changes a module"
# On JAX, and not here: a job under `run` that also calls `install` has this file loaded twice.
_ACTIVE = "_autoreorder_hook"


@dataclass(eq=False)
class _Compile:
    name: str
    facts: Facts
    thread: int = field(default_factory=threading.get_ident)
    answer: Answer | None = None
    interruption: BaseException | None = None


class Hook:
    def __init__(self, dispatcher: Dispatcher, check_hosts: bool, error: type[Exception]) -> None:
        self.dispatcher, self._check_hosts, self._error = dispatcher, check_hosts, error
        self.on_program: Callable[[], None] | None = None  # only the launcher's hook has one
        self.beneath: Hook | None = None  # the launcher's, which comes back when this one leaves
        self._plugins: list[Any] = []  # those that have it
        self._patches: list[tuple[Any, str, Any, Any]] = []  # the owner, the name, what it had and what it has
        self._compiles: list[_Compile] = []  # those in progress
        self._thread = threading.local()

    def __call__(self, module_proto: bytes, *_further: object, **_named: object) -> bytes | None:
        import jax

        if self.on_program:
            self.on_program()
        data = bytes(module_proto)
        outline = outline_of(data)
        compile_ = self._compile_of(outline.name)
        if compile_ is None and self._compiles and not outline.has_async:
            return None  # a candidate of autotuning
        if compile_ is None:
            return self.dispatcher(data, outline, Facts("", jax.__version__)).module
        try:
            compile_.answer = self.dispatcher(data, outline, compile_.facts)
        except (KeyboardInterrupt, SystemExit) as interruption:
            compile_.interruption = interruption
            raise
        return compile_.answer.module

    def attach(self) -> None:
        import jax

        try:
            from jax._src import cache_key, compiler, xla_bridge
            from jax._src.lib import _xla

            self._wrap(cache_key, "custom_hook", self._cache_key)
            self._wrap(compiler, "compile_or_get_cached", self._get_program)
            self._wrap(compiler, "backend_compile_and_load", self._compile)
            add_plugin_callback = xla_bridge.register_plugin_callbacks
            _xla.register_xla_transform(_NAME, _POST_SCHEDULER, self)  # for the CPU, which is no plugin
        except (ImportError, AttributeError, TypeError) as error:
            self._unwrap()
            raise self._error(f"could not register the pass with JAX {jax.__version__}: {error}") from error
        setattr(jax, _ACTIVE, self)
        atexit.register(self.dispatcher.warn_of_unused_options)
        jax.clear_caches()  # what was compiled before would keep XLA's order
        try:
            add_plugin_callback(lambda **_: self._register_with_gpu_plugins())
        except self._error:
            self.detach()
            raise

    def detach(self) -> None:
        import jax
        from jax._src.lib import _xla

        setattr(jax, _ACTIVE, None)
        _xla.clear_xla_transform(_NAME, _POST_SCHEDULER)
        while self._plugins:
            _xla.clear_xla_transform_c_api(self._plugins.pop(), _NAME, _POST_SCHEDULER)
        self._unwrap()
        jax.clear_caches()
        atexit.unregister(self.dispatcher.warn_of_unused_options)
        self.dispatcher.warn_of_unused_options()

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        inner = getattr(owner, name)

        @wraps(inner)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            return (partial(around, inner) if active() is self else inner)(*arguments, **named)

        setattr(owner, name, wrapper)
        self._patches.append((owner, name, inner, wrapper))

    def _unwrap(self) -> None:
        """A wrapper that others have since wrapped stays, and does nothing."""
        while self._patches:
            owner, name, inner, wrapper = self._patches.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, inner)

    def _register_with_gpu_plugins(self) -> None:
        """A failure is an error: a host that went on with XLA's order would hang the others."""
        from jax._src.lib import _jax, _xla

        if active() is not self or self._plugins:
            return
        for name, version in _plugin_versions().items():
            if _numbers(version) < OLDEST_JAX:
                raise self._error(f"{_needs('a GPU plugin of JAX')}, but {name} is {version}. {_WHY_NOT_OLDER}")
        for platform in filter(_jax.pjrt_plugin_loaded, _GPU_PLATFORMS):
            try:
                plugin = _jax.get_pjrt_plugin(platform)
                _xla.register_xla_transform_c_api(plugin, _NAME, _POST_SCHEDULER, self)
            except Exception as error:
                raise self._error(f"could not register the pass with JAX's {platform} plugin: {error}") from error
            self._plugins.append(plugin)

    def _cache_key(self, inner: Callable[[], str]) -> str:
        key, ours = inner(), f" autoreorder {self._digest()}"
        return key if ours in key else key + ours

    def _digest(self) -> str:
        """Of all that decides the order of the program that this thread is getting, and is not in JAX's own key."""
        settings = self.dispatcher.settings
        return settings.digest + (f" {getattr(self._thread, 'pool_percent', '')}%" if settings.fits_device else "")

    def _get_program(self, inner: Any, backend: Any, program: Any, devices: Any, *further: Any, **named: Any) -> Any:
        """Around `compile_or_get_cached`."""
        from jax._src import cache_key

        if self.on_program:
            self.on_program()
        self._thread.pool_percent = pool_percent(backend)
        settings, name = self._digest(), _name_of(program)
        if settings not in cache_key.custom_hook():  # the job has put its own function there
            self._wrap(cache_key, "custom_hook", self._cache_key)
        check, processes = _host_check_for(devices) if self._check_hosts else (None, set())
        identity = identify(program, [device.id for device in devices.flat]) if check else ""
        self._thread.answer = None
        try:
            executable = inner(backend, program, devices, *further, **named)
        except Exception:
            if check:
                check.publish(identity, Report(FAILED, settings))
            raise
        answer = self._thread.answer
        report = Report(PRECOMPILED, settings)
        if answer is None:
            self.dispatcher.note_precompiled(name)
        else:
            report = Report(COMPILED, settings, answer.collectives, answer.moves_collectives)
        if check:
            self._compare(name, check, identity, processes, report)
        return executable

    def _compare(self, name: str, check: HostCheck, identity: str, processes: set[int], report: Report) -> None:
        fault, absent = check.confirm(identity, processes, report)
        if fault:
            raise self._error(f"{name}: {fault}")
        if absent:
            self.dispatcher.log(
                logging.WARNING,
                f"{name}: the order of collectives was compared on only {len(processes) - len(absent)} of "
                f"{len(processes)} processes. Process {absent[0]} did not report within {check.patience:.0f} s: if it "
                "runs without autoreorder, the job will hang",
            )

    def _compile(
        self, inner: Any, backend: Any, program: Any, devices: Any, options: Any, *further: Any, **named: Any
    ) -> Any:
        """Around `backend_compile_and_load`."""
        import jax

        if backend.platform == "gpu" and not self._plugins:
            self._register_with_gpu_plugins()  # the job has loaded the plugin by hand
        facts = replace(read_facts(backend.platform, jax.__version__, options), pool_percent=pool_percent(backend))
        compile_ = _Compile(_name_of(program), facts)
        self._compiles.append(compile_)
        try:
            executable = inner(backend, program, devices, options, *further, **named)
        except Exception:
            if compile_.interruption:  # XLA has made an error of it
                raise compile_.interruption from None
            raise
        finally:
            self._compiles.remove(compile_)
        if compile_.answer is None:
            self.dispatcher.say_once(
                logging.WARNING,
                f"XLA compiled a program for the platform {backend.platform} without calling the pass. It runs only "
                "for GPUs and CPUs, and not under xla_disable_all_hlo_passes or xla_enable_hlo_passes_only",
            )
        elif backend.platform == "gpu":
            self.dispatcher.note_gpu(devices[0].device_kind)
        self._thread.answer = compile_.answer or Answer(KEPT, "XLA did not call the pass")
        return executable

    def _compile_of(self, name: str) -> _Compile | None:
        """XLA may call from a thread of its own, and replaces a name's odd characters."""
        letters = partial(re.sub, r"[^A-Za-z0-9]", "")
        named = [each for each in self._compiles.copy() if letters(each.name) == letters(name)]
        found = [each for each in named if each.thread == threading.get_ident()] or named
        if len({each.facts for each in found}) > 1:
            raise self._error(f"{name} is being compiled twice at once under different flags; compile one at a time")
        return found[-1] if found else None


def active() -> Hook | None:
    return getattr(sys.modules.get("jax"), _ACTIVE, None)


def attach(hook: Hook) -> None:
    """In the place of any other."""
    if former := active():
        hook.beneath = former if former.on_program else former.beneath
        former.detach()
    if hook.beneath and hook.beneath.on_program:
        hook.beneath.on_program()
        hook.dispatcher.log(
            logging.WARNING, "the job calls `install`, whose options replace those of `autoreorder run`"
        )
    hook.attach()


def detach(only: Hook | None = None) -> None:
    """With `only`, a later installation is left in place. The launcher's always is."""
    hook = active()
    if hook is None or hook.on_program or only not in (None, hook):
        return
    hook.detach()
    if hook.beneath:
        hook.beneath.attach()


def require_working_jax(error: type[Exception]) -> None:
    needed = f"{_needs('JAX and jaxlib')}, and so Python 3.12"
    try:
        import jax
        from jaxlib import version
    except ImportError as cause:
        raise error(f"{needed}, but JAX cannot be imported: {cause}") from cause
    if min(jax.__version_info__, _numbers(version.__version__)) < OLDEST_JAX:
        raise error(f"{needed}, but this is JAX {jax.__version__} with jaxlib {version.__version__}. {_WHY_NOT_OLDER}")


def _needs(what: str) -> str:
    return f"autoreorder needs {what} {'.'.join(map(str, OLDEST_JAX))} or newer"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _plugin_versions() -> dict[str, str]:
    """Of the GPU plugins that JAX has loaded. JAX itself goes on with one that is older than jaxlib."""
    loaded = [name for name in sys.modules.copy() if re.fullmatch(r"jax_plugins\.xla_(cuda|rocm)\w*", name)]
    stated = [name for name in loaded if importlib.util.find_spec(f"{name}.version")]
    return {name: importlib.import_module(f"{name}.version").__version__ for name in stated}


def _name_of(program: Any) -> str:
    from jax._src.lib.mlir import ir

    return str(ir.StringAttr(program.operation.attributes["sym_name"]).value)


def _host_check_for(devices: Any) -> tuple[HostCheck | None, set[int]]:
    """With the processes that own the devices. Absent GPUs may name processes that the job does not have."""
    from jax._src.distributed import global_state as job

    processes = {device.process_index for device in devices.flat if device.process_index < job.num_processes}
    if job.client is None or len(processes) < 2 or job.process_id not in processes:
        return None, processes
    return _host_check(job.client, job.process_id), processes


_host_check = cache(HostCheck)  # one for each job, so that its count of programs outlives an installation
