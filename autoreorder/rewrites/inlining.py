"""Replaces calls by their callees, so that work can overlap across a call's boundary."""

from __future__ import annotations

from collections.abc import Container

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.limits import MAX_INLINING_GROWTH, MAX_INSTRUCTIONS
from autoreorder.hlo.module import Instruction, Module
from autoreorder.rewrites.async_pairs import is_stream_call
from autoreorder.rewrites.editing import OWN_THEIR_CALLEES, ComputationEditor, Editor, rewired


def is_inlineable(instruction: Instruction) -> bool:
    """A call is inlined unless it asks not to be, runs on a stream of its own, or has settings that would be lost."""
    if instruction.opcode != "call":
        return False
    asked = instruction.frontend_attributes
    return (
        asked.get("inlineable") not in ("false", "xla_late")
        and not is_stream_call(instruction)
        and "backend_config" not in instruction.attributes
    )


def inline_calls(module: Module) -> Module:
    sequences = opcodes.sequences(module)
    calls = {each for computation in sequences for each in computation.callers if is_inlineable(each)}
    if not calls:
        return module
    _refuse_explosion(module, calls)
    editor = Editor(module)
    # A callee that something else still runs keeps its names. Otherwise its first copy takes them over.
    spent = {name for c in module.computations.values() for i in c.callers if i not in calls for name in i.called}
    for computation in (each for each in sequences if not calls.isdisjoint(each.callers)):
        sequence, renamed = editor[computation.name], dict[str, str]()
        owed: dict[str, tuple[str, ...]] = {}  # control predecessors of a call that left no result to carry them
        for original in sequence.take_all():
            needed = (*original.operands, *original.control_predecessors) if owed else ()
            instruction = rewired(original, renamed, original.name)
            instruction = _after(instruction, tuple(name for each in needed for name in owed.get(each, ())))
            if original not in calls:
                renamed[original.name] = sequence.append(instruction)
                continue
            renamed[original.name] = result = _splice(editor, instruction, sequence, computation.by_name, spent)
            if result in instruction.operands and instruction.control_predecessors:
                owed[original.name] = instruction.control_predecessors
        sequence.root_name = renamed[computation.root_name]
    return editor.finish()


def _refuse_explosion(module: Module, calls: set[Instruction]) -> None:
    sizes: dict[str, int] = {}
    for name, computation in module.computations.items():
        copied = (each for each in computation.instructions if each in calls or each.opcode in OWN_THEIR_CALLEES)
        sizes[name] = len(computation.instructions) + sum(sizes[callee] for each in copied for callee in each.called)
    if sizes[module.entry_name] > MAX_INSTRUCTIONS:
        raise InputError(f"{module.source}: inlined, it has more instructions than the limit of {MAX_INSTRUCTIONS:,}")
    if sizes[module.entry_name] > MAX_INLINING_GROWTH * sum(len(c.instructions) for c in module.computations.values()):
        raise InputError(
            f"{module.source}: inlining its calls would make it more than the limit of {MAX_INLINING_GROWTH} times as "
            'long; give some of them frontend_attributes={inlineable="false"}'
        )


def _splice(
    editor: Editor, call: Instruction, sequence: ComputationEditor, neighbours: Container[str], spent: set[str]
) -> str:
    """Appends the callee's sequence, and returns the name of its result."""
    callee, renamed = editor.current(call.called[0]), dict[str, str]()
    is_copy = callee.name in spent
    spent.add(callee.name)
    for original in callee.instructions:
        if original.opcode == "parameter":
            renamed[original.name] = call.operands[original.number]
            continue
        clashes = is_copy or original.name in sequence.by_name or original.name in neighbours
        name = editor.names.fresh(original.name) if clashes and not original.is_implicit else original.name
        instruction = _after(rewired(original, renamed, name), call.control_predecessors)
        called = editor.own_callees(instruction) if is_copy else instruction.called
        renamed[original.name] = sequence.append(instruction.edited(called=called))
    return renamed[callee.root_name]


def _after(instruction: Instruction, names: tuple[str, ...]) -> Instruction:
    if not names or instruction.is_implicit:
        return instruction
    return instruction.edited(control_predecessors=tuple(dict.fromkeys(instruction.control_predecessors + names)))
