"""How an array gets to the host in the first place: it is allocated there with no fill, or it is copied there whole."""

from __future__ import annotations

from autoreorder.hlo.shapes import Shape
from autoreorder.rewrites.dead_code import keep_results
from autoreorder.rewrites.editing import ComputationEditor, Editor
from autoreorder.rewrites.offloading import host_copy, in_host_memory
from autoreorder.rewrites.stacks.uses import Stack, is_fill

ELEMENT = "get-tuple-element"


def allocate(sequence: ComputationEditor, stem: str, shape: Shape, before: str) -> str:
    """A buffer that holds nothing yet."""
    return sequence.add(stem, "custom-call", shape, place=sequence.place(before), custom_call_target='"AllocateBuffer"')


def replace_fill(editor: Editor, stack: Stack, empty: str) -> None:
    home, fill = editor[stack.home.name], stack.fill.name
    makers = [fill, *home[fill].operands] if home[fill].opcode == ELEMENT else [fill]
    home.order_after(empty, (name for each in makers for name in home[each].control_predecessors))
    home.redirect(fill, empty, spared=stack.copies)
    _drop_if_unused(editor, stack, fill, empty)


def park(editor: Editor, stack: Stack, whole: Shape) -> str:
    """Gives the loop the array in host memory, and loads all of it again for what takes it from the loop.

    The store waits for earlier loops: their own slices would queue behind it, which the simulator does not see.
    """
    home, visit = editor[stack.home.name], stack.visits[0]
    initial, (element,) = visit.loop.operands[0], visit.element
    given = home[initial].operands[element]
    if stack.keeps_fill:
        earlier = [each.name for each in list(home)[: home.place(initial)] if each.opcode == "while"]
        view = home.add("stack", "bitcast", whole, [given], place=max(map(home.place, (given, *earlier))) + 1)
        start, done = host_copy(stack.fill, view, whole, editor.names, to_host=True)
        home.order_after(home.insert(start, home.place(view) + 1), earlier)
        on_host = home.insert(done, home.place(initial))
    else:
        on_host = allocate(home, "stack", in_host_memory(whole), initial)
    home.set_operand(initial, element, on_host)
    _drop_if_unused(editor, stack, given, on_host)
    for taker in visit.takers:
        home.reshape(taker.name, (), in_host_memory(whole))
        load, place = host_copy(stack.fill, taker.name, whole, editor.names, to_host=False), home.place(taker.name) + 1
        home.redirect(taker.name, home.add("stack", "bitcast", taker.shape, [load[-1].name], place=place))
        for each in reversed(load):
            home.insert(each, place)
    return on_host


def _drop_if_unused(editor: Editor, stack: Stack, name: str, heir: str) -> None:
    home, given = editor[stack.home.name], stack.home.by_name.get(name)
    may_go = given and (given.opcode == "bitcast" or is_fill(editor.module, stack.home, given))
    if not may_go or home.users(name) or name == home.root_name:
        return
    fill = home[name]
    home.remove(name, [heir] if home.place(heir) <= home.place(name) else [])
    if fill.opcode in ("bitcast", "copy"):
        _drop_if_unused(editor, stack, fill.operands[0], heir)
    elif fill.opcode == ELEMENT:
        _drop_unused_results(editor, home, fill.operands[0])


def _drop_unused_results(editor: Editor, home: ComputationEditor, maker: str) -> None:
    """Of a fusion that fills several arrays."""
    others = home.users(maker)
    if home.root_name == maker or any(each.opcode != ELEMENT for each in others):
        return
    if others:
        keep_results(editor, home, maker, others)
    else:
        home.remove(maker)
