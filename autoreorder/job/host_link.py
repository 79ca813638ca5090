"""Measures the link between the GPUs and their host, with all of a node's GPUs copying at once.

A node may have a process for each GPU. Those need not talk: the node's clock tells all of them which way to copy.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .machine import LINK

PROBE_BYTES = 128 << 20  # for each GPU and direction. The pinned pool keeps what it is given, so it is small.
PHASE_SECONDS = 0.25
_ROUNDS = 4
_GRID = 1.1  # rates are rounded down to its powers

HostCopy = Callable[[], Any]  # starts copies, and returns their arrays


def measure(devices: Sequence[Any]) -> dict[str, float]:
    """The `LINK` fields of a `Machine`. On a thread of its own, since the caller's may be tracing a function."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_measure, devices).result()


def _measure(devices: Sequence[Any]) -> dict[str, float]:
    import jax
    import numpy as np

    meshes = [jax.sharding.Mesh([each], ["gpu"]) for each in devices]

    def copy(arrays: list[Any], memory: str) -> list[Any]:
        places = [jax.NamedSharding(mesh, jax.P(), memory_kind=memory) for mesh in meshes]
        return [jax.device_put(array, place, may_alias=False) for array, place in zip(arrays, places, strict=True)]

    on_gpus = copy([np.ones(PROBE_BYTES, np.uint8)] * len(devices), "device")
    on_host = jax.block_until_ready(copy(on_gpus, "pinned_host"))
    to_gpu, to_host = partial(copy, on_host, "device"), partial(copy, on_gpus, "pinned_host")
    phases: list[HostCopy] = [to_gpu, to_host, lambda: (to_gpu(), to_host())]
    jax.block_until_ready(phases[-1]())  # the first copy pays for pinning
    seconds: list[list[float]] = [[] for _ in phases]
    end = time.time() + _ROUNDS * len(phases) * PHASE_SECONDS
    while time.time() < end or not all(seconds):
        phase = int(time.time() / PHASE_SECONDS) % len(phases) if time.time() < end else seconds.index([])
        began = time.perf_counter()
        jax.block_until_ready(phases[phase]())
        seconds[phase].append(time.perf_counter() - began)
    up, down, both = map(statistics.median, seconds)
    duplex = min(max(round(max(up, down) / both * 20) / 20, 0.05), 1.0)
    return dict(zip(LINK, (_rounded(PROBE_BYTES / up / 1e9), _rounded(PROBE_BYTES / down / 1e9), duplex), strict=True))


def _rounded(rate: float) -> float:
    return float(f"{_GRID ** math.floor(math.log(rate, _GRID)):.3g}")
