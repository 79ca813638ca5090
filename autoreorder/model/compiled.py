"""The one way in which hot loops are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def _compile(function: Function, **options: bool) -> Function:
    # Without numba's runtime a function cannot allocate, and pays no reference counting on the arrays that it takes.
    options |= {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy", **options)(function))
    except RuntimeError:  # no writable place for a cache
        return cast(Function, numba.njit(error_model="numpy", **options)(function))


def compiled(function: Function) -> Function:
    """Machine code, cached on disk, that releases the GIL. The caller provides every array."""
    return _compile(function)


def compiled_helper(function: Function) -> Function:
    """For a function that only compiled code calls: it is merged into its callers."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))
