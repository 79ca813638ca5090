"""Takes rewrites back, wholly or in part, by applying the others to the input again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from autoreorder.hlo.module import Module
from autoreorder.model.vectors import Integers
from autoreorder.rewrites.candidates import PARTS, RECOMPUTE, Edit
from autoreorder.rewrites.copies import Copy, Reader, why_not_applied
from autoreorder.rewrites.kinds import KINDS
from autoreorder.rewrites.records import Rewrite
from autoreorder.rewrites.stages import Stage
from autoreorder.search.candidate import Candidate, Rewritten
from autoreorder.search.ordered import SequenceOrder, StepOrder
from autoreorder.search.proposal import orders_by, priorities_of
from autoreorder.target import Target

_FEW_PARTS = 32  # to give back one part in so many is not worth a new module

Parts = Mapping[int, int]  # by the number of a rewrite: how many of its `PARTS` stay
_Names = dict[str, str | None]  # what the instructions that rewrites added are called now; None if they are gone


def changes_of(rewritten: Rewritten) -> list[Edit | Copy]:
    """One for each of its rewrites."""
    return [each for stage in rewritten.stages for each in stage.candidates or stage.copies]


def needless(candidate: Candidate, live_limit: int) -> Parts:
    """The rewrites without which its order would stay within `live_limit`, those that cost the most time first."""
    step, rewrites = StepOrder(candidate.rewritten.lowered, candidate.schedule), candidate.rewritten.rewrites
    changes, found = changes_of(candidate.rewritten), dict[int, int]()
    memory = [each.copy() for each in candidate.memory]
    savings = [_time_saved(step, each) for each in rewrites]
    for number in sorted(range(len(changes)), key=lambda n: (-savings[n] / max(rewrites[n].size_bytes, 1), n)):
        change, size = changes[number], rewrites[number].size_bytes
        if isinstance(change, Copy):
            order = step[change.computation]
            index, (first, stop) = step.sequences.index(order), _absence(order, change, rewrites[number])
            memory[index][first:stop] += size
            if first >= stop or _highest(step, memory, index, first, stop) <= live_limit:
                found[number] = 0
            else:
                memory[index][first:stop] -= size
        elif not KINDS[change.kind].is_for_time:  # its bytes are taken to come back for the whole step
            room = live_limit - _highest(step, memory, len(memory) - 1, 0, len(memory[-1]))
            parts = min(max(room, 0) * change.parts // max(size, 1), change.parts)
            if parts == change.parts or (parts > change.parts // _FEW_PARTS and change.is_divisible):
                found[number] = change.parts - parts
                memory[-1] += size * parts // change.parts
    return found


def dearest_first(candidate: Candidate) -> list[int]:
    """The numbers of the rewrites that cost time."""
    step = StepOrder(candidate.rewritten.lowered, candidate.schedule)
    savings = [_time_saved(step, each) for each in candidate.rewritten.rewrites]
    return sorted((number for number, time in enumerate(savings) if time), key=lambda number: -savings[number])


def with_more_parts(rewritten: Rewritten, size_bytes: int) -> Parts:
    """The rewrites that were taken in part, with so many more of their bytes as they have."""
    found = {}
    for number, (change, rewrite) in enumerate(zip(changes_of(rewritten), rewritten.rewrites, strict=True)):
        if isinstance(change, Edit) and change.parts < PARTS and size_bytes > 0:
            found[number] = min(change.parts - (-size_bytes * change.parts // max(rewrite.size_bytes, 1)), PARTS)
            size_bytes -= rewrite.size_bytes * (found[number] - change.parts) // change.parts
    return found


def _time_saved(step: StepOrder, rewrite: Rewrite) -> float:
    if rewrite.kind == RECOMPUTE:
        return rewrite.cost_us * 1000
    starts = [(order, name) for order in step.sequences for name in rewrite.added[:: 1 if rewrite.is_stack else 2]]
    return sum(order.wait(name) * order.runs for order, name in starts if name in order.first)


def _absence(order: SequenceOrder, copy: Copy, rewrite: Rewrite) -> tuple[int, int]:
    """The positions at which neither the original nor the copy is alive."""
    old, new = (
        list(order.lives(name).values()) if name in order.first else []
        for name in (copy.instruction, rewrite.added[-1])
    )
    return min((each.stop for each in old), default=0), max((each.first for each in new), default=len(order))


def _highest(step: StepOrder, memory: Sequence[Integers], index: int, first: int, stop: int) -> int:
    """Of the step's live bytes while it is at those positions of one sequence."""
    whole: list[int] = []
    during: dict[int, int] = {}
    for at, (order, own) in enumerate(zip(step.sequences, memory, strict=True)):
        level = own.copy()
        for call in (each for each in order.problem.calls if order.problem.nodes[each.node].runs_on_main_stream):
            position = order.schedule.position[call.node]
            held = int(own[position])
            level[position] = held + max(whole[callee] for callee in call.callees)
            for inside in filter(during.__contains__, call.callees):
                during[at] = max(during.get(at, 0), held + during[inside])
        whole.append(int(np.max(level, initial=0)))
        if at == index:
            during[at] = int(np.max(level[first:stop], initial=0))
    return during.get(len(memory) - 1, 0)


