"""Finds the stacks that can move to the host, and moves those that were chosen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Module
from autoreorder.rewrites.candidates import OFFLOAD, Candidate, Offer, Refusal, Transfer
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.stacks.loads import plan_loads
from autoreorder.rewrites.stacks.moves import move_to_host
from autoreorder.rewrites.stacks.proof import prove
from autoreorder.rewrites.stacks.scalars import Scalars
from autoreorder.rewrites.stacks.slices import (
    CONFIG_FIELDS,
    CONFIG_KEY,
    SliceCopies,
    first_config,
    nests_offsets,
    transfer_name,
)
from autoreorder.rewrites.stacks.uses import Stack, UnprovedError, follow, is_fill, require
from autoreorder.rewrites.stacks.windows import drop_unused_operands, window_shape

LEAST_STACK_BYTES = 1 << 20  # below this, the launches of its copies cost more than its memory is worth


def find_stacks(module: Module, least_bytes: int = LEAST_STACK_BYTES) -> Offer:
    offer = Offer([], [])
    scalars, fields = cache(lambda: Scalars(module)), cache(lambda: first_config(module).keys())
    for stack in _written_by_loops(module, least_bytes):
        identity = OFFLOAD, stack.home.name, stack.fill.name, stack.fill.shape.size_bytes
        try:
            prove(module, stack, scalars())
            require(fields() <= CONFIG_FIELDS, f"this XLA spells {CONFIG_KEY} in a way that is not known")
        except UnprovedError as error:
            offer.refusals.append(Refusal(*identity, str(error)))
            continue
        writer = next(each for visit in stack.visits for each in visit.accesses if each.result is not None)
        views = (stack.home.by_name[name] for computation, name, _ in stack.holders if computation == stack.home.name)
        copies = tuple(each.name for each in views if each.opcode == "copy")
        source = writer.computation.name, writer.user.name
        offer.candidates.append(Candidate(*identity, _transfers(module, stack), source, copies))
    return offer


def offload_stacks(module: Module, chosen: Sequence[Candidate], jax_version: str = "") -> Module:
    """Takes candidates of this very module, in any order. The version counts only if the module has no config."""
    if not chosen:
        return module
    wanted = {(each.computation, each.instruction) for each in chosen}
    homes = opcodes.sequences(module)
    stacks = [
        follow(module, home, each) for home in homes for each in home.instructions if (home.name, each.name) in wanted
    ]
    scalars, editor = Scalars(module), Editor(module)
    copies = SliceCopies(editor, nests_offsets(module, jax_version))
    for stack in stacks:
        prove(module, stack, scalars)
        move_to_host(editor, copies, stack)
    for access in (each for stack in stacks for each in stack.accesses if each.slicing.updates):
        drop_unused_operands(editor, access)
    return editor.finish()


def transfers_of(moved: Module, stack: Candidate) -> list[str]:
    """The starts of its loads and stores, in a module in which it has been moved."""
    stems = tuple(transfer_name(stack.instruction, each) for each in ("load-start", "store-start"))
    return [each.name for c in opcodes.sequences(moved) for each in c.callers if each.name.startswith(stems)]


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


def _transfers(module: Module, stack: Stack) -> tuple[Transfer, ...]:
    size_bytes = window_shape(stack.accesses[0]).size_bytes
    loads = plan_loads(module, stack)
    stores = [Transfer(each.computation.name, size_bytes, True) for each in stack.accesses if each.result is not None]
    first_loads = [Transfer(stack.home.name, size_bytes, False) for each in loads if each.prefetch]
    return (*stores, *first_loads, *(Transfer(each.readers[0].computation.name, size_bytes, False) for each in loads))
