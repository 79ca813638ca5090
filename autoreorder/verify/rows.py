"""The values that a kernel gives, with stacks followed row by row and indices as whole numbers."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.hlo.module import Instruction
from autoreorder.verify import integers
from autoreorder.verify.kernels import Geometry, Kernel, Role, Term
from autoreorder.verify.signatures import Numbers

Iterations = tuple[int | None, ...]  # of the loops around an operation, innermost last; None where all are meant


class UnknownRowError(Exception):
    """The kernel has to be taken as a whole."""


class Values:
    """What is known of values besides their numbers."""

    def __init__(self) -> None:
        self.numbers = Numbers()
        self.integers: dict[int, int] = {}
        self._rows: dict[int, tuple[Geometry, tuple[int, ...]]] = {}
        self._offsets: dict[Instruction, _Offset | None] = {}

    def rows(self, stack: int, geometry: Geometry) -> tuple[int, ...]:
        known = self._rows.get(stack)
        if known is None or known[0] != geometry:
            known = (geometry, tuple(self.numbers["row", stack, geometry, row] for row in range(geometry.rows)))
            self._rows.setdefault(stack, known)
        return known[1]

    def with_row(self, stack: int, geometry: Geometry, row: int, value: int) -> int:
        """Once all rows are written, nothing is left of what the stack held before."""
        rows = self.rows(stack, geometry)
        changed = (geometry, (*rows[:row], value, *rows[row + 1 :]))
        self._rows[self.numbers[changed]] = changed
        return self.numbers[changed]

    def offset(self, slicing: Instruction) -> _Offset | None:
        if slicing not in self._offsets:
            self._offsets[slicing] = _stated_offset(slicing)
        return self._offsets[slicing]


class _Offset(NamedTuple):
    """`dynamic_slice_config`. A copy and a cuBLAS fusion go by this, and a kernel by its index."""

    first: int
    stride: int
    loop: int  # counted outwards


def _stated_offset(slicing: Instruction) -> _Offset | None:
    config = slicing.backend_config.get("dynamic_slice_config")
    if not isinstance(config, dict) or "table" in config:
        return None
    try:
        linear = config.get("linear", config)  # JAX 0.12 nests it
        stride = int(linear.get("byte_stride", 0)) if "loop_index" in config else 0
        return _Offset(int(linear.get("byte_offset", 0)), stride, int(config.get("loop_index", 0)))
    except (AttributeError, TypeError, ValueError):
        return None


class Launch:
    """One run of a kernel. Raises UnknownRowError."""

    def __init__(self, kernel: Kernel, operands: list[int], values: Values, iterations: Iterations) -> None:
        self.kernel, self.operands, self.values = kernel, operands, values
        self.iterations = iterations
        self._integers: dict[Term, int | None] = {}
        given = [[self._input(term) for term in core.inputs] for core in kernel.cores]
        self.inputs = [value for inputs in given for value in inputs]
        self.cores = [values.numbers[core.signature, *inputs] for core, inputs in zip(kernel.cores, given, strict=True)]
        self.moved: list[int] = []  # the values that it hands on or stores in a row
        self.outputs = [self._output(term) for term in kernel.outputs]

    def _input(self, term: Term) -> int:
        if term.row is None:
            assert isinstance(term.label, int)
            return self.operands[term.label]
        row, stack = self._row(term), term.operands[0]
        while stack.role is Role.WRITE:
            assert stack.row
            if stack.row.geometry != term.row.geometry or self._row(stack) == row:
                raise UnknownRowError
            stack = stack.operands[0]
        return self.values.rows(self._input(stack), term.row.geometry)[row]

    def _output(self, term: Term) -> int:
        writes = []
        while term.role is Role.WRITE:
            writes.append((term, term.operands[1]))
            term = term.operands[0]
        if term.role is Role.PADDED:
            writes.append((term, term.operands[0]))
            value = self.values.numbers["padding", self._payload(term.operands[1])]
        else:
            value = self._payload(term)
        if not writes:
            self.moved.append(value)
        for write, row in reversed(writes):
            assert write.row
            self.moved.append(self._payload(row))
            value = self.values.with_row(value, write.row.geometry, self._row(write), self.moved[-1])
        return value

    def _payload(self, term: Term) -> int:
        if term.is_input:
            return self._input(term)
        if term.is_constant:
            value = self.kernel.constants[term]
        else:
            core, place = self.kernel.computed[term]
            value = self.values.numbers["result", self.cores[core], place]
        if term.integer_depth and (integer := self._integer(term)) is not None:
            self.values.integers[value] = integer
        return value

    def _integer(self, term: Term) -> int | None:
        if not term.integer_depth:
            return None
        if term.instruction is None:
            return self.values.integers.get(self._input(term))
        if term not in self._integers:
            found = [(self._integer(each), shape) for each, shape in zip(term.operands, term.shapes, strict=True)]
            known = [integers.wrapped(value, shape) for value, shape in found if value is not None]
            self._integers[term] = integers.evaluate(term.instruction, known) if len(known) == len(found) else None
        return self._integers[term]

    def _row(self, term: Term) -> int:
        """An index and a stated offset must agree, since it is XLA's choice which of them counts."""
        assert term.row
        assert term.instruction
        geometry, index = term.row
        row = index if isinstance(index, int) else self._integer(index)
        if row is None:
            raise UnknownRowError
        row = min(max(row, 0), geometry.rows - 1)
        if offset := self.values.offset(term.instruction):
            iteration = self.iterations[-1 - offset.loop] if 0 <= offset.loop < len(self.iterations) else 0
            stated = min(max(offset.first + offset.stride * (iteration or 0), 0), (geometry.rows - 1) * geometry.inner)
            if stated != row * geometry.inner or (iteration is None and offset.stride):
                raise UnknownRowError
        return row
