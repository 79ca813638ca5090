"""Changes a kernel that slices a stack into one that takes a window: a buffer of one slice, on the device.

The kernel keeps its slicing instructions, whose indices now clamp to 0, and all of its arithmetic.
"""

from __future__ import annotations

import re

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Instruction
from autoreorder.hlo.shapes import Shape
from autoreorder.rewrites.dead_code import drop_dead
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.stacks.slices import CONFIG_KEY, offset_config, one_slice
from autoreorder.rewrites.stacks.uses import Access, Slicing


def window_shape(access: Access) -> Shape:
    return one_slice(access.slicing.whole, access.slicing.axis)


def take_window(editor: Editor, access: Access, is_nested: bool) -> None:
    """Changes the kernel's inside, and the shapes around it. The caller gives it its operand."""
    window, fused = window_shape(access), editor[access.fused.name]
    for each in (access.slicing, *access.rereads):
        fused.update(_on_window(fused[each.op.name], each, is_nested))
    if access.number is not None:
        parameter = fused.parameter(access.number).name
        for each in (access.slicing, *access.rereads):
            fused.set_operand(each.op.name, 0, parameter)
        fused.reshape(parameter, (), window)
    if access.result is not None:
        update = access.slicing.op.name
        fused.reshape(update, (), window)
        if access.result:
            fused.set_operand(fused.root_name, access.result[0], update)
            fused.reshape(fused.root_name, access.result, window)
        else:
            fused.root_name = update
    drop_dead(fused)
    _reshape_callers(editor, access, window)


def add_operand(editor: Editor, access: Access, operand: str) -> int:
    """For a kernel that takes another slice of the same stack. Returns the new operand's number."""
    draft, fused = editor[access.computation.name], editor[access.fused.name]
    kernel = draft[access.user.name]
    fused.add("window", "parameter", draft[operand].shape, place=0, literal=len(kernel.operands))
    draft.update(kernel.edited(operands=(*kernel.operands, operand)))
    return len(kernel.operands)


def _on_window(op: Instruction, slicing: Slicing, is_nested: bool) -> Instruction:
    attributes = dict(op.attributes)
    if op.opcode == "slice":
        ranges = re.findall(r"\[[^\]]*\]", attributes["slice"])
        ranges[slicing.axis] = "[0:1]"
        attributes["slice"] = f"{{{', '.join(ranges)}}}"
    elif op.opcode == "pad":
        attributes["padding"] = "x".join(["0_0"] * len(op.shape.dimensions))
    elif CONFIG_KEY in op.attribute_text:  # memcpys and library calls take their offset from here
        attributes["backend_config"] = offset_config(op.backend_config, 0, 0, is_nested)
    return op.edited(attributes=attributes)


def _reshape_callers(editor: Editor, access: Access, window: Shape) -> None:
    user, draft = access.user, editor[access.computation.name]
    wrapper = editor[user.called[0]] if user.opcode == "async-start" else None
    if access.number is not None and opcodes.is_start(user):
        draft.reshape(user.name, (0, access.number), window)
        if wrapper:
            wrapper.reshape(wrapper.parameter(access.number).name, (), window)
    if access.result is None:
        return
    draft.reshape(access.last.name, access.result, window)
    if opcodes.is_start(user):
        draft.reshape(user.name, (1, *access.result), window)
    if wrapper:
        wrapper.reshape(wrapper.root_name, access.result, window)
