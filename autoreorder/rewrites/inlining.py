"""Replaces calls by their callees, so that work can overlap across a call's boundary."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from autoreorder.errors import InputError
from autoreorder.hlo import opcodes
from autoreorder.hlo.limits import MAX_INLINING_GROWTH, MAX_INSTRUCTIONS
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.rewrites.cloning import OWN_THEIR_CALLEES, own_callees, rewired
from autoreorder.rewrites.names import Names
from autoreorder.rewrites.streams import is_stream_call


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


def inline_calls(module: Module, kept: Container[str] = ()) -> Module:
    """Inlines every inlineable call of every sequence, but for those named in `kept`."""
    sequences = {computation.name for computation in opcodes.sequences(module)}
    calls = {
        each
        for name in sequences
        for each in module.computations[name].instructions
        if is_inlineable(each) and each.name not in kept
    }
    if not calls:
        return module
    _refuse_explosion(module, calls)
    inliner = _Inliner(module, calls)
    for name, computation in module.computations.items():
        inliner.computations[name] = inliner.flattened(computation) if name in sequences else computation
    return replace(module, computations=_without_dead(inliner.computations, module))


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


def _without_dead(computations: dict[str, Computation], original: Module) -> dict[str, Computation]:
    """Drops the callees that nothing calls any more."""
    once_called = {name for c in original.computations.values() for each in c.instructions for name in each.called}
    alive = {name for name in original.computations if name not in once_called} | {original.entry_name}
    for name, computation in reversed(computations.items()):
        if name in alive:
            alive.update(callee for each in computation.instructions for callee in each.called)
    return {name: computation for name, computation in computations.items() if name in alive}


class _Inliner:
    def __init__(self, module: Module, calls: set[Instruction]) -> None:
        self.calls = calls
        self.names = Names(module)
        self.computations: dict[str, Computation] = {}
        everything = [each for computation in module.computations.values() for each in computation.instructions]
        # A callee that something else still runs keeps its names. Otherwise its first copy takes them over.
        self.spent = {name for each in everything if each not in calls for name in each.called}

    def flattened(self, computation: Computation) -> Computation:
        if self.calls.isdisjoint(computation.instructions):
            return computation
        placed: dict[str, Instruction] = {}
        renamed: dict[str, str] = {}
        owed: dict[str, tuple[str, ...]] = {}  # control predecessors of a call that left no result to carry them
        for original in computation.instructions:
            instruction = rewired(original, renamed, original.name)
            needed = (*original.operands, *original.control_predecessors) if owed else ()
            instruction = _after(instruction, tuple(name for each in needed for name in owed.get(each, ())))
            if original in self.calls:
                renamed[original.name] = result = self.splice(instruction, placed, computation.by_name)
                if result in instruction.operands and instruction.control_predecessors:
                    owed[original.name] = instruction.control_predecessors
            else:
                renamed[original.name] = instruction.name
                placed.setdefault(instruction.name, instruction)
        return replace(computation, instructions=tuple(placed.values()), root_name=renamed[computation.root_name])

    def splice(self, call: Instruction, placed: dict[str, Instruction], neighbours: Container[str]) -> str:
        """Appends the callee's sequence, and returns the name of its result."""
        callee = self.computations[call.called[0]]
        is_copy = callee.name in self.spent
        self.spent.add(callee.name)
        renamed: dict[str, str] = {}
        for original in callee.instructions:
            if original.opcode == "parameter":
                renamed[original.name] = call.operands[original.number]
                continue
            clashes = is_copy or original.name in placed or original.name in neighbours
            name = self.names.fresh(original.name) if clashes and not original.is_implicit else original.name
            instruction = _after(rewired(original, renamed, name), call.control_predecessors)
            called = own_callees(instruction, self.computations, self.names) if is_copy else instruction.called
            instruction = instruction.edited(called=called)
            renamed[original.name] = instruction.name
            placed.setdefault(instruction.name, instruction)
        return renamed[callee.root_name]


def _after(instruction: Instruction, names: tuple[str, ...]) -> Instruction:
    if not names or instruction.is_implicit:
        return instruction
    return instruction.edited(control_predecessors=tuple(dict.fromkeys(instruction.control_predecessors + names)))
