"""One run of an executable, and what is kept of its results to compare them."""

from __future__ import annotations

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from .arguments import on_host

_SAMPLE = 1 << 14  # elements of each shard, evenly spaced, from which the size of a difference is estimated


class Fingerprint(NamedTuple):
    """Of one result's shards in this process."""

    digest: bytes
    sample: Any


def execute(executable: Any, arguments: list[Any]) -> tuple[float, list[list[Any]]]:
    """Microseconds, and the shards of each result."""
    began = time.perf_counter()
    results = jax.block_until_ready(executable.execute_sharded(arguments).disassemble_into_single_device_arrays())
    return (time.perf_counter() - began) * 1e6, results


def fingerprints(results: list[list[Any]]) -> list[Fingerprint]:
    """It empties `results`, so that the host holds only one of them at a time."""
    found = []
    with ThreadPoolExecutor() as threads:  # copying and hashing release the GIL
        while results:
            digests, samples = zip(*threads.map(_of_shard, results.pop()), strict=True)
            found.append(Fingerprint(b"".join(digests), np.concatenate(samples)))
    return found[::-1]


def _of_shard(shard: Any) -> Fingerprint:
    with jax.transfer_guard("allow"):
        flat = np.ascontiguousarray(on_host(shard)).reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE | 1]  # an odd stride meets every column of a power of two
    wide = sample.astype(np.complex128 if flat.dtype.kind == "c" else np.float64)
    return Fingerprint(hashlib.sha256(flat.view(np.uint8)).digest(), wide)


def differing(a: list[Fingerprint], b: list[Fingerprint]) -> set[int]:
    return {at for at, (first, second) in enumerate(zip(a, b, strict=True)) if first.digest != second.digest}


def relative_difference(a: Fingerprint, b: Fingerprint) -> float:
    """The norm of the samples' difference over the larger of their norms. 1 if they are finite in different places."""
    is_finite = np.isfinite(a.sample)
    if (is_finite != np.isfinite(b.sample)).any():
        return 1.0
    first, second = a.sample[is_finite], b.sample[is_finite]
    scale = max(np.linalg.norm(first), np.linalg.norm(second))
    return float(np.linalg.norm(first - second) / scale) if scale else 0.0
