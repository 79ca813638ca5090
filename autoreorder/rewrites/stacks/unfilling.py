"""Drops the fill of a stack that stays on the device, where each slice is written before it is read.

A scan fills all that it stacks with zeros first, and XLA copies one fill for each further stack of that shape.
"""

from __future__ import annotations

from collections.abc import Sequence

from autoreorder.hlo.custom_calls import is_allocation
from autoreorder.hlo.module import Instruction, Module
from autoreorder.rewrites.candidates import UNFILL, Edit, Offer
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.effects import Effect, OrderedStep
from autoreorder.rewrites.stacks.fills import ELEMENT, allocate, replace_fill
from autoreorder.rewrites.stacks.offers import LEAST_STACK_BYTES, written_by_loops
from autoreorder.rewrites.stacks.proof import prove
from autoreorder.rewrites.stacks.uses import Stack, UnprovedError, follow


def find_fills(module: Module, least_bytes: int = LEAST_STACK_BYTES) -> Offer:
    """A fill that stays is no refusal: it holds no memory."""
    found = []
    for stack in written_by_loops(module, least_bytes):
        if not is_allocation(stack.fill) and _is_dead(module, stack):
            writer = next(each for each in stack.accesses if each.is_write)
            place = UNFILL, stack.home.name, stack.fill.name
            found.append(Edit(*place, stack.fill.shape.size_bytes, (writer.computation.name, writer.user.name)))
    return Offer(found, [])


def drop_fills(module: Module, chosen: Sequence[Edit]) -> Module:
    editor = Editor(module)
    for each in chosen:
        home = module.computations[each.computation]
        stack = follow(module, home, home.by_name[each.instruction])
        replace_fill(editor, stack, allocate(editor[home.name], "stack", stack.fill.shape, stack.fill.name))
    return editor.finish()


def fill_effect(fill: Edit, step: OrderedStep, _offered: Sequence[Edit]) -> Effect:
    """A kernel that fills several arrays is spared its share."""
    home = step[fill.computation]
    kernel: Instruction = home.computation.by_name[fill.instruction]
    if kernel.opcode == ELEMENT:
        kernel = home.computation.by_name[kernel.operands[0]]
    saved = home.runs * home.duration(kernel.name) * fill.size_bytes // kernel.shape.size_bytes
    return Effect(time=-saved, replaces=((fill.computation, kernel.name),))


def _is_dead(module: Module, stack: Stack) -> bool:
    """Not if a writer adds to it, nor if it is the writer of the first slice too."""
    try:
        prove(module, stack)
    except UnprovedError:
        return False
    return not any(each.finds_fill or each.number is None for each in stack.accesses)