def resized(candidate: Candidate, parts: Parts) -> Candidate | None:
    """In the same order, as far as it can be. None if what stays cannot be applied without what goes."""
    old, target = candidate.rewritten, candidate.rewritten.lowered.target
    module, stages, rewrites, first = old.origin, [Stage()], list[Rewrite](), 0
    names: _Names = {}
    for stage in old.stages:
        count = len(stage.candidates) + len(stage.copies)
        wanted = {at: parts[first + at] for at in range(count) if first + at in parts}
        if stage.copies:
            kept = _kept_copies(module, stage.copies, wanted, names)
            new = Stage(copies=tuple(kept.values()))
            if why_not_applied(module, new.copies):
                return None
            shares = dict.fromkeys(kept, 1.0)
        else:
            is_changed = any(number < first for number in parts)
            edits = dict(_kept_edits(module, stage.candidates, wanted, target if is_changed else None))
            new, shares = (
                Stage(tuple(edits.values())),
                {at: edits[at].parts / stage.candidates[at].parts for at in edits},
            )
        module, added = new.applied_to(module, target)
        names |= dict.fromkeys(name for each in old.rewrites[first : first + count] for name in each.added)
        for (at, share), now in zip(shares.items(), added, strict=True):
            was = old.rewrites[first + at]
            names |= zip(was.added, now, strict=False)
            size, cost = round(was.size_bytes * share), was.cost_us * share
            rewrites.append(replace(was, size_bytes=size, cost_us=cost, added=tuple(now)))
        stages, first = stages + [new] * bool(shares), first + count
    found = replace(old, lowered=old.lower(module), stages=tuple(stages[1:] or stages), rewrites=tuple(rewrites))
    places = priorities_of(StepOrder(old.lowered, candidate.schedule)).items()
    renamed = {
        (where, called, is_done): at for (where, name, is_done), at in places if (called := names.get(name, name))
    }
    return found.in_orders(orders_by(renamed, found.lowered))


def _kept_edits(
    module: Module, edits: Sequence[Edit], parts: Parts, target: Target | None
) -> Iterator[tuple[int, Edit]]:
    """With a `target` they are found anew, since the module is not the one that offered them."""
    kinds = dict.fromkeys(each.kind for each in edits)
    offered = [each for kind in kinds for each in KINDS[kind].find(module, target).candidates] if target else edits
    found = {(each.place, each.variant): each for each in offered}
    for at, edit in enumerate(edits):
        if parts.get(at) != 0 and (edit.place, edit.variant) in found:
            yield at, replace(found[edit.place, edit.variant], parts=parts.get(at, edit.parts))


def _kept_copies(module: Module, copies: Sequence[Copy], gone: Parts, names: _Names) -> dict[int, Copy]:
    """A copy goes with its original, or with the last of its readers."""
    kept = {at: each for at, each in enumerate(copies) if at not in gone}

    def is_there(copy: Copy, reader: Reader) -> bool:
        if isinstance(reader, int):
            return reader in kept
        return names.get(reader, reader) in module.computations[copy.computation].by_name

    def is_read(copy: Copy) -> bool:
        return is_there(copy, copy.instruction) and any(is_there(copy, reader) for _, reader in copy.readers)

    while not all(map(is_read, kept.values())):
        kept = {at: each for at, each in kept.items() if is_read(each)}
    number = {at: new for new, at in enumerate(kept)}

    def translated(copy: Copy) -> Copy:
        readers = ((path, reader) for path, reader in copy.readers if is_there(copy, reader))
        now = tuple((p, number[r] if isinstance(r, int) else names.get(r) or r) for p, r in readers)
        return replace(copy, instruction=names.get(copy.instruction) or copy.instruction, readers=now)

    return {at: translated(each) for at, each in kept.items()}
