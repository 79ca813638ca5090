"""Puts a pass into JAX's post-scheduler hook, and takes it out again.

`jax.extend.xla` would start the backends, after which `jax.distributed.initialize` fails. So the pass is registered
through the two calls that it makes, on each plugin as JAX loads it.
"""

from __future__ import annotations

import importlib
import importlib.util
import logging
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from .releases import release_of
from .wire import Message

OLDEST_JAX = (0, 11, 2)
_NAME, _POST_SCHEDULER = "autoreorder", 1
_MODULE_NAME = 1  # its field in an `HloModuleProto`
_GPU_PLATFORMS = ("cuda", "rocm")
_WHY_NOT_OLDER = "Older ones have no compiler hook, or silently lose buffer donation when a hook changes a module"
# On JAX, and not here: a job under `run` that also calls `install` has this file loaded twice.
_ACTIVE = "_autoreorder_hook"

Pass = Callable[[bytes], bytes | None]  # from a scheduled `HloModuleProto` to another, or to None for the same


@dataclass(eq=False)
class _Compile:
    name: str
    on_module: Pass
    thread: int = field(default_factory=threading.get_ident)
    error: BaseException | None = None


class Hook:
    """XLA hands it a module and nothing else. So whoever starts a compile says what is to become of its module."""

    def __init__(self, error: type[Exception]) -> None:
        self.error = error
        self.on_program: Callable[[], None] | None = None  # only the launcher's hook has one
        self.beneath: Hook | None = None  # the launcher's, which comes back when this one leaves
        self._plugins: list[Any] = []  # those that have it
        self._patches: list[tuple[Any, str, Any, Any]] = []  # the owner, the name, what it had and what it has
        self._compiles: list[_Compile] = []  # those in progress

    def __call__(self, module_proto: bytes, *_further: object, **_named: object) -> bytes | None:
        data = bytes(module_proto)
        compile_ = self._compile_of(Message(data).text(_MODULE_NAME))
        if compile_ is None:
            return self.on_stray_module(data, is_candidate=bool(self._compiles))
        try:
            return compile_.on_module(data)
        except BaseException as error:
            compile_.error = error
            raise

    def compile_with(self, name: str, compile_: Callable[[], Any], on_module: Pass) -> Any:
        """Calls `compile_`, and has `on_module` answer for the program `name`. What that raises is raised here."""
        self._compiles.append(started := _Compile(name, on_module))
        try:
            return compile_()
        except Exception:
            if started.error:  # XLA has made an error of its own out of it
                raise started.error from None
            raise
        finally:
            self._compiles.remove(started)

    def on_stray_module(self, data: bytes, is_candidate: bool) -> bytes | None:
        """For a compile that did not start in `compile_with`. During one that did, it may be autotuning's."""
        raise NotImplementedError

    def wrap_jax(self) -> None:
        """Makes the calls of `wrap` that this hook needs."""
        raise NotImplementedError

    def log(self, level: int, message: str) -> None:
        raise NotImplementedError

    def attach(self) -> None:
        import jax

        setattr(jax, _ACTIVE, self)
        try:
            from jax._src import xla_bridge
            from jax._src.lib import _xla

            self.wrap_jax()
            _xla.register_xla_transform(_NAME, _POST_SCHEDULER, self)  # for the CPU, which is no plugin
            jax.clear_caches()  # what was compiled before would keep XLA's order
            xla_bridge.register_plugin_callbacks(lambda **_: self._register_with_gpu_plugins())
        except (ImportError, AttributeError, TypeError) as error:
            setattr(jax, _ACTIVE, None)
            self._unwrap()
            raise self.error(f"could not register the pass with JAX {jax.__version__}: {error}") from error
        except self.error:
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

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Until `detach`, a call of `owner.name` is one of `around`, with the former function as a first argument."""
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
            if release_of(version) < OLDEST_JAX:
                raise self.error(f"{_needs('a GPU plugin of JAX')}, but {name} is {version}. {_WHY_NOT_OLDER}")
        for platform in filter(_jax.pjrt_plugin_loaded, _GPU_PLATFORMS):
            try:
                plugin = _jax.get_pjrt_plugin(platform)
                _xla.register_xla_transform_c_api(plugin, _NAME, _POST_SCHEDULER, self)
            except Exception as error:
                raise self.error(f"could not register the pass with JAX's {platform} plugin: {error}") from error
            self._plugins.append(plugin)

    def _compile_of(self, name: str) -> _Compile | None:
        """XLA replaces a name's odd characters. It calls on the compile's thread, but does not promise to."""
        letters = partial(re.sub, r"[^A-Za-z0-9]", "")
        named = [each for each in self._compiles.copy() if letters(each.name) == letters(name)]
        if own := [each for each in named if each.thread == threading.get_ident()]:
            return own[-1]
        if len(named) > 1:
            raise self.error(f"{name} is being compiled twice at once; compile one at a time")
        return named[0] if named else None


def active() -> Any:
    """The hook that is attached, or None."""
    return getattr(sys.modules.get("jax"), _ACTIVE, None)


def attach(hook: Hook) -> None:
    """In the place of any other."""
    if former := active():
        hook.beneath = former if former.on_program else former.beneath
        former.detach()
    if hook.beneath and hook.beneath.on_program:
        hook.beneath.on_program()
        hook.log(logging.WARNING, "the job calls `install`, whose options replace those of `autoreorder run`")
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
    if min(jax.__version_info__, release_of(version.__version__)) < OLDEST_JAX:
        raise error(f"{needed}, but this is JAX {jax.__version__} with jaxlib {version.__version__}. {_WHY_NOT_OLDER}")


def _needs(what: str) -> str:
    return f"autoreorder needs {what} {'.'.join(map(str, OLDEST_JAX))} or newer"


def _plugin_versions() -> dict[str, str]:
    """Of the GPU plugins that JAX has loaded. JAX itself goes on with one that is older than jaxlib."""
    loaded = [name for name in sys.modules.copy() if re.fullmatch(r"jax_plugins\.xla_(cuda|rocm)\w*", name)]
    stated = [name for name in loaded if importlib.util.find_spec(f"{name}.version")]
    return {name: importlib.import_module(f"{name}.version").__version__ for name in stated}
