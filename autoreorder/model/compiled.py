"""The one way in which hot loops are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Any other release gets plain numba, which gives the same results. Run tests/model before adding one.
TESTED_NUMBA_RELEASES = ("0.68.",)
_IS_TESTED = numba.__version__.startswith(TESTED_NUMBA_RELEASES)
if _IS_TESTED:
    from autoreorder.model import numba_internals


def compiled(function: Function) -> Function:
    """Machine code, cached on disk, that releases the GIL. The caller provides every array."""
    if _IS_TESTED:
        return cast(Function, numba_internals.compiled(function))
    try:
        return cast(Function, numba.njit(nogil=True, error_model="numpy", cache=True)(function))
    except RuntimeError:  # no writable place for a cache
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))


def compiled_helper(function: Function) -> Function:
    """It is merged into the compiled code that calls it. Called from Python, it stays Python."""
    helper = numba_internals.compiled_helper if _IS_TESTED else register_jitable(error_model="numpy")
    return cast(Function, helper(function))


def is_missing_from_cache(function: Callable[..., Any]) -> bool:
    """Whether a `compiled` function is known to have a cache, and to be neither there nor loaded."""
    return _IS_TESTED and numba_internals.is_missing_from_cache(function)
