"""The time of kernels and copies on one GPU. Element types are spelled as in HLO: `bf16`, `f8e4m3fn`, `f32`."""

from __future__ import annotations

import math
import re

from cost_models.cluster import Cluster
from cost_models.errors import CostModelError

_GB_PER_S = 1e3  # in bytes per microsecond
_TFLOPS = 1e6  # in operations per microsecond
_GEMM_TILES = ((128, 256), (256, 128), (128, 192), (192, 128), (128, 128), (128, 64), (64, 128))  # of the result
_GEMM_SETUP_DEPTH = 128  # a tile's prologue and epilogue take as long as this much more of the contracted dimension
_GEMM_HBM_SHARE = 0.92  # of the rate that a streaming kernel reaches
_SPLIT_OCCUPANCY = 0.5  # what a library reaches by splitting the contracted dimension, where there are few tiles
_FP8_SHARE = 0.95  # of bf16's efficiency that fp8 reaches
_ATTENTION_TILE = 128  # masked tiles of keys are skipped, but those on the mask's edge are computed whole
_ATTENTION_SETUP_KEYS = 1024  # what each query costs beside its keys, in keys
_BACKWARD_PRODUCTS, _FORWARD_PRODUCTS = 5, 2
_BACKWARD_SHARE = 0.83  # of the forward pass's rate
_HOST_COPY_LATENCY_US = 5.0


def kernel_us(cluster: Cluster, size_bytes: float, flops: float = 0, dtype: str = "f32") -> float:
    """A kernel that reads and writes `size_bytes` in all, and computes outside the tensor cores. Also a device copy."""
    _refuse_negative(size_bytes=size_bytes, flops=flops)
    tflops = cluster.fp64_tflops if dtype in ("f64", "c128") else cluster.fp32_tflops
    return cluster.kernel_launch_us + _overlapped(flops / (tflops * _TFLOPS), _memory_us(cluster, size_bytes))


def gemm_us(
    cluster: Cluster, m: int, n: int, k: int, *, batch: int = 1, dtype: str = "bf16", size_bytes: float | None = None
) -> float:
    """`batch` products of m x k by k x n. `f32` is full precision; `tf32` is what XLA uses for it by default.

    `size_bytes` is the memory traffic, if it is not that of the three matrices in `dtype`.
    """
    _refuse_negative(m=m, n=n, k=k, batch=batch, size_bytes=size_bytes or 0)
    if size_bytes is None:
        size_bytes = batch * (m * k + k * n + m * n) * _bits(dtype) / 8
    occupancy = _occupancy(cluster.multiprocessors, m, n, batch)
    flops = 2 * batch * m * n * (k + _GEMM_SETUP_DEPTH) * (4 if dtype.startswith("c") else 1)
    compute_us = flops / (_matrix_tflops(cluster, dtype) * _TFLOPS * cluster.gemm_efficiency * occupancy)
    return cluster.kernel_launch_us + _overlapped(compute_us, _memory_us(cluster, size_bytes) / _GEMM_HBM_SHARE)


def attention_us(
    cluster: Cluster,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_size: float,
    *,
    causal: bool = False,
    window: int | None = None,
    backward: bool = False,
    dtype: str = "bf16",
) -> float:
    """Flash attention. `window` is how many keys each query sees at most."""
    _refuse_negative(batch=batch, heads=heads, queries=queries, keys=keys, head_size=head_size, window=window or 0)
    seen = _keys_seen(queries, keys, causal, window, _ATTENTION_TILE)
    products = _BACKWARD_PRODUCTS / _BACKWARD_SHARE if backward else _FORWARD_PRODUCTS
    flops = 2 * products * batch * heads * queries * (seen + _ATTENTION_SETUP_KEYS) * head_size
    compute_us = flops / (_matrix_tflops(cluster, dtype) * _TFLOPS * cluster.attention_efficiency)
    size_bytes = (4 if backward else 2) * batch * heads * (queries + keys) * head_size * _bits(dtype) / 8
    return cluster.kernel_launch_us + _overlapped(compute_us, _memory_us(cluster, size_bytes))


def attention_flops(
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_size: float,
    *,
    causal: bool = False,
    window: int | None = None,
    backward: bool = False,
) -> float:
    """Those of the unmasked scores, as MFU counts them: the backward pass has twice the forward pass's."""
    seen = _keys_seen(queries, keys, causal, window, tile=0)
    return 2 * _FORWARD_PRODUCTS * (2 if backward else 1) * batch * heads * queries * seen * head_size


def host_copy_us(cluster: Cluster, size_bytes: float, *, to_host: bool = False, all_gpus: bool = False) -> float:
    """A copy from or to pinned host memory. With `all_gpus`, the node's other GPUs make the same copy meanwhile."""
    _refuse_negative(size_bytes=size_bytes)
    return _HOST_COPY_LATENCY_US + size_bytes / (
        cluster.host_copy_gb_per_s(to_host=to_host, all_gpus=all_gpus) * _GB_PER_S
    )


def _keys_seen(queries: int, keys: int, causal: bool, window: int | None, tile: int) -> float:
    """By one query, on average, if masked keys are skipped a `tile` at a time."""
    seen = float(keys)
    if causal:
        seen = min(keys, keys - min(queries, keys) / 2 + tile / 2)
    if window is not None and window < keys:
        seen = min(seen, window * (1 - window / keys / 2 if causal else 1) + tile)
    return seen


def _occupancy(multiprocessors: int, m: int, n: int, batch: int) -> float:
    """The share of the GPU that does useful work. Tiles run in waves, and the edges and the last wave are padded."""
    padded = min(
        math.ceil(batch * math.ceil(m / rows) * math.ceil(n / columns) / multiprocessors) * rows * columns
        for rows, columns in _GEMM_TILES
    )
    return max(batch * m * n / max(padded * multiprocessors, 1), _SPLIT_OCCUPANCY)


def _memory_us(cluster: Cluster, size_bytes: float) -> float:
    return size_bytes / (cluster.hbm_gb_per_s * cluster.hbm_efficiency * _GB_PER_S)


def _overlapped(compute_us: float, memory_us: float) -> float:
    """A roofline with a rounded corner: where the two are alike, neither hides the other entirely."""
    return math.pow(compute_us**4 + memory_us**4, 1 / 4)


def _matrix_tflops(cluster: Cluster, dtype: str) -> float:
    if dtype == "tf32":
        return cluster.tf32_tflops
    if dtype in ("f64", "c128"):
        return cluster.fp64_tflops
    bits = _bits(dtype)
    if bits <= 8:
        return max(cluster.fp8_tflops * _FP8_SHARE, cluster.bf16_tflops)
    return cluster.bf16_tflops if bits == 16 else cluster.fp32_tflops


def _bits(dtype: str) -> int:
    width = re.match(r"(?:[sufc]|[bt]f|fp)(\d{1,3})", dtype)
    if not width and dtype != "pred":
        raise CostModelError(f"{dtype} is not an element type such as bf16, f8e4m3fn, tf32 or f32")
    return int(width[1]) if width else 8


def _refuse_negative(**amounts: float) -> None:
    for name, amount in amounts.items():
        if not 0 <= amount < 1e20:
            raise CostModelError(f"{name} must be a finite number that is not negative, not {amount}")
