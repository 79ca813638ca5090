"""The arithmetic of GEMMs, convolutions, attention, FFTs and solvers, read from shapes and attributes.

Nothing here reads a field that autotuning sets, since every host must arrive at the same durations. Each function
raises UnreadableCallError if the instruction is not spelled as expected.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from autoreorder.durations.table import Transfer, WorkKind
from autoreorder.hlo.module import Instruction
from autoreorder.hlo.shapes import Shape
from autoreorder.hlo.syntax import integers
from cost_models import Cluster, attention_us, gemm_us, kernel_us
from cost_models.kernels import attention_flops

_CAUSAL_MASKS = ("2", "3", "4", "5")  # NVTE_Mask_Type
_FFT_POINTS_PER_PASS = 4096  # of one axis that fit in shared memory
_SORT_KEYS_PER_PASS = 1024
# Multiples of m * n * min(m, n) operations, from Golub and Van Loan's counts for square matrices.
_SOLVER_FLOPS = {
    "cholesky": 1 / 3, "potrf": 1 / 3, "getrf": 2 / 3, "geqrf": 4 / 3, "orgqr": 4 / 3, "ungqr": 4 / 3, "sytrd": 4 / 3,
    "hetrd": 4 / 3, "syev": 9, "heev": 9, "gesvd": 21, "gesdd": 21, "geev": 25, "gees": 25,
}  # fmt: skip
_SOLVER = re.compile(rf"^(?:__cusolver\$|(?:cu|hip)(?:solver|blas)_|lapack_|blas_)[sdcz]?({'|'.join(_SOLVER_FLOPS)})")
_TRIANGULAR_SOLVE = re.compile(r"^__cublas\$triangularSolve|^(?:lapack|blas)_[sdcz]trsm")
_SOLVER_SHARE = 0.2  # of the vector rate: an assumption, as is the next
_SOLVER_COLUMN_US = 1.0  # the columns of a factorization follow one another


class Estimate(NamedTuple):
    """The cost model's word on one run of an instruction."""

    us: float
    kind: WorkKind = WorkKind.OTHER
    flops: float = 0.0
    doubt: str = ""  # why the time may be far off, for a warning
    transfer: Transfer | None = None


class UnreadableCallError(Exception):
    pass


@dataclass(frozen=True)
class LibraryCall:
    instruction: Instruction
    operands: list[Shape]
    result: Shape  # the first array, if there are several
    size_bytes: float  # all that it reads and writes

    def operand(self, number: int) -> Shape:
        if number >= len(self.operands):
            raise UnreadableCallError
        return self.operands[number]


Formula = Callable[[Cluster, LibraryCall], Estimate]


def formula_for(opcode: str, target: str) -> Formula | None:
    """`target` is a custom call's, else empty."""
    if opcode in ("dot", "ragged-dot", "scaled-dot"):
        return dot
    if target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        return _cublas_gemm
    if opcode == "convolution" or target.startswith("__cudnn$conv"):
        return _convolution
    if target.startswith("__cudnn$fmha"):
        return _cudnn_attention
    if target.startswith("te_") and re.search(r"fused_attn_(forward|backward)", target):
        return _transformer_engine_attention
    if opcode == "fft" or "ducc_fft" in target:
        return _fft
    if opcode == "sort" or target.startswith(("__cub$DeviceRadixSort", "xla.gpu.ext.cub_sort")):
        return _sort
    if opcode == "triangular-solve" or _TRIANGULAR_SOLVE.match(target):
        return _triangular_solve
    return _factorization if opcode == "cholesky" or _SOLVER.match(target) else None


def declared_formula(kind: str) -> Formula:
    """For a kernel that the user has declared under `custom_call_kinds`."""
    if kind == "gemm":
        return _declared_gemm
    return partial(_declared_attention, causal="causal" in kind, backward="backward" in kind)


def _declared_gemm(cluster: Cluster, call: LibraryCall) -> Estimate:
    """The last two axes of each array are its matrix. Of a grouped GEMM's experts, each row meets only one."""
    left, right = _floating_arrays(call, count=2, rank=2)
    if len(call.result.dimensions) < 2:
        raise UnreadableCallError
    m, n = call.result.dimensions[-2:]
    shared = [
        k for k in left.dimensions[-2:] if _are_factors(left, right, m, n, k) or _are_factors(left, right, n, m, k)
    ]
    if not shared:
        raise UnreadableCallError
    left_batch, right_batch, result_batch = (math.prod(each.dimensions[:-2]) for each in (left, right, call.result))
    batch = min(result_batch, max(left_batch, right_batch))
    return _matrix_product(cluster, call, m, n, shared[0], batch, _arithmetic(left.element_type, "")[0])


def _are_factors(left: Shape, right: Shape, m: int, n: int, k: int) -> bool:
    return sorted(left.dimensions[-2:]) == sorted((m, k)) and sorted(right.dimensions[-2:]) == sorted((k, n))


