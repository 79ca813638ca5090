"""The asynchronous copies that move a slice, or a piece of one, between a stack and a window."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.shapes import Shape, parse_shape, tuple_of
from autoreorder.rewrites.editing import ComputationEditor, Editor
from autoreorder.rewrites.offloading import transfer_name
from autoreorder.rewrites.stacks.slices import Rows, array, counter_of, offset_config, one_slice

_CONTEXT, _INDEX, _LONG_INDEX = map(parse_shape, ("u32[]", "s32[]", "s64[]"))


class StackPart(NamedTuple):
    """A stack by the instruction that holds it now. It may have only a piece of each slice, from element `start` on."""

    stack: str
    start: int | None = None


class SliceCopies:
    """XLA runs a copy as a memcpy only if each slicing instruction in it has a config."""

    def __init__(self, editor: Editor, is_nested: bool) -> None:
        self._editor, self.is_nested = editor, is_nested
        sequences = opcodes.sequences(editor.module)
        self._loops = {e.called[1]: e for c in sequences for e in c.callers_but_fusions if e.opcode == "while"}
        self._indices: dict[tuple[str, int, int], str] = {}

    def add(
        self,
        sequence: ComputationEditor,
        fill: str,
        part: StackPart,
        window: str | None,
        rows: Rows,
        is_store: bool,
        metadata: dict[str, str],
    ) -> tuple[str, str]:
        """Its start and done, right behind its operands. Only the load of a piece is given the window to put it in."""
        arrays = [part.stack, window] if window else [part.stack]
        operands = [*arrays, self._index(sequence, rows)] if rows.stride else arrays
        shapes = [sequence[each].shape for each in operands]
        stem = ("store" if is_store else "load") if shapes[0].on_host else "keep" if is_store else "fetch"
        fused = self._editor.new_computation(f"fused_{stem}")
        (self._store if is_store else self._load)(fused, stem, fused.add_parameters(shapes), rows, part.start)
        result = fused[fused.root_name].shape
        wrapper = self._editor.new_computation(f"async_{stem}")
        given = wrapper.add_parameters(shapes)
        wrapper.add(stem, "fusion", result, given, callee=fused, attributes={"kind": "kLoop"} | metadata)
        name, place = transfer_name(fill, stem), max(map(sequence.place, operands)) + 1
        pending = tuple_of(tuple_of(*shapes), result, _CONTEXT)
        start = sequence.add(
            f"{name}-start", "async-start", pending, operands, place=place, callee=wrapper, attributes=metadata
        )
        return start, sequence.add(f"{name}-done", "async-done", result, [start], place=place + 1, attributes=metadata)

    def _store(self, fused: ComputationEditor, stem: str, given: list[str], rows: Rows, start: int | None) -> None:
        stack, source, row = given[0], given[1], one_slice(fused[given[0]].shape, 0)
        starts, config = self._row(fused, stem, given, rows)
        whole = row if start is None else array(row.element_type, (1, _length(fused[source].shape, row)))
        if fused[source].shape != whole:
            source = fused.add(f"{stem}.view", "bitcast", whole, [source])
        if start is not None:
            source = _slice(fused, f"{stem}.piece", source, row, *self._piece(fused, stem, row, start))
        _update(fused, f"{stem}.slice", stack, source, starts, config)

    def _load(self, fused: ComputationEditor, stem: str, given: list[str], rows: Rows, start: int | None) -> None:
        row = one_slice(fused[given[0]].shape, 0)
        taken = _slice(fused, f"{stem}.slice", given[0], row, *self._row(fused, stem, given, rows))
        if start is not None:
            _update(fused, f"{stem}.piece", given[1], taken, *self._piece(fused, stem, row, start))

    def _row(self, fused: ComputationEditor, stem: str, given: list[str], rows: Rows) -> tuple[list[str], str]:
        """The indices of a row of the first parameter, and the config that says the same."""
        stack, shape = fused[given[0]].shape, fused[given[-1]].shape if rows.stride else _INDEX
        zero = fused.add(f"{stem}.zero", "constant", shape, literal=0)
        row = given[-1] if rows.stride else fused.add(f"{stem}.row", "constant", shape, literal=rows.first)
        size = one_slice(stack, 0).size_bytes
        config = offset_config({}, rows.first * size, rows.stride * size, self.is_nested)
        return [row, *[zero] * (len(stack.dimensions) - 1)], config

    def _piece(self, fused: ComputationEditor, stem: str, piece: Shape, start: int) -> tuple[list[str], str]:
        starts = [fused.add(f"{stem}.start", "constant", _LONG_INDEX, literal=each) for each in (0, start)]
        return starts, offset_config({}, start * piece.size_bytes // piece.element_count, 0, self.is_nested)

    def _index(self, body: ComputationEditor, rows: Rows) -> str:
        """A scalar of its own, made first in the body, since the counter is overwritten in place."""
        key = body.name, rows.first, rows.stride
        if key in self._indices:
            return self._indices[key]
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
        self._indices[key] = body.add("row", "fusion", shape, [now], place=place + 1, callee=fused, kind="kLoop")
        return self._indices[key]


def _length(window: Shape, piece: Shape) -> int:
    """In elements of the piece's type."""
    return window.size_bytes * piece.element_count // piece.size_bytes


def _slice(fused: ComputationEditor, name: str, whole: str, shape: Shape, starts: list[str], config: str) -> str:
    sizes = f"{{{','.join(map(str, shape.dimensions))}}}"
    return fused.add(name, "dynamic-slice", shape, [whole, *starts], dynamic_slice_sizes=sizes, backend_config=config)


def _update(fused: ComputationEditor, name: str, whole: str, part: str, starts: list[str], config: str) -> None:
    fused.add(name, "dynamic-update-slice", fused[whole].shape, [whole, part, *starts], backend_config=config)
