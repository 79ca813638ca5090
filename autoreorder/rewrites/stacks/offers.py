"""Finds the stacks that can move to the host, and moves those that were chosen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index
from autoreorder.rewrites.candidates import OFFLOAD, PARTS, Edit, Offer, Refusal
from autoreorder.rewrites.dead_code import drop_unused_operands
from autoreorder.rewrites.editing import Editor
from autoreorder.rewrites.offloading import transfer_name, why_not_offloaded
from autoreorder.rewrites.stacks.accumulators import Touches, brief_touches, move_accumulator
from autoreorder.rewrites.stacks.loads import has_plain_state, late_writers, may_grow, plan_loads, sources_of
from autoreorder.rewrites.stacks.moves import ALIGNMENT, move_to_host
from autoreorder.rewrites.stacks.proof import prove
from autoreorder.rewrites.stacks.slice_copies import SliceCopies
from autoreorder.rewrites.stacks.slices import CONFIG_FIELDS, CONFIG_KEY, first_config, nests_offsets
from autoreorder.rewrites.stacks.uses import Stack, UnprovedError, follow, follow_in_loop, is_fill, parked
from autoreorder.rewrites.stacks.windows import window_shape

LEAST_STACK_BYTES = 1 << 20  # below this, the launches of its copies cost more than its memory is worth
_LEAST_PIECES = 16  # in a slice that can be divided

# Variants, which plans store.
LATE = "late"  # a slice is stored in the iteration after the one that makes it
UNFILLED = "unfilled"  # it is parked for a loop that writes all of it, so nothing is stored before
ACCUMULATOR = "accumulator"  # each iteration loads all of it
# It moves although inner loops carry it, or its writers read it. The plain variant of its place only parks it.
REVISITED = "revisited"

_Holder = tuple[str, str, Index]


class StackTransfer(NamedTuple):
    """A copy over the host link, in each run of a computation. It has a buffer of its size on the device."""

    computation: str
    size_bytes: int
    to_host: bool
    after: tuple[str, ...] = ()  # instructions that must have run
    before: tuple[str, ...] = ()  # instructions that wait for it


@dataclass(frozen=True)
class StackEdit(Edit):
    transfers: tuple[StackTransfer, ...] = ()
    copies: tuple[str, ...] = ()  # of the whole stack, in `computation`; they leave the device with it
    loop: str = ""  # if it is on the host during this loop alone
    replaces: tuple[tuple[str, str], ...] = ()  # by computation and name, the kernels that go or get shorter


def find_stacks(module: Module, least_bytes: int = LEAST_STACK_BYTES) -> Offer:
    """What cannot stay on the host for its whole life may still be parked there for one loop."""
    candidates: list[Edit] = []
    taken: set[_Holder] = set()
    refused: list[tuple[Stack, str]] = []

    def judge(stack: Stack) -> None:
        if reason := _why_not(module, stack):
            refused.append((stack, reason))
        else:
            candidates.extend(_candidates(module, stack))
            taken.update(stack.holders)

    for stack in written_by_loops(module, least_bytes):
        judge(stack)
    seen: set[tuple[str, str]] = set()  # each array is parked for the last loop that slices it: the backward pass
    for home, loop, element in _given_to_loops(module, least_bytes):
        stack = parked(home, loop, element)
        maker = home.name, _under(home, stack.fill, ("bitcast",)).name
        if maker in seen or (home.name, loop.name, (element,)) in taken:
            continue
        sliced = follow_in_loop(module, home, loop, element)
        if sliced.accesses:
            judge(sliced)
            seen.add(maker)
        elif touches := brief_touches(module, loop, element):
            candidates.append(_accumulator(stack, touches))
            taken.update(stack.holders)
            seen.add(maker)
    refusals = []
    for stack, reason in refused:
        if taken.isdisjoint(stack.holders):
            refusals.append(Refusal(OFFLOAD, stack.home.name, stack.fill.name, stack.fill.shape.size_bytes, reason))
            taken.update(stack.holders)
    return Offer(candidates, refusals)


def find_parkings(module: Module) -> Iterator[Edit]:
    """All that can be parked for a loop, even where `find_stacks` offers to move the same array for longer."""
    for home, loop, element in _given_to_loops(module, LEAST_STACK_BYTES):
        stack = follow_in_loop(module, home, loop, element)
        if stack.accesses and not _why_not(module, stack):
            yield from _candidates(module, stack)


def offload_stacks(module: Module, chosen: Sequence[Edit], jax_version: str = "") -> Module:
    """Takes candidates of this very module, in any order. The version counts only if the module has no config."""
    wanted = {(each.computation, each.instruction): each for each in chosen if isinstance(each, StackEdit)}
    if not wanted:
        return module
    places = ((home.name, name) for home in opcodes.sequences(module) for name in home.names)
    stacks = [(wanted[place], _followed(module, wanted[place])) for place in places if place in wanted]
    editor = Editor(module)
    copies = SliceCopies(editor, nests_offsets(module, jax_version))
    for candidate, stack in stacks:
        if candidate.variant == ACCUMULATOR:
            move_accumulator(editor, stack)
            continue
        prove(module, stack)
        parts = candidate.parts if candidate.is_divisible else PARTS
        move_to_host(editor, copies, stack, parts, candidate.variant == LATE)
    for access in (each for _, stack in stacks for each in stack.accesses if each.slicing.updates):
        drop_unused_operands(editor, editor[access.computation.name], access.user.name)
    return editor.finish()


def transfers_of(moved: Module, stack: Edit) -> list[str]:
    """The starts of its loads and stores, in a module in which it has been moved."""
    stems = tuple(transfer_name(stack.instruction, each) for each in ("load-start", "store-start"))
    return [name for each in opcodes.sequences(moved) for name in each.names if name.startswith(stems)]


def _why_not(module: Module, stack: Stack) -> str:
    try:
        prove(module, stack)
    except UnprovedError as error:
        return str(error)
    is_known = first_config(module).keys() <= CONFIG_FIELDS
    return "" if is_known else f"this XLA spells {CONFIG_KEY} in a way that is not known"


def _followed(module: Module, candidate: StackEdit) -> Stack:
    home = module.computations[candidate.computation]
    if not candidate.loop:
        return follow(module, home, home.by_name[candidate.instruction])
    loop = home.by_name[candidate.loop]
    element = home.by_name[loop.operands[0]].operands.index(candidate.instruction)
    if candidate.variant == ACCUMULATOR:
        return parked(home, loop, element)
    return replace(follow_in_loop(module, home, loop, element), keeps_fill=candidate.variant != UNFILLED)


def written_by_loops(module: Module, least_bytes: int) -> Iterator[Stack]:
    for home in opcodes.sequences(module):
        held: set[str] = set()  # a copy of a stack moves with it
        for each in home.instructions if "while" in home.opcodes else ():
            if each.shape.size_bytes < least_bytes or each.name in held or not is_fill(module, home, each):
                continue
            stack = follow(module, home, each)
            if any(access.is_write for visit in stack.visits for access in visit.own):
                held.update(name for computation, name, _ in stack.holders if computation == home.name)
                yield stack


def _given_to_loops(module: Module, least_bytes: int) -> Iterator[tuple[Computation, Instruction, int]]:
    """The temporaries in the state of each loop. Outer loops come first, and then the last of each sequence."""
    for home in reversed(opcodes.sequences(module)):
        loops = (each for each in reversed(home.callers_but_fusions) if each.opcode == "while")
        for loop in (each for each in loops if has_plain_state(module, home, each)):
            given = home.operands_of(home.by_name[loop.operands[0]])
            for element, array in enumerate(given):
                if array.shape.size_bytes < least_bytes or array.shape.is_tuple or why_not_offloaded(array.shape):
                    continue
                is_held = _under(home, array, ("bitcast", "get-tuple-element")).opcode in ("constant", "parameter")
                if not is_held and given.count(array) == 1:
                    yield home, loop, element


def _under(home: Computation, instruction: Instruction, views: tuple[str, ...]) -> Instruction:
    while instruction.opcode in views:
        instruction = home.by_name[instruction.operands[0]]
    return instruction


def _candidates(module: Module, stack: Stack) -> Iterator[StackEdit]:
    """Of a proved stack. The simplest variant comes first."""
    inside = [each for visit in stack.visits for each in visit.own]
    telling = next((each for each in inside if each.is_write), inside[0])
    views = (stack.home.by_name[name] for computation, name, _ in stack.holders if computation == stack.home.name)
    is_revisited = any(each.home is not stack.home for each in stack.visits) or any(e.rereads for e in stack.accesses)
    plain = replace(
        _candidate(stack, _transfers(module, stack, is_late=False)),
        writer=(telling.computation.name, telling.user.name),
        copies=tuple(each.name for each in views if each.opcode == "copy"),
        is_divisible=_is_divisible(module, stack),
        replaces=tuple(_replaced(stack)),
        variant=REVISITED if is_revisited and not stack.is_parked else "",
    )
    yield plain
    if late_writers(module, stack):
        yield replace(plain, variant=LATE, transfers=_transfers(module, stack, is_late=True))
    fill = _under(stack.home, stack.fill, ("bitcast", "copy"))
    if stack.is_parked and is_fill(module, stack.home, fill) and (fill.opcode != "fusion" or not fill.operands):
        unfilled = _followed(module, replace(plain, variant=UNFILLED))
        if not _why_not(module, unfilled):
            yield replace(plain, variant=UNFILLED, transfers=_transfers(module, unfilled, is_late=False))


def _candidate(stack: Stack, transfers: tuple[StackTransfer, ...]) -> StackEdit:
    identity = OFFLOAD, stack.home.name, stack.fill.name, stack.fill.shape.size_bytes
    return StackEdit(*identity, transfers=transfers, loop=stack.visits[0].loop.name if stack.is_parked else "")


def _accumulator(stack: Stack, touches: Touches) -> StackEdit:
    inside = touches.body.name, stack.fill.shape.size_bytes
    stores = [StackTransfer(*inside, True, after=(touches.maker,))] if touches.maker else []
    candidate = _candidate(
        stack, (*_whole_transfers(stack), StackTransfer(*inside, False, before=touches.readers), *stores)
    )
    return replace(candidate, variant=ACCUMULATOR, writer=(touches.body.name, touches.readers[0]))


def _replaced(stack: Stack) -> Iterator[tuple[str, str]]:
    fill = _under(stack.home, stack.fill, ("bitcast", "copy", "get-tuple-element"))
    if fill.opcode == "fusion" and not fill.operands:
        yield stack.home.name, fill.name
    for each in stack.accesses:
        if each.slicing.updates or (each.is_write and opcodes.is_start(each.user)):
            yield each.computation.name, each.user.name


def _is_divisible(module: Module, stack: Stack) -> bool:
    """The verifier puts pieces together only where a loop does not load what it has stored itself."""
    visits = [each for each in stack.visits if each.accesses]
    is_mixed = any(any(a.is_write for a in each.own) and any(a.needs_load for a in each.own) for each in visits)
    is_long = window_shape(stack.accesses[0]).element_count >= _LEAST_PIECES * ALIGNMENT
    return not stack.is_parked and is_long and not is_mixed and all(may_grow(module, each) for each in visits)


def _whole_transfers(stack: Stack) -> list[StackTransfer]:
    whole = stack.home.name, stack.fill.shape.size_bytes
    loads = len(stack.visits[0].takers) if stack.is_parked else 0
    return [StackTransfer(*whole, True)] * stack.keeps_fill + [StackTransfer(*whole, False)] * loads


def _transfers(module: Module, stack: Stack, is_late: bool) -> tuple[StackTransfer, ...]:
    size, late = window_shape(stack.accesses[0]).size_bytes, late_writers(module, stack) if is_late else []
    found = _whole_transfers(stack)
    for writer in (each for each in stack.accesses if each.is_write and each not in late):
        found.append(StackTransfer(writer.computation.name, size, True, after=sources_of(writer)))
    for visit in stack.visits:
        for writer in (each for each in visit.own if each in late):
            found.append(StackTransfer(writer.computation.name, size, True, before=(writer.user.name,)))
            found += [
                StackTransfer(visit.home.name, size, to_host) for to_host in (True, False)[: 1 + writer.follows_write]
            ]
    for load in plan_loads(module, stack.events):
        found.append(StackTransfer(load.readers[0].computation.name, size, False))
        found += [StackTransfer(load.visit.home.name, size, False)] if load.visit and load.prefetch else []
    return tuple(found)
