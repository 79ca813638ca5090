"""Finds where a backward pass reads a forward one: pairs of scans or of maps, and layers that are unrolled."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from .layers import Layers, find_layers
from .numbering import NumberedJaxpr, work_of
from .steps import Body, Equation, Scan, makers, needed, reads

_LEAST_MAPPED = 0.25  # of the forward pass's heavy steps. A map with fewer is part of a layer, and runs again whole.


@dataclass(frozen=True, eq=False)
class ScanPair:
    """A forward scan, and the backward scan that reads its stacks or repeats its work."""

    forward: Equation  # its body has all that can be made from the forward pass's values, in either scan as written
    backward: Equation  # its body has the rest, and it has the forward scan's constants and arrays too
    needs: list[int]  # of the forward pass's values, those that the rest reads
    free: set[int]  # those that the backward scan has anyway
    inner: list[ScanPair]  # these have none of their own: a scan inside them is stored, or runs again, whole


@dataclass(frozen=True, eq=False)
class MapPair:
    """A `shard_map` that is differentiated from outside, and its gradient's."""

    forward: Equation  # without the results that only the gradient reads
    backward: Equation  # with the forward map's operands in the place of those
    block: Block  # both bodies as one sequence


@dataclass(frozen=True, eq=False)
class Block:
    """A sequence that holds regions."""

    body: Body | Scan
    steps: list[Equation]
    pairs: list[ScanPair]
    maps: list[MapPair]
    layers: Layers | None
    inside: dict[Equation, list[Block]]
    runs: int


def find_block(program: NumberedJaxpr, body: Body | Scan, runs: int = 1) -> Block | None:
    pairs, steps = _pair_up(program, body.steps, body.inputs, body.results)
    maps, steps = _pair_up_maps(program, steps, body.results, runs)
    paired = {step for each in (pairs, maps) for pair in each for step in (pair.forward, pair.backward)}
    inside = {step: blocks for step in steps if step not in paired and (blocks := _blocks_in(program, step, runs))}
    layers = find_layers(program, steps, body, whole=paired | inside.keys())
    return Block(body, steps, pairs, maps, layers, inside, runs) if paired or layers or inside else None


def _blocks_in(program: NumberedJaxpr, step: Equation, runs: int) -> list[Block]:
    """A `while_loop` or a `cond` counts only where it holds a whole gradient, and has no effects."""
    bodies = [step.body] if step.body else []
    if step.name in ("while", "cond") and not (step.is_pinned or step.is_backward or step.is_redone):
        bodies = [*map(program.apart, step.eqn.params.get("branches") or [step.eqn.params["body_jaxpr"]])]
    runs *= step.body.length if isinstance(step.body, Scan) else 1
    return [block for body in bodies if (block := find_block(program, body, runs))]


def regions_of(block: Block) -> Iterator[tuple[ScanPair | Layers, ScanPair | None, int]]:
    """In the order by which a choice lists them, each with the pair around it and how often all of it runs."""
    for pair in block.pairs:
        yield pair, None, block.runs
        yield from ((each, pair, block.runs * pair.forward.loop.length) for each in pair.inner)
    if block.layers:
        yield block.layers, None, block.runs
    for each in (*chain(*block.inside.values()), *(pair.block for pair in block.maps)):
        yield from regions_of(each)


def _pair_up_maps(
    program: NumberedJaxpr, steps: list[Equation], results: Collection[int], runs: int
) -> tuple[list[MapPair], list[Equation]]:
    """With the steps, among which each pair has its new forms."""
    pairs, changed = [], dict[Equation, Equation]()
    maps = [step for step in steps if isinstance(step.body, Body) and not step.is_pinned]
    for place, forward in enumerate(maps):
        shared = {each: _shared_by_maps(forward, each) for each in maps[place + 1 :] if each not in changed}
        if forward in changed or not any(shared.values()):
            continue
        if _heavy_runs([forward]) < _LEAST_MAPPED * _heavy_runs(step for step in steps if not step.is_backward):
            continue
        backward = max(shared, key=shared.__getitem__)
        read_elsewhere = {*results, *(n for step in steps if step is not backward for n in step.inputs)}
        if pair := _map_pair(program, forward, backward, read_elsewhere, runs):
            pairs.append(pair)
            changed |= {forward: pair.forward, backward: pair.backward}
    return pairs, [changed.get(step, step) for step in steps]


def _heavy_runs(steps: Iterable[Equation]) -> int:
    def of(step: Equation) -> int:
        trips = step.body.length if isinstance(step.body, Scan) else 1
        return trips * _heavy_runs(step.body.steps) if step.body else step.is_heavy

    return sum(map(of, steps))


def _shared_by_maps(forward: Equation, backward: Equation) -> int:
    """The values of the first that the second reads."""
    is_alike = all(forward.eqn.params[n] == backward.eqn.params[n] for n in ("mesh", "newly_manual_axes", "check_vma"))
    return len({*forward.map.inputs, *forward.map.results} & {*backward.map.inputs}) * is_alike * backward.is_backward


def _map_pair(
    program: NumberedJaxpr, first: Equation, second: Equation, read_elsewhere: set[int], runs: int
) -> MapPair | None:
    forward, backward = first.map, second.map
    known = {*forward.inputs, *makers(forward.steps)}
    own = [each for each in zip(second.inputs, backward.inputs, backward.in_specs, strict=True) if each[1] not in known]
    wholes, shards, in_specs = ([each[at] for each in own] for at in range(3))
    shown = [at for at, number in enumerate(first.outputs) if number in read_elsewhere or number in wholes]
    forward = replace(
        forward, results=[forward.results[at] for at in shown], out_specs=tuple(forward.out_specs[at] for at in shown)
    )
    backward = replace(backward, inputs=forward.inputs + shards, in_specs=(*forward.in_specs, *in_specs))
    results, both = forward.results + backward.results, program.merged(forward.steps + backward.steps, backward.inputs)
    both = needed(both, results, {*backward.inputs, *program.constants})
    block = find_block(program, Body(both, forward.inputs, results), runs)
    if not block or {*shards} & {*reads(needed(block.steps, forward.results, shards))}:  # a scan of each became one
        return None
    return MapPair(
        replace(first, outputs=tuple(first.outputs[at] for at in shown), body=forward),
        replace(second, inputs=(*first.inputs, *wholes), body=backward),
        block,
    )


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
    return isinstance(step.body, Scan) and step.body.length > 1


def _shared(forward: Scan, backward: Scan) -> int:
    """Stacks and work. Two passes through the same layers share what is made from the weights, and no more."""
    if forward.length != backward.length or forward.reverse == backward.reverse:
        return 0
    return len(forward.stacks.keys() & backward.slices.values()) + len(work_of(forward) & work_of(backward))


def _early(steps: list[Equation], place: int, given: set[int]) -> set[int]:
    """What there is before a step, or could be."""
    for index, step in enumerate(steps):
        if index < place or (not step.is_pinned and not isinstance(step.body, Scan) and given.issuperset(step.inputs)):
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
