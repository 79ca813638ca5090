"""Finds the stacks that can move to the host, and moves those that were chosen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index
from autoreorder.rewrites.candidates import OFFLOAD, Candidate, Offer, Refusal, Transfer
from autoreorder.rewrites.dead_code import drop_unused_operands
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.offloading import transfer_name, why_not_offloaded
from autoreorder.rewrites.stacks.loads import has_plain_state, plan_loads
from autoreorder.rewrites.stacks.moves import move_to_host
from autoreorder.rewrites.stacks.proof import prove
from autoreorder.rewrites.stacks.slices import (
    CONFIG_FIELDS,
    CONFIG_KEY,
    SliceCopies,
    first_config,
    nests_offsets,
)
from autoreorder.rewrites.stacks.uses import Stack, UnprovedError, follow, follow_in_loop, is_fill, require
from autoreorder.rewrites.stacks.windows import window_shape

LEAST_STACK_BYTES = 1 << 20  # below this, the launches of its copies cost more than its memory is worth


def find_stacks(module: Module, least_bytes: int = LEAST_STACK_BYTES) -> Offer:
    proved, refusals = _proved(module, least_bytes)
    return Offer([_candidate(module, stack) for stack in proved], refusals)


def offload_stacks(module: Module, chosen: Sequence[Candidate], jax_version: str = "") -> Module:
    """Takes candidates of this very module, in any order. The version counts only if the module has no config."""
    if not chosen:
        return module
    wanted = {(each.computation, each.instruction): each for each in chosen}
    homes = opcodes.sequences(module)
    stacks = [
        _followed(module, home, wanted[home.name, each.name])
        for home in homes
        for each in home.instructions
        if (home.name, each.name) in wanted
    ]
    editor = Editor(module)
    copies = SliceCopies(editor, nests_offsets(module, jax_version))
    for stack in stacks:
        prove(module, stack)
        move_to_host(editor, copies, stack)
    for access in (each for stack in stacks for each in stack.accesses if each.slicing.updates):
        drop_unused_operands(editor, editor[access.computation.name], access.user.name)
    return editor.finish()


def transfers_of(moved: Module, stack: Candidate) -> list[str]:
    """The starts of its loads and stores, in a module in which it has been moved."""
    stems = tuple(transfer_name(stack.instruction, each) for each in ("load-start", "store-start"))
    return [each.name for c in opcodes.sequences(moved) for each in c.instructions if each.name.startswith(stems)]


def _proved(module: Module, least_bytes: int) -> tuple[list[Stack], list[Refusal]]:
    """What cannot stay on the host for its whole life may still be parked there for one loop."""
    fields = cache(lambda: first_config(module).keys())
    proved: list[Stack] = []
    refused: list[tuple[Stack, str]] = []

    def judge(stack: Stack) -> None:
        try:
            prove(module, stack)
            require(fields() <= CONFIG_FIELDS, f"this XLA spells {CONFIG_KEY} in a way that is not known")
            proved.append(stack)
        except UnprovedError as error:
            refused.append((stack, str(error)))

    for stack in _written_by_loops(module, least_bytes):
        judge(stack)
    taken = {each for stack in proved for each in stack.holders}
    for stack in _sliced_by_loops(module, least_bytes, taken):
        judge(stack)
    told, refusals = {each for stack in proved for each in stack.holders}, []
    for stack, reason in refused:
        if told.isdisjoint(stack.holders):
            refusals.append(Refusal(OFFLOAD, stack.home.name, stack.fill.name, stack.fill.shape.size_bytes, reason))
            told.update(stack.holders)
    return proved, refusals


def _candidate(module: Module, stack: Stack) -> Candidate:
    identity = OFFLOAD, stack.home.name, stack.fill.name, stack.fill.shape.size_bytes
    inside = [each for visit in stack.visits for each in visit.accesses]
    telling = next((each for each in inside if each.result is not None), inside[0])
    views = (stack.home.by_name[name] for computation, name, _ in stack.holders if computation == stack.home.name)
    copies = tuple(each.name for each in views if each.opcode == "copy")
    loop = stack.visits[0].loop.name if stack.is_parked else ""
    return Candidate(*identity, _transfers(module, stack), (telling.computation.name, telling.user.name), copies, loop)


def _followed(module: Module, home: Computation, stack: Candidate) -> Stack:
    if not stack.loop:
        return follow(module, home, home.by_name[stack.instruction])
    loop = home.by_name[stack.loop]
    return follow_in_loop(module, home, loop, home.by_name[loop.operands[0]].operands.index(stack.instruction))


def _sliced_by_loops(module: Module, least_bytes: int, taken: set[tuple[str, str, Index]]) -> Iterator[Stack]:
    """Each temporary in the last loop that slices it, which in a training step is the backward pass."""
    for home in (each for each in opcodes.sequences(module) if "while" in each.opcodes):
        seen: set[str] = set()
        loops = (each for each in reversed(home.callers) if each.opcode == "while")
        for loop in (each for each in loops if has_plain_state(module, home, each)):
            given = home.operands_of(home.by_name[loop.operands[0]])
            for element, array in enumerate(given):
                shape, maker = array.shape, _under(home, array, ("bitcast",))
                is_held = _under(home, array, ("bitcast", "get-tuple-element")).opcode in ("constant", "parameter")
                if shape.size_bytes < least_bytes or shape.is_tuple or is_held or why_not_offloaded(shape):
                    continue
                if maker.name in seen or given.count(array) > 1 or (home.name, loop.name, (element,)) in taken:
                    continue
                stack = follow_in_loop(module, home, loop, element)
                if stack.accesses:
                    seen.add(maker.name)
                    yield stack


def _under(home: Computation, instruction: Instruction, views: tuple[str, ...]) -> Instruction:
    while instruction.opcode in views:
        instruction = home.by_name[instruction.operands[0]]
    return instruction


def _written_by_loops(module: Module, least_bytes: int) -> Iterator[Stack]:
    for home in opcodes.sequences(module):
        held: set[str] = set()  # a copy of a stack moves with it
        for each in home.instructions if "while" in home.opcodes else ():
            if each.shape.size_bytes < least_bytes or each.name in held or not is_fill(module, home, each):
                continue
            stack = follow(module, home, each)
            if any(access.result is not None for visit in stack.visits for access in visit.accesses):
                held.update(name for computation, name, _ in stack.holders if computation == home.name)
                yield stack


def _sources(writer: Instruction) -> tuple[str, ...]:
    """An async writer is a copy, which the store replaces. Its first operand is the stack."""
    return writer.operands[1:] if opcodes.is_start(writer) else (writer.name,)


def _transfers(module: Module, stack: Stack) -> tuple[Transfer, ...]:
    size_bytes = window_shape(stack.accesses[0]).size_bytes
    loads = plan_loads(module, stack)
    stores = [
        Transfer(each.computation.name, size_bytes, True, _sources(each.user))
        for each in stack.accesses
        if each.result is not None
    ]
    first_loads = [Transfer(stack.home.name, size_bytes, False) for each in loads if each.prefetch]
    if stack.is_parked:
        whole = stack.home.name, stack.fill.shape.size_bytes
        stores += [Transfer(*whole, True), *[Transfer(*whole, False)] * len(stack.takers)]
    return (*stores, *first_loads, *(Transfer(each.readers[0].computation.name, size_bytes, False) for each in loads))
