"""An array that a loop carries and touches only briefly in each iteration, such as a sum of gradients.

It lives on the host. Each iteration loads all of it and, if it changes it, stores it again.
"""

from __future__ import annotations

from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.flow import flow_of
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.offloading import host_copy, in_host_memory
from autoreorder.rewrites.recomputation import has_addend
from autoreorder.rewrites.stacks.fills import ELEMENT, park
from autoreorder.rewrites.stacks.uses import Stack

# With no inner loop to be absent for, it may be in use for a quarter of a body that is long enough to hide its copies.
_BUSY_SHARE, _LEAST_INSTRUCTIONS = 4, 100


class Touches(NamedTuple):
    """In a loop's body."""

    body: Computation
    readers: tuple[str, ...]  # of what the iteration is given
    maker: str  # of what it hands on; empty if that is the same


def brief_touches(module: Module, loop: Instruction, element: int) -> Touches | None:
    """None unless the array lies idle for most of an iteration, and a copy can stand in for it. The state is plain."""
    condition, body = module.callees(loop)
    flow, state = flow_of(body), body.parameters[0].name
    values = flow.values
    old, (new,) = values.find(state, (element,)), values.held_by(flow.operands[flow.root][element])
    if old is None or not values.readers[old] or _takers(condition, element):
        return None
    handed_on = values.held_by(flow.root)
    is_changed = new != old
    if handed_on.count(new) > 1 or (is_changed and (old in handed_on or values.maker[new] == flow.position[state])):
        return None
    touched = {*values.readers[old], *values.readers[new], *[values.maker[new]] * is_changed}
    if any(has_addend(flow.instructions[at]) for at in touched):
        return None
    first, last = min(touched), max(flow.done[at] for at in touched)
    loops = [at for at, each in enumerate(flow.instructions) if opcodes.sequences_run_by(module, each)]
    is_brief = max((last - first) * _BUSY_SHARE, _LEAST_INSTRUCTIONS) < len(flow.instructions)
    if any(first <= at <= last for at in loops) or not (loops or is_brief):
        return None
    names = [flow.instructions[at].name for at in (values.maker[new], *values.readers[old])]
    return Touches(body, tuple(names[1:]), names[0] if is_changed else "")


def _takers(computation: Computation, element: int) -> list[Instruction]:
    return [each for each in flow_of(computation).users_of(computation.parameters[0].name) if each.number == element]


def move_accumulator(editor: Editor, stack: Stack) -> None:
    visit, shape = stack.visits[0], stack.fill.shape
    (element,), host = visit.element, in_host_memory(shape)
    touches = brief_touches(editor.module, visit.loop, element)
    assert touches
    condition, body = (editor[name] for name in visit.loop.called)
    state, root = body.parameter().name, body.root_name
    holders = [(name, holder) for name, holder, _ in stack.holders]
    for name, holder in (*holders, (condition.name, condition.parameter().name), (body.name, state), (body.name, root)):
        editor[name].reshape(holder, visit.element, host)
    park(editor, stack, shape)
    takers, top = [each.name for each in _takers(touches.body, element)], body.place(state) + 1
    on_host = body.add("stack", ELEMENT, host, [state], place=top, index=str(element))
    start, done = host_copy(stack.fill, on_host, shape, editor.names, to_host=False)
    body.insert(start, top + 1)
    body.insert(done, top + 2)
    for taker in takers:
        body.redirect(taker, done.name)
        body.remove(taker, [done.name])
    if touches.maker:
        following = body[root].operands[element]
        store, stored = host_copy(stack.fill, following, shape, editor.names, to_host=True)
        body.order_after(body.insert(store, body.place(following) + 1), [done.name])
        on_host = body.insert(stored, body.place(root))
    body.set_operand(root, element, on_host)
    body.sink(done.name)
    body.move(start.name, body.place(done.name))
