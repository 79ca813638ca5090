"""Gives our copies one stream for each direction, as the simulator has, where XLA would not.

XLA deals the copies that it does not know for host transfers onto the streams of its own slice copies. There a load
can wait for a store, and a short copy on the device for both. JAX 0.11 knows no copy for one, and later releases know
all but the load of a piece.
"""

from __future__ import annotations

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction, Module
from autoreorder.job.releases import is_before_0_12
from autoreorder.rewrites.editing import Editor

_STORES, _LOADS = 4, 5  # the first streams to which XLA deals nothing


def with_copy_streams(given: Module, rewritten: Module, jax_version: str) -> Module:
    """The input's own copies stay as they are."""
    old = {name for each in opcodes.sequences(given) for name in each.names}
    added = [
        (sequence.name, each)
        for sequence in opcodes.sequences(rewritten)
        for each in sequence.instructions
        if each.opcode in ("async-start", "copy-start") and each.shape.on_host and not old & {each.name, *each.aliases}
    ]
    is_old = is_before_0_12(jax_version)
    if not is_old and not any(_loads_piece(rewritten, each) for _, each in added):
        return rewritten
    editor = Editor(rewritten)
    for name, start in added:
        is_store = opcodes.result_shape(start).on_host
        if is_old or not is_store:
            asked = f'{{{opcodes.STREAM_ATTRIBUTE}="{_STORES if is_store else _LOADS}"}}'
            editor[name].update(start.edited(attributes=start.attributes | {"frontend_attributes": asked}))
    return editor.finish()


def _loads_piece(module: Module, start: Instruction) -> bool:
    updates = any("dynamic-update-slice" in each.opcodes for each in module.callees(opcodes.wrapped(module, start)))
    return updates and not opcodes.result_shape(start).on_host
