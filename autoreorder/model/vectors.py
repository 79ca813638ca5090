"""Arrays of 64-bit integers, which is all that compiled code takes, and the few ways to make them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def integers(values: Sequence[int] | NDArray[np.integer]) -> Integers:
    return np.array(values, np.int64)


def columns(rows: Iterable[tuple[int, ...]], width: int = 2) -> Integers:
    return np.array(list(rows), np.int64).reshape(-1, width).T


def zeros(*shape: int) -> Integers:
    return np.zeros(shape, np.int64)


def identity(count: int) -> Integers:
    return np.arange(count, dtype=np.int64)


def positions(order: Integers) -> Integers:
    found = np.empty_like(order)
    found[order] = identity(len(order))
    return found
