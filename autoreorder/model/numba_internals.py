"""Compiles sooner and loads faster than plain numba, through its private parts. Only `compiled.py` may import it."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from autoreorder.model import problem

# Without numba's runtime a function cannot allocate, and pays no reference counting on the arrays that it takes.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "no_rewrites": True, "error_model": "numpy"}


def compiled(function: Any) -> Any:
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher.compile = _lightly_optimized()(dispatcher.compile)
    with suppress(RuntimeError):  # no writable place for a cache
        dispatcher._cache = _Cache(function)
    return dispatcher


def compiled_helper(function: Any) -> Any:
    return register_jitable(forceinline=True, pipeline_class=_HelperCompiler, **_OPTIONS)(function)


def is_missing_from_cache(function: Any) -> bool:
    return not function.overloads and isinstance(function._cache, _Cache) and function._cache.is_empty()


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """numba would optimize a helper and emit its machine code once for each level of callers, and use only the last."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # the copy that callers get
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_specific()


@contextmanager
def _lightly_optimized() -> Iterator[None]:
    """Our loops chase indices, so LLVM's higher levels gain them nothing, and take a fifth longer to compile."""
    with global_compiler_lock:  # so that no code of the user's is compiled meanwhile
        usual = numba.config.OPT, numba.config.LOOP_VECTORIZE
        numba.config.OPT, numba.config.LOOP_VECTORIZE = type(usual[0])(1), 0
        try:
            yield
        finally:
            numba.config.OPT, numba.config.LOOP_VECTORIZE = usual


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's own fails on a damaged or read-only file, and misses a change to a helper in another file."""

    def is_empty(self) -> bool:
        try:
            return not self._cache_file._load_index()
        except Exception:  # damaged or unreadable, which `load_overload` deals with
            return False

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # numba would first import its whole compiler, which code without its runtime does not need.
            return self._load_overload(signature, context)
        except Exception:  # a damaged pickle may raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, code: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, code)

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        modules = {problem, *map(inspect.getmodule, _with_helpers(self._py_func))}
        sources = "".join(sorted(inspect.getsource(module) for module in modules if module))
        return *super()._index_key(signature, codegen), hashlib.sha256(sources.encode()).hexdigest()


def _with_helpers(function: Any) -> Iterator[Any]:
    yield function
    for name in function.__code__.co_names:
        if inspect.isfunction(helper := function.__globals__.get(name)):
            yield from _with_helpers(helper)
