"""Removes what a rewrite leaves unread.

XLA would do so after the pass (`hlo_dce.cc`). It would then pack other arrays than those that we counted, which can
take more memory as well as less.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from autoreorder.hlo.flow import VIEWS
from autoreorder.hlo.module import Instruction, Module
from autoreorder.hlo.shapes import tuple_of
from autoreorder.rewrites.editing import ComputationEditor, Editor
from autoreorder.rewrites.recomputation import why_not_recomputed

_PURE = VIEWS | {"copy-done", "copy-start", "fusion"}


def without_unread_results(module: Module, copied: Mapping[str, Collection[str]]) -> Module:
    """`copied` has, by computation, the instructions that were copied and their copies.

    A fusion and its clone may each be read for some results only, and then need only some of their operands.
    """
    editor = Editor(module)
    for computation, names in copied.items():
        by_name = module.computations[computation].by_name
        if suspects := {name for name in names if by_name[name].opcode == "fusion" and by_name[name].shape.is_tuple}:
            _sweep(editor, editor[computation], suspects, names)
    return editor.finish()


def _sweep(editor: Editor, draft: ComputationEditor, suspects: set[str], copied: Collection[str]) -> None:
    users: dict[str, list[Instruction]] = defaultdict(list)
    for each in reversed(list(draft)):
        if each.name in suspects and each.name != draft.root_name:
            if not users[each.name] and (each.opcode in _PURE or each.name in copied):
                draft.remove(each.name)
                suspects.update(each.operands)
                continue
            if _has_unread_result(editor.module, each, users[each.name]):
                keep_results(editor, draft, each.name, users[each.name])
                drop_unused_operands(editor, draft, each.name)
                suspects.update(set(each.operands) - set(draft[each.name].operands))
        for name in draft[each.name].operands:
            users[name].append(draft[each.name])


def _has_unread_result(module: Module, maker: Instruction, users: Sequence[Instruction]) -> bool:
    """Of a fusion that XLA would trim: it leaves those alone whose configuration lists their results."""
    return (
        maker.opcode == "fusion"
        and all(each.opcode == "get-tuple-element" for each in users)
        and len({each.number for each in users}) < len(maker.shape.elements)
        and module.callees(maker)[0].root.opcode == "tuple"
        and maker.attribute("kind") != "kCustom"
        and "operand_aliasing" not in maker.attribute_text
        and not why_not_recomputed(module, maker)
    )


def keep_results(editor: Editor, draft: ComputationEditor, fusion: str, elements: Sequence[Instruction]) -> None:
    """Only those that these `get-tuple-element`s take."""
    fused = editor[draft[fusion].called[0]]
    root = fused[fused.root_name]
    numbers = sorted({each.number for each in elements})
    kept = tuple(root.operands[number] for number in numbers)
    shape = tuple_of(*(fused[name].shape for name in kept))
    fused.update(root.edited(operands=kept, shape=shape))
    drop_dead(fused)
    draft.reshape(fusion, (), shape)
    for each in (draft[element.name] for element in elements):
        draft.update(each.edited(attributes=each.attributes | {"index": str(numbers.index(each.number))}))


def drop_dead(fused: ComputationEditor) -> None:
    """All that the root does not need, but for parameters."""
    fused.drop_unused(lambda each: each.opcode != "parameter")


def drop_unused_operands(editor: Editor, draft: ComputationEditor, fusion: str) -> None:
    """XLA refuses a fusion with a parameter that nothing uses. This renumbers the operands, so it comes last."""
    kernel = draft[fusion]
    fused = editor[kernel.called[0]]
    kept: list[str] = []
    for parameter in sorted((each for each in fused if each.opcode == "parameter"), key=lambda each: each.number):
        if fused.users(parameter.name):
            fused.update(parameter.edited(literal=str(len(kept))))
            kept.append(kernel.operands[parameter.number])
        else:
            fused.remove(parameter.name)
    draft.update(kernel.edited(operands=tuple(kept)))
