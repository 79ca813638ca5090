"""Slices of a stack: their shapes, how XLA spells their offsets, and the copies that move one over the host link."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Shape, parse_shape, tuple_of
from autoreorder.hlo.syntax import integers
from autoreorder.rewrites.editing import ComputationEditor, Editor
from autoreorder.rewrites.offloading import transfer_name

CONFIG_KEY = "dynamic_slice_config"
CONFIG_FIELDS = frozenset({"byte_offset", "byte_stride", "linear", "loop_index", "table"})
DYNAMIC_SLICING = frozenset({"dynamic-slice", "dynamic-update-slice"})
_CONTEXT, _INDEX = parse_shape("u32[]"), parse_shape("s32[]")


class Rows(NamedTuple):
    """Which of `total` slices an instruction takes: `first + stride * iteration`, clamped. Iterations count from 0."""

    first: int
    stride: int = 0
    trips: int = 1
    total: int = 1

    def at(self, iteration: int) -> int:
        return min(max(self.first + self.stride * iteration, 0), self.total - 1)

    def only(self, iteration: int) -> Rows:
        return Rows(self.at(iteration), 0, 1, self.total)

    def shifted(self, iterations: int) -> Rows:
        return self._replace(first=self.first + self.stride * iterations)

    def reaches(self, row: int) -> int | None:
        """The first iteration in which it takes that slice."""
        iteration = -((self.first - row) // self.stride) if self.stride and self.at(0) != row else 0
        return iteration if 0 <= iteration < self.trips and self.at(iteration) == row else None

    def avoids(self, other: Rows) -> bool:
        """In every iteration. Clamping can only narrow their gap towards the first and the last."""
        gaps = [self.at(k) - other.at(k) for k in (0, self.trips - 1)]
        return gaps[0] * gaps[1] > 0

    def corners(self) -> set[int]:
        """Iterations on both sides of each bend. Two clamped lines that agree in these agree in all."""
        bends = [(row - self.first) // self.stride for row in (0, self.total - 1) if self.stride]
        return {k for at in (0, self.trips - 1, *bends) for k in range(max(at - 1, 0), min(at + 3, self.trips))}


class Stacking(NamedTuple):
    """How slices lie in memory: `rows` of them, each in `pieces` equal pieces."""

    element_type: str
    pieces: int
    rows: int
    piece_length: int


def minor_to_major(shape: Shape) -> tuple[int, ...]:
    return integers(shape.text.partition("{")[2].partition(":")[0])


def array(element_type: str, dimensions: tuple[int, ...], order: tuple[int, ...] | None = None) -> Shape:
    order = tuple(reversed(range(len(dimensions)))) if order is None else order
    return parse_shape(f"{element_type}[{','.join(map(str, dimensions))}]{{{','.join(map(str, order))}}}")


def stacking(whole: Shape, axis: int) -> Stacking:
    order = minor_to_major(whole)
    inner, outer = order[: order.index(axis)], order[order.index(axis) + 1 :]
    pieces, length = (math.prod(whole.dimensions[each] for each in axes) for axes in (outer, inner))
    return Stacking(whole.element_type, pieces, whole.dimensions[axis], length)


def one_slice(whole: Shape, axis: int) -> Shape:
    dimensions = (*whole.dimensions[:axis], 1, *whole.dimensions[axis + 1 :])
    return array(whole.element_type, dimensions, minor_to_major(whole))


def slice_by_slice(whole: Shape, axis: int) -> Shape:
    """The same slices, each in one piece."""
    others = (whole.dimensions[each] for each in reversed(minor_to_major(whole)) if each != axis)
    return array(whole.element_type, (whole.dimensions[axis], *others))


def first_config(module: Module) -> dict[str, Any]:
    """It shows how the module's XLA spells them. Empty if there is none."""
    bodies = (each.prototype for each in module.computations.values() if each.opcodes & DYNAMIC_SLICING)
    slicing = (each for body in bodies for each in body.instructions)
    configs = (each.backend_config.get(CONFIG_KEY) for each in slicing if CONFIG_KEY in each.attribute_text)
    return next((each for each in configs if each and isinstance(each, dict)), {})


def nests_offsets(module: Module, jax_version: str) -> bool:
    """Whether offsets go under `linear`, as from JAX 0.12 on. Where nothing tells, they do.

    That guess is safe: an older XLA cannot read such a config, and so obeys the index.
    """
    config = first_config(module)
    return "linear" in config or "table" in config if config else not jax_version.startswith("0.11.")


def configured_offsets(op: Instruction, rows: Rows) -> dict[int, int]:
    """The bytes at which XLA's runtime takes the slice, before clamping, in enough iterations to compare with `rows`.

    Empty if they depend on an outer loop.
    """
    config: Any = op.backend_config.get(CONFIG_KEY)
    try:
        if int(config.get("loop_index", 0)):
            return {}
        if "table" in config:
            return {k: int(config["table"]["offsets"][k]) for k in range(rows.trips)}
        linear = config.get("linear", config)
        first, stride = (int(linear.get(key, 0)) for key in ("byte_offset", "byte_stride"))
        return {k: first + k * stride for k in rows.corners()}
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}


