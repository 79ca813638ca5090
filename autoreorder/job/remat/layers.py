"""Unrolled layers have no loop to mark them. They meet where few of the forward pass's bytes are live."""

from __future__ import annotations

import itertools
from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from .maps import shard_count
from .numbering import NumberedJaxpr
from .steps import Body, Equation, Scan, ancestors, makers, needed, reads, size_of

_NEIGHBOURS = 4  # heavy steps on either side, about half a transformer layer's
_NARROW = 1.25  # times the fewest live bytes among those
_SKIPPED = 16  # heavy steps. A value that outlives more is a skip connection, which widens every place alike.
_FEWEST_HEAVY_STEPS = 4  # beside a scan, fewer are an embedding and a head


@dataclass(frozen=True, eq=False)
class Layers:
    pool: list[Equation]  # all that can be made from the forward pass's values
    primal: list[Equation]
    segments: list[list[Equation]]  # the rest, by the layer that it reads. The first follows the forward pass at once.
    needs: list[int]  # of the forward pass's values, those that the later segments read
    free: set[int]  # those that are stored in any case
    late: set[int]  # what the segments make


def find_layers(
    program: NumberedJaxpr, steps: list[Equation], body: Body | Scan, whole: Collection[Equation]
) -> Layers | None:
    """The steps of `whole` have regions of their own, so they run once, and what they read is stored."""
    pool, rest = _passes(steps, whole)
    late = set(makers(rest)) - set(makers(pool))
    first_time = [step for step in pool if step.is_heavy and not step.is_redone]
    given = {*body.inputs, *program.constants}
    primal = needed(pool, [*makers(first_time), *body.results], given)
    if not rest or (whole and sum(step not in whole for step in first_time) < _FEWEST_HEAVY_STEPS):
        return None
    forward = needed(pool, makers(step for step in pool if not step.is_redone), given)
    ends, crossing = _narrows(program, forward)
    segments = _segments(rest, _layer_of(pool, forward, ends), len(ends))
    if len(segments) < 2:
        return None
    free = given | crossing | {*reads(segments[0], body.results), *makers(step for step in pool if step in whole)}
    free.update(n for step in steps if step in whole for n in step.inputs)
    free.update(n for step in rest if not step.is_backward for n in step.inputs)  # the optimizer's
    needs = [n for n in reads(rest) if n not in free]
    return Layers(pool, primal, segments, needs, free - late, late)


def _passes(steps: list[Equation], whole: Collection[Equation]) -> tuple[list[Equation], list[Equation]]:
    """Effects keep their order: one that follows a late one is late too."""
    forward_scans = (step for step in whole if step.body and not step.is_backward)
    early = ancestors(forward_scans, makers(steps))
    pool, rest, late, has_late_effect = [], [], set[int](), False
    for step in steps:
        if (step.is_backward and step not in early) or late & {*step.inputs} or (step.is_pinned and has_late_effect):
            rest.append(step)
            late.update(step.outputs)
            has_late_effect |= step.is_pinned
        else:
            pool.append(step)
    return pool, rest


def _narrows(program: NumberedJaxpr, forward: list[Equation]) -> tuple[list[int], set[int]]:
    """The places among the steps after which a layer ends, and the values that are live there."""
    heavy = [place for place, step in enumerate(forward) if step.is_heavy]
    born = {n: place for place, step in enumerate(forward) for n in step.outputs}
    last_read = {n: place for place, step in enumerate(forward) for n in step.inputs}
    spans = {n: (born.get(n, 0), last_read[n]) for n in _activations(program, forward) if n in last_read}
    changes = [0] * (len(forward) + 1)
    for number, (first, last) in spans.items():
        if bisect(heavy, last) - bisect(heavy, first) <= _SKIPPED:
            size = size_of(program.avals[number]) * shard_count(program.avals[number])
            changes[first] += size
            changes[last] -= size
    live = [*itertools.accumulate(changes)]
    gaps = [min(range(*each), key=live.__getitem__) for each in itertools.pairwise(heavy)]
    sizes = [live[place] for place in gaps]
    least = (min(sizes[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS + 1]) for index in range(len(gaps)))
    ends = [place for place, size in zip(gaps, least, strict=True) if live[place] <= _NARROW * size]
    return ends, {n for n, (first, last) in spans.items() if bisect_left(ends, first) < bisect_left(ends, last)}


def _activations(program: NumberedJaxpr, forward: list[Equation]) -> set[int]:
    """What comes from a heavy step, and the first layer's input where it is added to that. So no mask and no weight."""
    first = ancestors([step for step in forward if step.is_heavy][:1], makers(forward))
    before, found = {n for step in first for n in step.inputs}, set[int]()
    for step in forward:
        if step.is_heavy:
            found.update(step.outputs)
        elif found.intersection(step.inputs):
            sizes = [size_of(program.avals[n]) for n in step.outputs]
            found.update(
                step.outputs, (n for n in before.intersection(step.inputs) if size_of(program.avals[n]) in sizes)
            )
    return found


def _layer_of(pool: list[Equation], forward: list[Equation], ends: list[int]) -> dict[int, int]:
    """The last layer that makes or reads each value. What only the gradient reads goes with what it is made from."""
    found, layer, is_end = dict[int, int](), 0, set(ends)
    for place, step in enumerate(forward):
        found.update(dict.fromkeys((*step.inputs, *step.outputs), layer))
        layer += place in is_end
    for step in pool:
        if layers := [found[n] for n in step.inputs if n in found]:
            found |= {n: min(layers) for n in step.outputs if n not in found}
    return found


def _segments(rest: list[Equation], layer_of: dict[int, int], layer: int) -> list[list[Equation]]:
    by_layer: dict[int, list[Equation]] = defaultdict(list, {layer: []})
    for step in rest:
        if step.is_backward:
            layer = min([layer, *(layer_of[n] for n in step.inputs if n in layer_of)])
        by_layer[layer].append(step)
    return [*by_layer.values()]
