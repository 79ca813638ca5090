"""Slices of a stack: their shapes, which of them an instruction takes, and how XLA spells their offsets."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import Shape, parse_shape
from autoreorder.hlo.syntax import integers
from autoreorder.job.releases import is_before_0_12

CONFIG_KEY = "dynamic_slice_config"
CONFIG_FIELDS = frozenset({"byte_offset", "byte_stride", "linear", "loop_index", "table"})
DYNAMIC_SLICING = frozenset({"dynamic-slice", "dynamic-update-slice"})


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
    return "linear" in config or "table" in config if config else not is_before_0_12(jax_version)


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
