"""`dynamic_slice_config`: where XLA's runtime takes a slice. Copies and cuBLAS go by this, and kernels by the index."""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.hlo.module import Instruction
from autoreorder.verify.series import Walk


class Offsets(NamedTuple):
    """In bytes, for the trips of the innermost loop. With no `first`, they cannot be told."""

    first: int | None = None
    stride: int = 0
    table: tuple[int, ...] = ()

    def agree(self, walk: Walk, row_bytes: int, trips: int | None) -> bool:
        """Both are clamped lines, so the trips around the ends and the walk's bends tell."""
        if self.first is None or (not trips and (self.stride or self.table)) or 0 < len(self.table) < (trips or 0):
            return False
        last = (trips or 1) - 1
        around = (k + side for k in (0, last, *walk.bends()) for side in (-2, -1, 0, 1))
        for trip in range(last + 1) if self.table else (k for k in around if 0 <= k <= last):
            offset = self.table[trip] if self.table else self.first + self.stride * trip
            if min(max(offset, 0), (walk.rows - 1) * row_bytes) != walk.at(trip) * row_bytes:
                return False
        return True


def stated_offsets(slicing: Instruction) -> Offsets | None:
    config = slicing.backend_config.get("dynamic_slice_config") if slicing.attribute_text else None
    if config is None:
        return None
    try:
        linear = config.get("linear", config)  # JAX 0.12 nests it
        stride = int(linear.get("byte_stride", 0)) if "loop_index" in config else 0
        table = tuple(map(int, config["table"]["offsets"])) if "table" in config else ()
        is_outer = int(config.get("loop_index", 0)) and (stride or table)
        return Offsets() if is_outer else Offsets(int(linear.get("byte_offset", 0)), stride, table)
    except (AttributeError, LookupError, TypeError, ValueError):
        return Offsets()