def offset_config(given: dict[str, Any], offset_bytes: int, stride_bytes: int, is_nested: bool) -> str:
    offsets = {"byte_offset": str(offset_bytes), "byte_stride": str(stride_bytes)}
    config = ({"loop_index": "0"} if stride_bytes else {}) | ({"linear": offsets} if is_nested else offsets)
    return json.dumps(given | {CONFIG_KEY: config}, separators=(",", ":"))


class Counter(NamedTuple):
    """A loop's counter, as XLA has found it."""

    element: int
    first: int
    step: int


def counter_of(loop: Instruction) -> Counter | None:
    config = loop.backend_config
    try:
        element = int(config["known_induction_variable"].get("tuple_index", 0))
        found = Counter(element, *(int(config["known_init_step"].get(key, 0)) for key in ("init", "step")))
        return found if found.step and loop.shape.elements[element].element_type in ("s32", "s64") else None
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


class SliceCopies:
    """Writes loads and stores. XLA runs one as a memcpy only if its slicing instruction has a config."""

    def __init__(self, editor: Editor, is_nested: bool) -> None:
        self._editor, self.is_nested = editor, is_nested
        sequences = opcodes.sequences(editor.module)
        self._loops = {each.called[1]: each for c in sequences for each in c.callers if each.opcode == "while"}
        self._indices: dict[tuple[str, Rows], str] = {}

    def add(
        self, draft: ComputationEditor, fill: str, arrays: list[str], rows: Rows, metadata: dict[str, str]
    ) -> tuple[str, str]:
        """A load from `[stack]` or a store to `[stack, source]`. Its start and done stand right behind its operands."""
        stem = "store" if arrays[1:] else "load"
        name = transfer_name(fill, stem)
        operands = [*arrays, self._index(draft, rows)] if rows.stride else arrays
        shapes = [draft[each].shape for each in operands]
        fused = self._copy(stem, shapes, rows, len(arrays) > 1)
        result = fused[fused.root_name].shape
        wrapper = self._editor.new_computation(f"async_{stem}")
        given = wrapper.add_parameters(shapes)
        wrapper.add(stem, "fusion", result, given, callee=fused, attributes={"kind": "kLoop"} | metadata)
        place, pending = max(map(draft.place, operands)) + 1, tuple_of(tuple_of(*shapes), result, _CONTEXT)
        start = draft.add(
            f"{name}-start", "async-start", pending, operands, place=place, callee=wrapper, attributes=metadata
        )
        return start, draft.add(f"{name}-done", "async-done", result, [start], place=place + 1, attributes=metadata)

    def _copy(self, stem: str, shapes: list[Shape], rows: Rows, is_store: bool) -> ComputationEditor:
        fused, stack = self._editor.new_computation(f"fused_{stem}"), shapes[0]
        window, index_shape = one_slice(stack, 0), shapes[-1] if rows.stride else _INDEX
        given = fused.add_parameters(shapes)
        zero = fused.add(f"{stem}.zero", "constant", index_shape, literal=0)
        row = given[-1] if rows.stride else fused.add(f"{stem}.row", "constant", index_shape, literal=rows.first)
        starts = [row, *[zero] * (len(stack.dimensions) - 1)]
        config = offset_config({}, rows.first * window.size_bytes, rows.stride * window.size_bytes, self.is_nested)
        if is_store:
            source = given[1] if shapes[1] == window else fused.add(f"{stem}.view", "bitcast", window, [given[1]])
            fused.add(
                f"{stem}.slice", "dynamic-update-slice", stack, [given[0], source, *starts], backend_config=config
            )
            return fused
        sizes = f"{{{','.join(map(str, window.dimensions))}}}"
        operands = [given[0], *starts]
        fused.add(f"{stem}.slice", "dynamic-slice", window, operands, dynamic_slice_sizes=sizes, backend_config=config)
        return fused

    def _index(self, body: ComputationEditor, rows: Rows) -> str:
        """A scalar of its own, made first in the body, since the counter is overwritten in place."""
        if (body.name, rows) in self._indices:
            return self._indices[body.name, rows]
        counter = counter_of(self._loops[body.name])
        assert counter
        state, factor = body.parameter(), rows.stride // counter.step
        shape, place = state.shape.elements[counter.element], body.place(state.name) + 1
        fused = self._editor.new_computation("fused_row")
        (given,) = fused.add_parameters([shape])
        scale = fused.add("row.factor", "constant", shape, literal=factor)
        shift = fused.add("row.shift", "constant", shape, literal=rows.first - factor * counter.first)
        fused.add("row.sum", "add", shape, [fused.add("row.product", "multiply", shape, [given, scale]), shift])
        now = body.add("counter", "get-tuple-element", shape, [state.name], place=place, index=str(counter.element))
        row = body.add("row", "fusion", shape, [now], place=place + 1, callee=fused, kind="kLoop")
        self._indices[body.name, rows] = row
        return row