def _declared_attention(cluster: Cluster, call: LibraryCall, *, causal: bool, backward: bool) -> Estimate:
    """Of the two axes before the head size, the sequence is the one that is longer in the keys."""
    query, key, value = _floating_arrays(call, count=3, rank=3)
    sequence = -3 if key.dimensions[-3] > key.dimensions[-2] else -2
    queries, keys = query.dimensions[sequence], key.dimensions[sequence]
    heads = math.prod(query.dimensions[:-1]) // max(queries, 1)  # of the whole batch
    size = (query.dimensions[-1] + value.dimensions[-1]) / 2
    return _attention(cluster, 1, heads, queries, keys, size, causal, None, backward, query.element_type)


def _floating_arrays(call: LibraryCall, count: int, rank: int) -> list[Shape]:
    """The first operands of at least this rank, without the indices, masks and scales among them."""
    found = [each for each in call.operands if len(each.dimensions) >= rank and is_floating(each)]
    if len(found) < count:
        raise UnreadableCallError
    return found[:count]


def is_floating(shape: Shape) -> bool:
    return shape.element_type.startswith(("f", "bf", "c"))


def _matrix_product(
    cluster: Cluster, call: LibraryCall, m: int, n: int, k: int, batch: int, dtype: str, passes: int = 1
) -> Estimate:
    us = gemm_us(cluster, m, n, k * passes, batch=batch, dtype=dtype, size_bytes=call.size_bytes)
    return Estimate(us, WorkKind.GEMM, 2.0 * batch * m * n * k)


def _attention(
    cluster: Cluster, batch: int, heads: int, queries: int, keys: int, head_size: float,
    causal: bool, window: int | None, backward: bool, dtype: str,
) -> Estimate:  # fmt: skip
    shape = batch, heads, queries, keys, head_size
    us = attention_us(cluster, *shape, causal=causal, window=window, backward=backward, dtype=dtype)
    return Estimate(us, WorkKind.ATTENTION, attention_flops(*shape, causal=causal, window=window, backward=backward))


def dot(cluster: Cluster, call: LibraryCall) -> Estimate:
    attribute = call.instruction.attribute
    precision = attribute("operand_precision") + attribute("algorithm")
    return _gemm(cluster, call, attribute("lhs_batch_dims"), attribute("lhs_contracting_dims"), precision)


def _cublas_gemm(cluster: Cluster, call: LibraryCall) -> Estimate:
    config = call.instruction.backend_config
    config = _object(config, "gemm_backend_config") or config  # dumps of 2023 have no outer object
    numbers = _object(config, "dot_dimension_numbers")
    if not numbers:
        raise UnreadableCallError
    batch, contracting = (str(numbers.get(f"lhs_{role}_dimensions", "")) for role in ("batch", "contracting"))
    return _gemm(cluster, call, batch, contracting, str(config.get("precision_config", "")))


def _gemm(cluster: Cluster, call: LibraryCall, batch_axes: str, contracting_axes: str, precision: str) -> Estimate:
    left = call.operand(0)
    batch, k = _extent(left, batch_axes), _extent(left, contracting_axes)
    m = left.element_count // max(batch * k, 1)
    n = call.result.element_count // max(batch * m, 1)
    return _matrix_product(cluster, call, m, n, k, batch, *_arithmetic(left.element_type, precision.lower()))


def _arithmetic(element_type: str, precision: str) -> tuple[str, int]:
    """The type that the multiplications use, and how many of them stand for one."""
    if element_type != "f32":
        return element_type, 1
    if algorithm := re.search(r"dot_(b?f16|tf32|f32)_\w+?_f(?:16|32)(?:_x(\d))?", precision):
        return algorithm[1], int(algorithm[2] or 1)
    return "f32" if "highest" in precision else "tf32", 1


