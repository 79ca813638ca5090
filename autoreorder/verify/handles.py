"""Whether the buffers that a library may know by their address are still the ones that it was given."""

from __future__ import annotations

from collections.abc import Iterator

from autoreorder.verify.pairing import Pairing
from autoreorder.verify.programs import Array

_KEEP_NO_HANDLES = ("__cublas", "__cudnn")


def moved_handles(pairing: Pairing) -> Iterator[str]:
    """A handle is an array of bytes. Its copy has the same value, so no comparison of values shows this."""
    before, after = (run.trace.program.arrays for run in (pairing.before, pairing.after))
    now: dict[int, int] = {}
    for event, old in pairing.original.items():
        call = event.operation
        if call.kind != "custom-call" or call.work.attribute("custom_call_target").startswith(_KEEP_NO_HANDLES):
            continue
        for was, array in zip(old.operation.reads, call.reads, strict=False):
            if before[was].shape.element_type in ("s8", "u8") and (
                now.setdefault(was, array) != array or _is_copy(after[array]) > _is_copy(before[was])
            ):
                yield f"{pairing.name(event)} is given a copy of an array of bytes that it may know by its address"


def _is_copy(array: Array) -> bool:
    return array.maker is not None and array.maker.kind == "copy"
