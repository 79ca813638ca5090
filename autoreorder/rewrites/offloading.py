"""Parks an array in pinned host memory and fetches it back, in the form that XLA's own rematerialization writes.

A copy changes no bit. Both are asynchronous, so a copy engine runs them beside the kernels.
"""

from __future__ import annotations

from autoreorder.hlo.module import Instruction
from autoreorder.hlo.shapes import Shape, parse_shape, tuple_of
from autoreorder.hlo.syntax import format_attributes
from autoreorder.rewrites.editing import Names, source_metadata

_CONTEXT = parse_shape("u32[]")


def why_not_offloaded(shape: Shape) -> str:
    """Empty if an array of this shape can be."""
    if "S(" in shape.text:
        return "it lies in a memory space of its own"
    if "<=" in shape.text or "?" in shape.text:
        return "its size is dynamic"
    return "its layout is tiled or packed" if ":" in shape.text else ""


def round_trip(maker: Instruction, source: str, shape: Shape, names: Names) -> list[Instruction]:
    """The start and done of the store, then those of the load. The last one has the value of `source`."""
    store = host_copy(maker, source, shape, names, to_host=True)
    return [*store, *host_copy(maker, store[-1].name, shape, names, to_host=False)]


def host_copy(maker: Instruction, source: str, shape: Shape, names: Names, to_host: bool) -> list[Instruction]:
    """A start and its done, named after `maker`. `shape` is the array's on the device."""
    host, metadata = in_host_memory(shape), format_attributes(source_metadata(maker))
    verb, result, operand = ("store", host, shape) if to_host else ("load", shape, host)
    start, done = (names.fresh(transfer_name(maker.name, f"{verb}-{half}")) for half in ("start", "done"))
    return [
        Instruction(start, "copy-start", tuple_of(result, operand, _CONTEXT), (source,), metadata),
        Instruction(done, "copy-done", result, (start,), metadata),
    ]


def transfer_name(maker: str, stem: str) -> str:
    return f"{maker.replace('#', '.')}.{stem}"


def in_host_memory(shape: Shape) -> Shape:
    """Of an array whose layout names no memory space. One with no layout has the default, major to minor."""
    sizes, _, layout = shape.text.removesuffix("}").partition("{")
    layout = layout or ",".join(map(str, reversed(range(len(shape.dimensions)))))
    return parse_shape(f"{sizes}{{{layout}{'' if ':' in layout else ':'}S(5)}}")
