"""Finds where a backward pass reads a forward one: pairs of scans, and layers that are unrolled."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from .layers import Layers, find_layers
from .numbering import NumberedJaxpr, work_of
from .steps import Body, Equation, Scan, makers, needed, reads


@dataclass(frozen=True, eq=False)
class ScanPair:
    """A forward scan, and the backward scan that reads its stacks or repeats its work."""

    forward: Equation  # its body has all that can be made from the forward pass's values, in either scan as written
    backward: Equation  # its body has the rest, and it has the forward scan's constants and arrays too
    needs: list[int]  # of the forward pass's values, those that the rest reads
    free: set[int]  # those that the backward scan has anyway
    inner: list[ScanPair]  # these have none of their own: a scan inside them is stored, or runs again, whole


@dataclass(frozen=True, eq=False)
class Block:
    """A sequence that holds regions."""

    body: Body | Scan
    steps: list[Equation]
    pairs: list[ScanPair]
    layers: Layers | None
    inside: dict[Equation, list[Block]]
    runs: int


def find_block(program: NumberedJaxpr, body: Body | Scan, runs: int = 1) -> Block | None:
    pairs, steps = _pair_up(program, body.steps, body.inputs, body.results)
    paired = {step for pair in pairs for step in (pair.forward, pair.backward)}
    inside = {step: blocks for step in steps if step not in paired and (blocks := _blocks_in(program, step, runs))}
    layers = find_layers(program, steps, body, whole=paired | inside.keys())
    return Block(body, steps, pairs, layers, inside, runs) if pairs or layers or inside else None


def _blocks_in(program: NumberedJaxpr, step: Equation, runs: int) -> list[Block]:
    """A `while_loop` or a `cond` counts only where it holds a whole gradient, and has no effects."""
    bodies: list[Body | Scan] = [step.body] if step.body else []
    if step.name in ("while", "cond") and not (step.is_pinned or step.is_backward or step.is_redone):
        bodies = [*map(program.apart, step.eqn.params.get("branches") or [step.eqn.params["body_jaxpr"]])]
    runs *= step.body.length if step.body else 1
    return [block for body in bodies if (block := find_block(program, body, runs))]


def regions_of(block: Block) -> Iterator[tuple[ScanPair | Layers, ScanPair | None, int]]:
    """In the order by which a choice lists them, each with the pair around it and how often all of it runs."""
    for pair in block.pairs:
        yield pair, None, block.runs
        yield from ((each, pair, block.runs * pair.forward.loop.length) for each in pair.inner)
    if block.layers:
        yield block.layers, None, block.runs
    for each in chain(*block.inside.values()):
        yield from regions_of(each)


def _pair_up(
    program: NumberedJaxpr,
    steps: list[Equation],
    inputs: Collection[int],
    results: Collection[int],
    pooled: int | None = None,
) -> tuple[list[ScanPair], list[Equation]]:
    """With the steps, among which each pair has its new forms. Inside a pair, the first so many are `pooled`."""
    forwards, backwards = steps[:pooled], steps[pooled:]
    pairs, place = [], {step: index for index, step in enumerate(steps)}
    unpaired, changed = [step for step in backwards if _is_scan(step)], dict[Equation, Equation]()
    for forward in filter(_is_scan, forwards):
        shared = {each: _shared(forward.loop, each.loop) for each in unpaired if place[each] > place[forward]}
        if forward in changed or not any(shared.values()):
            continue
        backward = max(shared, key=shared.__getitem__)
        read_elsewhere = {*results, *(n for step in steps if step is not backward for n in step.inputs)}
        read_elsewhere.update(backward.loop.constants, (each.first for each in backward.loop.carries))
        early = _early(steps, place[forward], {*inputs, *program.constants})
        pairs.append(pair := _pair(program, forward, backward, read_elsewhere, early, pooled is not None))
        changed |= {forward: pair.forward, backward: pair.backward}
        unpaired = [each for each in unpaired if each not in changed]
    return pairs, [changed.get(step, step) for step in steps]


def _is_scan(step: Equation) -> bool:
    return step.body is not None and step.body.length > 1


def _shared(forward: Scan, backward: Scan) -> int:
    """Stacks and work. Two passes through the same layers share what is made from the weights, and no more."""
    if forward.length != backward.length or forward.reverse == backward.reverse:
        return 0
    return len(forward.stacks.keys() & backward.slices.values()) + len(work_of(forward) & work_of(backward))


def _early(steps: list[Equation], place: int, given: set[int]) -> set[int]:
    """What there is before a step, or could be."""
    for index, step in enumerate(steps):
        if index < place or (not step.is_pinned and not step.body and given.issuperset(step.inputs)):
            given.update(step.outputs)
    return given


def _pair(
    program: NumberedJaxpr,
    first: Equation,
    second: Equation,
    read_elsewhere: set[int],
    early: set[int],
    is_nested: bool,
) -> ScanPair:
    forward, backward = first.loop, second.loop
    shown = {stack: value for stack, value in forward.stacks.items() if stack in read_elsewhere}
    residuals = forward.stacks.keys() - shown.keys()
    forward = replace(
        forward,
        constants=sorted({*forward.constants, *(early & {*backward.constants})}),
        slices={n: array for n, array in backward.slices.items() if array in early} | forward.slices,
        stacks=shown,
    )
    own_slices = {n: array for n, array in backward.slices.items() if array not in residuals}
    backward = replace(
        backward, constants=sorted({*backward.constants, *forward.constants}), slices=forward.slices | own_slices
    )
    made, again, rest = {*forward.inputs, *program.constants, *makers(forward.steps)}, [], []
    for step in backward.steps:
        if not step.is_pinned and made.issuperset(step.inputs):
            again.append(step)
            made.update(step.outputs)
        elif step.is_pinned or not made.issuperset(step.outputs):
            rest.append(step)
    pool = program.merged(forward.steps + again, forward.inputs)
    pool = needed(pool, [*forward.results, *reads(rest, backward.results)], {*forward.inputs, *program.constants})
    inner: list[ScanPair] = []
    if not is_nested:
        inner, steps = _pair_up(program, pool + rest, forward.inputs, forward.results + backward.results, len(pool))
        pool, rest = steps[: len(pool)], steps[len(pool) :]
    free = {*backward.constants, *backward.slices, *program.constants}
    needs = [n for n in reads(rest, backward.results) if n in made and n not in free]
    return ScanPair(
        _with(first, replace(forward, steps=pool)), _with(second, replace(backward, steps=rest)), needs, free, inner
    )


def _with(step: Equation, loop: Scan) -> Equation:
    return replace(step, inputs=loop.operands, outputs=loop.outputs, body=loop)