def _convolution(cluster: Cluster, call: LibraryCall) -> Estimate:
    """As an implicit GEMM. cuDNN's gradients keep the forward labels, with the arrays in other roles."""
    target = call.instruction.attribute("custom_call_target")
    kernel, output = call.operand(1), call.result
    if "BackwardInput" in target:
        output = call.operand(0)
    elif "BackwardFilter" in target:
        kernel, output = call.result, call.operand(1)
    labels = re.fullmatch(r"\w+_([\w?]*?)o[\w?]*->\w+", call.instruction.attribute("dim_labels"))
    if not labels:
        raise UnreadableCallError
    features = max(_extent(kernel, str(len(labels[1]))), 1)
    dilation = re.search(r"lhs_dilate=([\dx]+)", call.instruction.attribute("window"))
    zeros_skipped = max(math.prod(integers(dilation[1])), 1) if dilation and not target else 1
    depth = -(-kernel.element_count // features // zeros_skipped)
    dtype, _ = _arithmetic(call.operand(0).element_type, call.instruction.attribute("operand_precision").lower())
    return _matrix_product(cluster, call, output.element_count // features, features, depth, 1, dtype)


def _cudnn_attention(cluster: Cluster, call: LibraryCall) -> Estimate:
    config = call.instruction.backend_config
    config = _object(config, "cudnn_fmha_backend_config") or config
    scores = integers(str(_object(config, "intermediate_tensor_shape").get("dimensions", "")))
    if len(scores) != 4 or not call.operand(0).dimensions or not call.operand(2).dimensions:
        raise UnreadableCallError
    batch, heads, queries, keys = scores
    window = integers(str(config.get("sliding_window_length", 0)))
    return _attention(
        cluster, batch, heads, queries, keys, (call.operand(0).dimensions[-1] + call.operand(2).dimensions[-1]) / 2,
        causal="CAUSAL" in str(config.get("mask_type")) or config.get("is_causal_mask") is True,
        window=window[0] if any(window) else None,
        backward="Backward" in call.instruction.attribute("custom_call_target"),
        dtype=call.operand(0).element_type,
    )  # fmt: skip


def _transformer_engine_attention(cluster: Cluster, call: LibraryCall) -> Estimate:
    """Releases before the FFI hide their settings in bytes; then the queries' shape tells, with a causal mask."""
    stated = dict(re.findall(r"(\w+) = (-?\d{1,12})\b", call.instruction.attribute("backend_config")))
    query = call.operand(0)  # batch..., sequence, [3 if packed with keys and values,] heads, head size
    if len(query.dimensions) < 4:
        raise UnreadableCallError
    *batch, length, heads, size = query.dimensions
    if length == 3 and len(batch) > 1:
        length = batch.pop()
    keys, value_size = int(stated.get("kv_max_seqlen", length)), int(stated.get("v_head_dim", size))
    window = int(stated.get("window_size_left", -1))
    return _attention(
        cluster, math.prod(batch), heads, length, keys, (size + value_size) / 2,
        causal=stated.get("mask_type", _CAUSAL_MASKS[0]) in _CAUSAL_MASKS,
        window=window if window > 0 else None,
        backward="backward" in call.instruction.attribute("custom_call_target"),
        dtype=query.element_type,
    )  # fmt: skip


def _fft(cluster: Cluster, call: LibraryCall) -> Estimate:
    """One pass over memory for each axis, and more for a long one; 5 N log2 N operations."""
    lengths = integers(call.instruction.attribute("fft_length")) or call.result.dimensions[-1:]
    passes = sum(_passes(length, _FFT_POINTS_PER_PASS) for length in lengths) or 1
    flops = 5 * call.result.element_count * sum(math.log2(max(length, 1)) for length in lengths)
    return Estimate(passes * kernel_us(cluster, call.size_bytes, flops / passes, call.result.element_type))


def _sort(cluster: Cluster, call: LibraryCall) -> Estimate:
    """A radix sort makes a pass for each byte of a key. XLA's bitonic sort makes one for each step that spans tiles."""
    keys = call.operand(0)
    if call.instruction.attribute("custom_call_target"):
        return Estimate(max(keys.size_bytes // max(keys.element_count, 1), 1) * kernel_us(cluster, call.size_bytes))
    length = _extent(keys, call.instruction.attribute("dimensions"))
    stages = max(math.ceil(math.log2(max(length, 1) / _SORT_KEYS_PER_PASS)), 0)
    return Estimate((1 + stages * (stages + 3) // 2) * kernel_us(cluster, call.size_bytes))


def _factorization(cluster: Cluster, call: LibraryCall) -> Estimate:
    routine = _SOLVER.match(call.instruction.attribute("custom_call_target"))
    matrix = max([call.operand(0), *call.operands], key=lambda each: each.element_count)
    columns = min(matrix.dimensions[-2:], default=1)
    flops = _SOLVER_FLOPS[routine[1] if routine else "cholesky"] * matrix.element_count * columns
    return _solver(cluster, call, flops, matrix, columns)


def _triangular_solve(cluster: Cluster, call: LibraryCall) -> Estimate:
    triangle = next((each for each in call.operands if len(each.dimensions) > 1), call.result)
    return _solver(cluster, call, call.result.element_count * max(triangle.dimensions[-1:], default=1), triangle)


def _solver(cluster: Cluster, call: LibraryCall, flops: float, matrix: Shape, columns: int = 0) -> Estimate:
    real_flops = flops * (4 if matrix.element_type.startswith("c") else 1)
    us = kernel_us(cluster, call.size_bytes, real_flops / _SOLVER_SHARE, matrix.element_type)
    return Estimate(us + columns * _SOLVER_COLUMN_US, doubt="is a solver, whose estimate is rough")


def _passes(length: int, per_pass: int) -> int:
    return 1 if length <= per_pass else 2 if length <= per_pass**2 else 3


def _extent(shape: Shape, axes: str) -> int:
    listed = set(integers(axes))
    if any(axis >= len(shape.dimensions) for axis in listed):
        raise UnreadableCallError
    return math.prod(shape.dimensions[axis] for axis in listed)


def _object(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    return value if isinstance(value, dict) else {}
